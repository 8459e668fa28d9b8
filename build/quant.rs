//! The quantisers for plain tensors of the common floats. Most choose the rule and element type at run time.

use super::Module;
use super::form::{Form, Source};

const INCLUDES: &str = r#"#include "castiron/caster.cuh"
#include "params.h"
#include "loops/ops.cuh"
#include "loops/functor.cuh"
#include "loops/memory.cuh"
#include "loops/variant.cuh"
#include "loops/ahead.cuh"
#include "quant/variant.cuh"
#include "quant/scale.cuh"
#include "quant/blocks.cuh"
#include "quant/groups.cuh"
#include "quant/turned.cuh"
"#;

pub fn modules() -> [Module; 3] {
    [("f32", 32), ("f16", 16), ("bf16", 16)].map(|(value, widest_bits)| {
        let (name, functor) = (format!("quant_{value}"), format!("Cast<{value}, {value}>"));
        let source = Source { functor: &functor, value, widest_bits, is_plain: true };
        let entry_points = Form::ALL.map(|form| match form {
            Form::AlignedGroups => ["f8e4m3", "f8e5m2"]
                .map(|element| form.entry_point(&form.name_ahead(value, element), source, Some(["Fp8", element])))
                .concat(),
            _ => form.entry_point(&form.name_ahead(value, ""), source, None),
        });
        Module { name, source: INCLUDES.to_owned() + &entry_points.concat() }
    })
}
