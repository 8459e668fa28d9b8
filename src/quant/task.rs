//! What a quantising call computes from its source, and the schedules that each thread keeps for that.

use super::dequantize::uniform;
use super::recipe::Encoding;
use super::scheme::{Family, Scheme};
use crate::dtype::DType;
use crate::error::Result;
use crate::expr::{Expr, Flattened};
use crate::layout::Layout;
use crate::plan::Plan;
use crate::program::{Kernel, Options, Over, Placement, Program, Schedule};
use crate::scalar::Mode;
use crate::tensor::{Dyn, Operand, Raw, TensorView};
use std::{cell::RefCell, collections::VecDeque, rc::Rc};

/// Enough for the kinds of activation in a layer of a model.
const KEPT_SCHEDULES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Task {
    /// The elements, the scales, and the tensor scale or the zero points if the scheme has them.
    Encode(Scheme),
    /// Raises the tensor's peak.
    Peak(Scheme),
    /// So many copies of the scaled elements, and then it raises the peak.
    Delayed { element: DType, copies: usize },
}

/// All that a schedule depends on.
#[derive(PartialEq)]
struct Key {
    task: Task,
    source: Program,
    placements: Vec<Placement>,
}

thread_local! {
    /// The latest first. Building, lowering and cutting a recipe takes several times as long as a launch.
    static SCHEDULES: RefCell<VecDeque<(Key, Rc<Schedule>)>> = const { RefCell::new(VecDeque::new()) };
}

impl Task {
    /// The source and then the outputs, for [`Flattened::after`]. `given` is the tensor's peak or the multiplier.
    pub fn expressions<'a>(
        self,
        x: &Expr<'a, f32>,
        shape: &[usize],
        given: Option<&TensorView<'a, f32>>,
    ) -> Result<Vec<Expr<'a, Dyn>>> {
        let (source, given) = (x.clone().into_dyn(), given.map(uniform));
        Ok(match self {
            Self::Encode(scheme) => {
                // Nothing has no least value, but like zeros it has a scale of 1.
                let (x, over) = match scheme.over(shape)? {
                    _ if scheme.family == Family::Asymmetric && shape.contains(&0) => {
                        (Expr::scalar(0.0), Over::from(..))
                    }
                    over => (x.clone(), over),
                };
                let Encoding { elements, scales, tensor_scale, zero_points } = scheme.encode(&x, over, given);
                let others = tensor_scale.map(Expr::into_dyn).into_iter().chain(zero_points);
                [x.into_dyn(), elements, scales].into_iter().chain(others).collect()
            }
            Self::Peak(scheme) => vec![source, scheme.tensor_amax(x).into_dyn()],
            Self::Delayed { element, copies } => {
                let elements = given.into_iter().fold(x.clone(), |x, by| x * by).cast_to(element, Mode::SATURATE);
                [source].into_iter().chain(vec![elements; copies]).chain([x.amax(..).into_dyn()]).collect()
            }
        })
    }

    /// See `Options::raised`.
    pub fn raised(self) -> Option<usize> {
        match self {
            Self::Encode(_) => None,
            Self::Peak(_) => Some(0),
            Self::Delayed { copies, .. } => Some(copies),
        }
    }

    /// Rows stay in one piece, which needs no scratch. A whole tensor would then leave most of a device idle.
    pub fn may_spread(self, program: &Program) -> bool {
        program.reductions().filter(|&over| over == Over::from(..)).count() > usize::from(self.raised().is_some())
    }

    /// `source` is `x`, flattened, and `given` has one element.
    ///
    /// # Safety
    /// As for `Schedule::run`, and the outputs must have the types of the task's expressions.
    pub unsafe fn write(
        self,
        x: &Expr<'_, f32>,
        source: Flattened<'_>,
        given: Option<&TensorView<'_, f32>>,
        outputs: &[Operand<'_>],
    ) -> Result<()> {
        let single = given.map(|given| as_single(&given.raw, 0)).transpose()?;
        let inputs: Vec<_> = source.tensors.iter().copied().chain(single.as_ref().map(Operand::from)).collect();
        let placements = inputs.iter().chain(outputs).map(Operand::placement).collect();
        let key = Key { task: self, source: source.program, placements };
        let find = |kept: &RefCell<VecDeque<(Key, Rc<Schedule>)>>| {
            kept.borrow().iter().find(|(known, _)| *known == key).map(|(_, schedule)| schedule.clone())
        };
        if let Ok(Some(schedule)) = SCHEDULES.try_with(find) {
            // SAFETY: it was cut for these placements, and the caller vouches for the outputs.
            return unsafe { schedule.run(&inputs, outputs) };
        }

        let expressions = self.expressions(x, outputs[0].layout().shape(), given)?;
        let Flattened { program, tensors } = Flattened::after(&expressions)?;
        let (backend, may_spread) = (&outputs[0].raw.device.backend, self.may_spread(&program));
        let segment_len = |kernel: &Kernel, plan: &Plan| backend.segment_len(kernel, plan).filter(|_| may_spread);
        let schedule = Rc::new(program.schedule(
            &tensors,
            outputs,
            Options { segment_len: &segment_len, raised: self.raised(), ..Options::WHOLE_GROUPS },
        )?);
        // It must not depend on the device, nor on the given tensor being one of the source's too.
        if !may_spread && tensors.len() == inputs.len() {
            _ = SCHEDULES.try_with(|kept| {
                let mut kept = kept.borrow_mut();
                kept.truncate(KEPT_SCHEDULES - 1);
                kept.push_front((key, schedule.clone()));
            });
        }
        // SAFETY: it was cut for these operands, and the caller vouches for the outputs.
        unsafe { schedule.run(&tensors, outputs) }
    }
}

/// A tensor of one element, at another rank.
pub(super) fn as_single<'a>(raw: &Raw<'a>, rank: usize) -> Result<Raw<'a>> {
    Ok(raw.with_layout(Layout::strided(&vec![1; rank], &vec![0; rank], raw.layout.offset(), raw.capacity())?))
}
