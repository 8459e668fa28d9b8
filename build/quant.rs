//! The quantisers, which `scripts/generate-quantizers` writes out because this script cannot lower expressions.

use super::Module;

const INCLUDES: &str = r#"#include "castiron/caster.cuh"
#include "params.h"
#include "loops/ops.cuh"
#include "loops/functor.cuh"
#include "loops/packed.cuh"
#include "loops/memory.cuh"
#include "loops/variant.cuh"
#include "groups/reducers.cuh"
#include "groups/steps.cuh"
#include "groups/team.cuh"
#include "groups/access.cuh"
#include "groups/loop.cuh"
#include "groups/ahead.cuh"
#include "groups/quantizers.cuh"
"#;

/// One for each type of input.
pub fn modules() -> [Module; 4] {
    ["any_float", "f32", "bf16", "f16"].map(|input| Module {
        name: format!("quant_{input}"),
        source: format!("#define CASTIRON_FROM_{}\n{INCLUDES}", input.to_uppercase()),
    })
}
