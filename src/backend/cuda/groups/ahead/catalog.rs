//! Which quantisers are built ahead of time. The test here writes `kernels/groups/quantizers.cuh` from them.

use super::super::forms::Work;
use super::super::variant::{Variant, Walk};
use super::{Entry, FUNCTOR, General, Input};
use crate::backend::cuda::loops::Policy;
use crate::dtype::DType::{self, *};
use crate::expr::Expr;
use crate::quant::{Group, ScaleRule, Scheme};
use std::{env, fs};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/groups/quantizers.cuh");

const MXFP8_RCEIL: Scheme = Scheme::mx(F8E4M3, ScaleRule::Rceil);

/// These also get their aligned forms.
const COMMON: [Scheme; 12] = [
    Scheme::MXFP8,
    Scheme::MXFP8.swizzled(),
    MXFP8_RCEIL,
    MXFP8_RCEIL.swizzled(),
    Scheme::MXFP4,
    Scheme::MXFP4.swizzled(),
    Scheme::NVFP4,
    Scheme::NVFP4.swizzled(),
    Scheme::fp8(F8E4M3, Group::Tensor),
    Scheme::fp8(F8E4M3, Group::Row),
    Scheme::fp8(F8E4M3, Group::Block(128)),
    Scheme::fp8(F8E4M3, Group::Tile(128, 128)),
];

/// One scheme for each kernel that the feature promises. Rows stand for tiles, and for blocks of other lengths.
fn promised() -> impl Iterator<Item = Scheme> {
    let mx = |rule| [F8E4M3, F8E5M2, F6E2M3, F6E3M2, F4E2M1].map(|element| Scheme::mx(element, rule));
    let groups = [Group::Tensor, Group::Row].into_iter().chain([8, 16, 32, 64, 128].map(Group::Block));
    let fp8 = groups.flat_map(|group| [F8E4M3, F8E5M2].map(|element| Scheme::fp8(element, group)));
    [ScaleRule::Floor, ScaleRule::Rceil].into_iter().flat_map(mx).chain([Scheme::NVFP4]).chain(fp8)
}

/// Whether a variant is what contiguous rows select. A second copy of the elements is a transposed one.
fn is_common(work: Work<'_>, variant: &Variant) -> bool {
    let copies = (work.plan.inputs().len()..work.plan.operands().len()).filter(|&k| work.is_dense(k)).count();
    let form = variant.form;
    let is_selected = match work.groups.group {
        _ if copies == 2 => form.walk == Walk::Column,
        Some([height, width]) if height > 1 => form.reach() >= height * width,
        _ => (form.walk.is_lean() && form.elements > 1) || (form.walk == Walk::Row && form.has_rounds),
    };
    work.is_dense(0) && form.is_aligned && is_selected
}

fn entries(scheme: Scheme, input: DType, of_pass: impl Fn(Work<'_>) -> Vec<Option<Entry>>) -> Vec<(Scheme, Entry)> {
    let (policy, mut entries) = (&Policy::new(|_, default| default), Vec::new());
    for pass in Expr::input_of(input, 0).quantizing_passes(scheme).unwrap() {
        let groups = pass.plan.groups.as_ref().expect("only grouped passes are built ahead");
        for entry in of_pass(Work { policy, kernel: &pass.kernel, plan: &pass.plan, groups }) {
            entries.push((scheme, entry.expect("a quantiser widens its input first, and does not sum")));
        }
    }
    entries
}

fn general_entries(input: DType) -> Vec<(Scheme, Entry)> {
    let general = |work: Work<'_>| vec![General::new(work).and_then(|general| general.entry())];
    promised().flat_map(|scheme| entries(scheme, input, general)).collect()
}

fn aligned_entries(input: DType) -> Vec<(Scheme, Entry)> {
    let aligned = |work: Work<'_>| {
        let variants = work.possible_variants();
        variants.iter().filter(|variant| is_common(work, variant)).map(|variant| Entry::new(work, variant)).collect()
    };
    COMMON.into_iter().flat_map(|scheme| entries(scheme, input, aligned)).collect()
}

