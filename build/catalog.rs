//! Which casts, clips and copies get loops of their own ahead of time. The general kernel does all the others.

use super::Module;
use super::policy::{Cost, Operand, Policy};
use super::variant::Access::{self, Contiguous, Staged, Strided};
use super::variant::{Form, Variant};
use std::collections::BTreeMap;

/// A variant of `DType`, and its bits. In lower case it is the device type.
type Type = (&'static str, u32);

const F32: Type = ("F32", 32);
const FLOATS: [Type; 5] = [F32, ("F16", 16), ("BF16", 16), ("F8E4M3", 8), ("F8E5M2", 8)];
const BYTES: [Type; 2] = [("U8", 8), ("I8", 8)];
const UNSIGNED: [Type; 4] = [("U8", 8), ("U16", 16), ("U32", 32), ("U64", 64)];

/// Each with the accesses of the input and the output.
const FORMS: [(Form, [Access; 2]); 9] = [
    (Form::Flat, [Contiguous, Contiguous]),
    (Form::Shifted, [Contiguous, Contiguous]),
    (Form::Rows, [Contiguous, Contiguous]),
    (Form::Ragged, [Contiguous, Contiguous]),
    (Form::WideTile, [Staged, Contiguous]),
    (Form::TurnedTile, [Staged, Contiguous]),
    (Form::BoxTile, [Staged, Contiguous]),
    (Form::BoxTile, [Staged, Strided]),
    (Form::Gather, [Strided, Strided]),
];

/// `MAX_RANK` in the library.
const MAX_RANK: usize = 32;

const INCLUDES: &str = r#"#include "castiron/caster.cuh"
#include "params.h"
#include "loops/ops.cuh"
#include "loops/functor.cuh"
#include "loops/memory.cuh"
#include "loops/variant.cuh"
#include "loops/flat.cuh"
#include "loops/shifted.cuh"
#include "loops/rows.cuh"
#include "loops/ragged.cuh"
#include "loops/tiled.cuh"
#include "loops/box_stage.cuh"
#include "loops/box.cuh"
#include "loops/gather.cuh"
#include "loops/ahead.cuh"
"#;

struct Entry {
    module: String,
    name: String,
    /// The library's `Work`, and the device's functor.
    work: String,
    functor: String,
    variants: Vec<Variant>,
}

fn policy() -> Policy {
    Policy::new(|_, default| default)
}

/// `nodes` is the length of the library's kernel for this work. All are light, so none is ever spread thin.
fn entry(module: &str, (from, to): (Type, Type), nodes: usize, work: String, functor: String) -> Entry {
    let variant = |(form, [input, output]): (Form, [Access; 2])| {
        let input = Operand { bits: from.1, access: input, is_input: true };
        let output = Operand { bits: to.1, access: output, is_input: false };
        policy().variant(form, 1, Cost { nodes, is_light: true }, [input, output].into_iter())
    };
    Entry {
        module: module.to_lowercase(),
        name: format!("{module}_{}", to.0).to_lowercase(),
        work,
        functor,
        variants: FORMS.map(variant).into(),
    }
}

fn entries() -> Vec<Entry> {
    let functor = |name: &str, types: &[&str]| format!("{name}<{}>", types.join(", ").to_lowercase());
    let copy = |t: Type| entry("copy", (t, t), 1, format!("Copy({})", t.1), functor("Cast", &[t.0, t.0]));
    let clip = |t: Type| entry("clip", (t, t), 4, format!("Clip(DType::{})", t.0), functor("Clip", &[t.0]));
    let cast = |(from, to): (Type, Type)| {
        let work = format!("Cast(DType::{}, DType::{})", from.0, to.0);
        entry(&format!("cast_{}", from.0), (from, to), 2, work, functor("Cast", &[from.0, to.0]))
    };
    let among_floats = FLOATS.into_iter().flat_map(|from| FLOATS.map(|to| (from, to))).filter(|(from, to)| from != to);
    let casts = among_floats.chain(BYTES.into_iter().flat_map(|byte| [(F32, byte), (byte, F32)])).map(cast);
    casts.chain(UNSIGNED.map(copy)).chain(FLOATS[..3].iter().copied().map(clip)).collect()
}

fn general() -> Variant {
    let operand = |bits| Operand { bits, access: Strided, is_input: false };
    // Its arithmetic is long enough to hide a load, and to count as a kernel of very many nodes.
    policy().variant(
        Form::Gather,
        MAX_RANK,
        Cost { nodes: 1 << 16, is_light: false },
        [64, 64, 0].map(operand).into_iter(),
    )
}

fn clear() -> Variant {
    let bytes = Operand { bits: 8, access: Strided, is_input: false };
    policy().variant(Form::Gather, MAX_RANK, Cost { nodes: 1, is_light: true }, [bytes].into_iter())
}

pub fn modules() -> Vec<Module> {
    let gathers = general().entry_point("general", "General") + &clear().entry_point("clear", "Clear");
    let mut sources = BTreeMap::from([("general".to_owned(), gathers)]);
    for Entry { module, name, functor, variants, .. } in entries() {
        let entry_point = |(index, variant): (usize, &Variant)| {
            variant.entry_point(&format!("{name}_{:?}_{index}", variant.form), &functor)
        };
        sources.entry(module).or_default().extend(variants.iter().enumerate().map(entry_point));
    }
    sources
        .into_iter()
        .map(|(name, entry_points)| Module { name, source: INCLUDES.to_owned() + &entry_points })
        .collect()
}

/// What `src/backend/cuda/loops/ahead.rs` includes.
pub fn rust_table(oldest_arch: u32) -> String {
    let image = |Module { name, .. }: &Module| format!("fn {name}() -> &'static [u8] {{ image!({name:?}) }}\n");
    let images: String = modules().iter().filter(|module| module.name != "general").map(image).collect();
    let row = |Entry { module, name, work, variants, .. }: &Entry| {
        format!("    Built {{ work: Work::{work}, name: {name:?}, image: {module}, variants: &{variants:?} }},\n")
    };
    let rows: String = entries().iter().map(row).collect();
    format!(
        "const OLDEST_ARCH: u32 = {oldest_arch};\n\
         pub(super) const GENERAL: Variant = {:?};\n\
         pub(super) const CLEAR: Variant = {:?};\n\
         {images}static BUILT: &[Built] = &[\n{rows}];\n",
        general(),
        clear()
    )
}
