//! Writes expressions to destinations by the schedules that each thread made lately.
//!
//! Checking, lowering and planning take several times as long as a launch, and do not depend on the scalars' values.

use super::tree::{Flattened, Olds, Tree, Unchecked};
use crate::error::Result;
use crate::program::{Args, Operation, Placement, Schedule, Term};
use crate::scalar::is_nan;
use crate::tensor::Operand;
use rustc_hash::{FxHashMap, FxHasher};
use smallvec::SmallVec;
use std::any::{Any, TypeId};
use std::hash::{Hash, Hasher};
use std::{cell::RefCell, rc::Rc};

/// Enough for a model's layer at several batch sizes. When they are full, all go.
const KEPT_SCHEDULES: usize = 256;

/// A schedule, with all that it depends on.
struct Entry {
    /// With zeros for scalars.
    terms: Vec<Term>,
    outputs: Args,
    /// The terms do not tell a tensor from an `Expr::input` that has none.
    inputs: usize,
    /// The kind of back end, and its `store_bits`.
    backend: (TypeId, u32),
    schedule: Schedule,
}

thread_local! {
    /// By a hash of what they depend on.
    static RECENT: RefCell<FxHashMap<u64, Rc<Entry>>> = RefCell::default();
}

fn scalars_of(terms: &mut [Term]) -> impl Iterator<Item = (crate::DType, &mut u64)> {
    terms.iter_mut().filter_map(|Term { dtype, operation, .. }| match operation {
        Operation::Scalar(bits) => Some((*dtype, bits)),
        _ => None,
    })
}

fn has_placement(Operand { raw, swizzled }: &Operand<'_>, placement: &Placement) -> bool {
    let Placement { dtype, bits, layout, swizzle } = placement;
    swizzled.map_or_else(
        || swizzle.is_none() && (raw.dtype, raw.bits, &raw.layout) == (*dtype, *bits, layout),
        |own| own == placement,
    )
}

/// # Safety
/// There is at least one output. Nothing else may use them, and they must be writable.
pub(super) unsafe fn write(roots: &[&Tree<'_>], olds: Olds<'_>, outputs: &[Operand<'_>]) -> Result<()> {
    let mut unchecked = Unchecked::of(roots, 0, olds)?;
    let inputs: SmallVec<[_; 8]> = unchecked.single_inputs().collect::<Result<_>>()?;
    // Lowering refuses some NaN, and looks at no other value.
    let has_nan = scalars_of(&mut unchecked.terms).any(|(dtype, bits)| is_nan(*bits, dtype));
    let mut scalars: SmallVec<[_; 8]> =
        scalars_of(&mut unchecked.terms).map(|(_, bits)| std::mem::take(bits)).collect();

    let (backend, operands) = (&*outputs[0].raw.device.backend, || inputs.iter().chain(outputs));
    let (backend, mut hasher) = (((backend as &dyn Any).type_id(), backend.store_bits()), FxHasher::default());
    (&unchecked.terms, &unchecked.outputs, backend).hash(&mut hasher);
    operands().for_each(|operand| (operand.raw.dtype, operand.layout()).hash(&mut hasher));
    let known = RECENT.try_with(|recent| recent.borrow().get(&hasher.finish()).cloned()).ok().flatten();
    let known = known.filter(|known| {
        !has_nan
            && known.inputs == inputs.len()
            && (&known.terms, &known.outputs, known.backend) == (&unchecked.terms, &unchecked.outputs, backend)
            && operands().zip(&known.schedule.placements).all(|(operand, known)| has_placement(operand, known))
    });
    let entry = match known {
        Some(entry) => entry,
        None => {
            let (terms, roots) = (unchecked.terms.clone(), unchecked.outputs.clone());
            scalars_of(&mut unchecked.terms).zip(&scalars).for_each(|((_, bits), &value)| *bits = value);
            let Flattened { program, .. } = unchecked.flattened()?;
            let Some(schedule) = program.writing_schedule(&inputs, outputs)? else {
                // SAFETY: passed on to the caller.
                return unsafe { program.write(&inputs, outputs) };
            };
            let entry = Rc::new(Entry { terms, outputs: roots, inputs: inputs.len(), backend, schedule });
            _ = RECENT.try_with(|recent| {
                let mut recent = recent.borrow_mut();
                if recent.len() == KEPT_SCHEDULES {
                    recent.clear();
                }
                recent.insert(hasher.finish(), entry.clone());
            });
            entry
        }
    };
    scalars.extend_from_slice(&entry.schedule.scalars[scalars.len()..]);
    // SAFETY: it was made for these terms and placements on such a device, and the caller vouches for the outputs.
    unsafe { entry.schedule.run_with(&scalars, &inputs, outputs) }
}