#[derive(Default)]
struct Writer {
    /// Functors that differ only in their 16-bit input type or their cast to the element type are one template.
    templates: Vec<String>,
    functors: String,
    kernels: String,
}

impl Writer {
    /// Defines the entry's functor unless it has been, and gives its type.
    fn functor(&mut self, scheme: Scheme, entry: &Entry) -> String {
        let (element, whole) = (scheme.element().name(), entry.functor());
        let lines = whole.lines().filter(|line| !line.is_empty() && !line.contains("namespace castiron"));
        let mut text: String = lines.flat_map(|line| [line, "\n"]).collect();
        let (mut parameters, mut arguments) = (Vec::new(), Vec::new());
        if matches!(entry.input, Input::BF16 | Input::F16) {
            text = text.replace(entry.input.name(), "Half");
            parameters.push("class Half");
            arguments.push(entry.input.name());
        }
        if let Some((_, rest)) = whole.split_once(&format!("cast<{element}, ")) {
            let (mode, _) = rest.split_once('>').unwrap();
            text = text.replace(&format!("{element}, {mode}"), "Element, R, O").replace(element, "Element");
            parameters.push("class Element, Round R, Overflow O");
            arguments.extend([element, mode]);
        }
        if !parameters.is_empty() {
            text.insert_str(0, &format!("template <{}>\n", parameters.join(", ")));
        }
        let arguments = if arguments.is_empty() { String::new() } else { format!("<{}>", arguments.join(", ")) };
        let index = self.templates.iter().position(|known| *known == text).unwrap_or_else(|| {
            let named = text.replace(FUNCTOR, &format!("{FUNCTOR}{}", self.templates.len()));
            self.functors += &format!("\n// First used by {scheme}.\n{named}");
            self.templates.push(text);
            self.templates.len() - 1
        });
        format!("{FUNCTOR}{index}{arguments}")
    }

    fn module(&mut self, input: Input, entries: Vec<(Scheme, Entry)>) {
        self.kernels += &format!("\n#ifdef CASTIRON_FROM_{}\n", input.name().to_uppercase());
        for (scheme, entry) in entries {
            let name = entry.name();
            if !self.kernels.contains(&name) {
                let arguments = entry.arguments(&self.functor(scheme, &entry)).replace("\n    ", " ");
                self.kernels += &format!("// {scheme}\nCASTIRON_KERNEL({name}, {arguments})\n");
            }
        }
        self.kernels += "#endif\n";
    }
}

fn source() -> String {
    let mut writer = Writer::default();
    writer.module(Input::AnyFloat, general_entries(F32));
    for (input, dtype) in [(Input::F32, F32), (Input::BF16, BF16), (Input::F16, F16)] {
        writer.module(input, aligned_entries(dtype));
    }
    let Writer { functors, kernels, .. } = writer;
    format!(
        "// Generated by scripts/generate-quantizers from src/quant/recipe.rs. Do not edit.\n\n\
         namespace castiron::groups {{\n{functors}{kernels}\n}}  // namespace castiron::groups\n"
    )
}

#[test]
fn the_generated_quantizers_are_up_to_date() {
    let source = source();
    if env::var_os("CASTIRON_REGENERATE").is_some() {
        fs::write(PATH, &source).unwrap();
    }
    let is_current = fs::read_to_string(PATH).unwrap().lines().eq(source.lines());
    assert!(is_current, "{PATH} is out of date; run scripts/generate-quantizers");
}

#[test]
fn one_general_kernel_serves_every_type_of_input() {
    let names = |input| general_entries(input).iter().map(|(_, entry)| entry.name()).collect::<Vec<_>>();
    assert_eq!([names(BF16), names(F16)], [names(F32), names(F32)]);
}
