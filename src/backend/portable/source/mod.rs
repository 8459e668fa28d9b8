//! Builds a shader's text from the files under `kernels/`.

mod c_syntax;
mod library;
mod nodes;
mod stages;
mod template;

pub(super) use nodes::{Value, loop_turns};
pub(super) use stages::{is_raised, walks_per_element};

use super::policy::Policy;
use super::variant::{Form, Variant, is_bit_copy, operand_bits};
use crate::dtype::DType;
use crate::error::List;
use crate::program::Kernel;
use library::Library;
use nodes::{Lacks, Nodes};
use stages::Stages;
use std::sync::LazyLock;
use template::Scope;

macro_rules! kernel_file {
    ($($part:literal),*) => {
        include_str!(concat!("../../../../kernels/", $($part),*))
    };
}

macro_rules! template {
    ($name:literal) => {
        kernel_file!("portable/loops/", $name, ".wgsl")
    };
}

const SHARED: &[&str] = &[
    kernel_file!("portable/word.wgsl"),
    kernel_file!("portable/ops.wgsl"),
    kernel_file!("portable/cast.wgsl"),
    kernel_file!("portable/ieee.wgsl"),
];
const WGSL_ONLY: &[&str] = &[kernel_file!("wgsl/pairs.wgsl"), kernel_file!("wgsl/float.wgsl")];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(all(feature = "wgpu", feature = "opencl")), allow(dead_code))]
pub(crate) enum Dialect {
    Wgsl,
    OpenCl,
}

impl Dialect {
    /// Whether elements of this size are reached through the 32-bit words that hold them.
    pub(super) fn packs(self, bits: u32) -> bool {
        bits < if self == Self::Wgsl { 32 } else { 8 }
    }
}

/// Device code whose entry point is [`Shader::ENTRY`]. It takes a block of words, and then a buffer for each binding.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Shader {
    pub text: String,
    /// For each binding, whether it is written.
    pub writes: Vec<bool>,
    /// The block is too large to pass by value, so it comes in a buffer.
    pub is_indirect: bool,
}

impl Shader {
    pub const ENTRY: &str = "castiron";

    /// Also gives the words that end the block. The error is what the kernel needs and the device lacks.
    pub(super) fn new(
        kernel: &Kernel,
        variant: Variant,
        policy: &Policy,
        lacks: Lacks<'_>,
    ) -> Result<(Self, Vec<Value>), String> {
        let word_copy = Kernel::copy(DType::U32);
        let copies_words = matches!(variant.form, Form::Vector { .. }) && variant.special == 0 && is_bit_copy(kernel);
        let computed = if copies_words { &word_copy } else { kernel };
        let dialect = policy.limits.dialect;
        let mut nodes = Nodes::new(policy.passes_formats(kernel), dialect, lacks);
        let node_scopes = nodes.scopes(computed)?;

        let operands = Operands { kernel, computed, variant, dialect };
        let (inputs, all) = (operands.inputs(), operand_bits(kernel).count());
        let bound = (0..all).filter(|&i| Some(i) != variant.in_place);
        let axis = |axis| Scope::default().value("axis", axis);
        let scope = Scope::default()
            .value("threads", policy.threads)
            .value("last", variant.rank - 1)
            .list("axes", (0..variant.rank).map(axis))
            .list("inner", (1..variant.rank).rev().map(axis))
            .list("values", (0..nodes.values.len()).map(|value| Scope::default().value("value", value)))
            .list("nodes", node_scopes.concat())
            .list("partials", stages::partials(kernel))
            .list("operands", (0..all).map(|i| operands.scope(i)))
            .list("inputs", (0..inputs).map(|i| operands.scope(i)))
            .list("outputs", (inputs..all).map(|i| operands.scope(i)))
            .list("bindings", bound.clone().zip(1..).map(|(i, binding)| operands.scope(i).value("binding", binding)));

        let mut arguments = template!("arguments");
        let (scope, body, place) = match variant.form {
            Form::Grouped { levels, .. } => {
                arguments = template!("grouped_arguments");
                let scope = scope.value("rows", variant.rank - 2).list("outer", (0..variant.rank - 2).map(axis));
                let stages = Stages { kernel, levels: &levels, nodes: &node_scopes, operand: &|i| operands.scope(i) };
                (stages.describe(scope), template!("grouped"), template!("grouped_place"))
            }
            Form::Vector { chunk } => {
                let lanes = (0..if copies_words { 4 } else { chunk }).map(|lane| operands.lane(lane));
                (scope.value("chunk", chunk).list("lanes", lanes), template!("vector"), "")
            }
            Form::Gather { run } => (scope.value("run", run), template!("gather"), template!("gather_place")),
            Form::Tiled { axis, run } => {
                let turns = |each: usize| policy.tile().div_ceil(policy.threads * each);
                let scope = scope.value("rows", axis).value("run", run).value("slots", policy.tile_slots());
                (scope.value("loads", turns(1)).value("runs", turns(run)), template!("tiled"), template!("tiled_place"))
            }
        };
        // The struct has a line for each word, and two more.
        let words = template::render("arguments", &[("arguments", arguments)], &scope).lines().count() - 2;
        let is_indirect = 4 * words + 16 * all > policy.limits.argument_bytes;
        let text = assemble(dialect, [arguments, body, place], &scope.flag("indirect", is_indirect));
        Ok((Self { text, writes: bound.map(|i| i >= inputs).collect(), is_indirect }, nodes.values))
    }
}

fn assemble(dialect: Dialect, [arguments, body, place]: [&str; 3], scope: &Scope) -> String {
    static WGSL: LazyLock<Library> = LazyLock::new(|| Library::new(&[SHARED, WGSL_ONLY].concat()));
    static OPENCL: LazyLock<Library> = LazyLock::new(|| Library::new(SHARED));
    let (library, entry) = match dialect {
        Dialect::Wgsl => (&WGSL, kernel_file!("wgsl/entry.wgsl")),
        Dialect::OpenCl => (&OPENCL, kernel_file!("opencl/entry.cl")),
    };
    let templates = [
        ("entry", entry),
        ("loop", body),
        ("place", place),
        ("arguments", arguments),
        ("compute", template!("compute")),
        ("flush", template!("flush")),
        ("load", template!("load")),
        ("locate", template!("locate")),
        ("pending", template!("pending")),
        ("put", template!("put")),
        ("run", template!("run")),
        ("store", template!("store")),
        ("walk", template!("walk")),
    ];
    let entry = template::render("entry", &templates, scope);
    let text = library.needed_by(&entry) + &entry;
    match dialect {
        Dialect::Wgsl => text,
        Dialect::OpenCl => [kernel_file!("opencl/prelude.cl"), &c_syntax::from_wgsl(&text)].concat(),
    }
}

/// What the templates know about each operand.
struct Operands<'a> {
    kernel: &'a Kernel,
    /// The kernel, or a copy of whole words that does the same.
    computed: &'a Kernel,
    variant: Variant,
    dialect: Dialect,
}

impl Operands<'_> {
    fn inputs(&self) -> usize {
        self.kernel.input_dtypes().count()
    }

    fn scope(&self, i: usize) -> Scope {
        let bits = operand_bits(self.kernel).nth(i).unwrap_or_default();
        let buffer = if Some(i) == self.variant.in_place { self.inputs() } else { i };
        let (is_written, is_special) = (buffer >= self.inputs(), self.variant.is_special(i));
        let cell_bits = self.variant.access_bits(i, bits, self.dialect).min(128);
        let cell = match (self.variant.chunk_of(i), cell_bits) {
            _ if i >= self.inputs() && is_raised(self.kernel.node(self.kernel.outputs[i - self.inputs()])) => "Raised",
            (Some(_), 64) => "Pack_2",
            (Some(_), 128) => "Pack_4",
            (None, 64) => "Word_64",
            (None, _) if is_written && self.dialect.packs(bits) => "Shared",
            (_, 8) => "uchar",
            (_, 16) => "ushort",
            _ => "u32",
        };
        let words = cell_bits as usize / 32;
        let pack = |pack: usize| {
            let members = pack * words..(pack + 1) * words;
            let components = if words == 1 { [""; 4] } else { [".x", ".y", ".z", ".w"] };
            let word = |(word, component)| Scope::default().value("word", word).value("component", component);
            Scope::default()
                .value("pack", pack)
                .value("members", List(members.clone().map(|word| format!("word_{i}_{word}"))))
                .list("words", members.zip(components).map(word))
        };
        let packs = self.variant.chunk_of(i).unwrap_or(0) * bits as usize / cell_bits as usize;
        let by = self.variant.indices_of(i, self.inputs());
        self.named(i)
            .flag("indexed", by.is_some())
            .flag("wide", bits == 64)
            .list("indices", by.map(|by| self.scope(by).value("user", i)))
            .value("buffer", format_args!("buffer_{buffer}"))
            .value("bits", bits)
            .value("width", bits.max(32))
            .value("Word", format_args!("Word_{}", bits.max(32)))
            .value("Cell", cell)
            .value("per", cell_bits / bits)
            .flag("written", is_written)
            .flag("packed", self.dialect.packs(bits))
            .flag("atomic", cell == "Shared")
            .flag("broadcast", is_special)
            .flag("swizzled", is_special && matches!(self.variant.form, Form::Grouped { .. }))
            .flag("staged", is_special && matches!(self.variant.form, Form::Tiled { .. }))
            .list("packs", (0..packs).map(pack))
    }

    /// Where one element of a chunk lies in each operand's words.
    fn lane(&self, lane: usize) -> Scope {
        let place = |(i, bits): (usize, u32)| {
            let bit = lane * bits as usize;
            let scope = self.named(i).value("word", bit / 32).value("next", bit / 32 + 1);
            scope.value("shift", bit % 32).flag("wide", bits == 64)
        };
        let moving = || operand_bits(self.computed).enumerate().filter(|&(i, _)| !self.variant.is_special(i));
        Scope::default()
            .list("sources", moving().filter(|&(i, _)| i < self.inputs()).map(place))
            .list("targets", moving().filter(|&(i, _)| i >= self.inputs()).map(place))
    }

    fn named(&self, i: usize) -> Scope {
        let scope = Scope::default().value("i", i);
        match i.checked_sub(self.inputs()) {
            Some(output) => scope.value("result", format_args!("node_{}", self.computed.outputs[output])),
            None => scope,
        }
    }
}
