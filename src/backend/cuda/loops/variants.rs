//! The variants that one kernel can take over plans of one kind, rank and access.

use super::box_tile;
use super::policy::{Cost, Operand, Policy};
use super::variant::{Access, Form, Variant};
use crate::backend::cuda::functor::{position_count, scalar_count};
use crate::dtype::DType;
use crate::plan::{self, Loop, Plan};
use crate::program::{Kernel, Node, Primitive, Step};
use crate::scalar::Conversion;

/// Enough for `a × b + c` of three 16-bit inputs.
const MOST_LIGHT_NODES: usize = 12;
/// Per cent. A tile's idle lanes take as long over a kernel's arithmetic as the others.
const LEAST_HEAVY_TILE_FILL: u32 = 85;

#[inline]
pub fn cost_of(kernel: &Kernel) -> Cost {
    let is_native = |dtype: DType| {
        dtype.bits() >= 16 || matches!(dtype, DType::Bool | DType::U8 | DType::I8 | DType::F8E4M3 | DType::F8E5M2)
    };
    let is_cheap = |node: &Node| match node.step {
        Step::Input(_) | Step::Scalar(_) | Step::Constant(_) | Step::Reinterpret => true,
        Step::Cast(conversion) => {
            conversion == Conversion::default_for(node.dtype)
                && is_native(node.dtype)
                && is_native(kernel.node(node.args[0]).dtype)
        }
        Step::Op(op) => !op.is_sequence() && !matches!(op, Primitive::Div | Primitive::Rem | Primitive::Sqrt),
        _ => false,
    };
    let nodes = kernel.nodes.len();
    Cost { nodes, is_light: nodes <= MOST_LIGHT_NODES && kernel.nodes.iter().all(is_cheap) }
}

#[derive(Clone, Copy)]
pub struct Variants<'a> {
    pub policy: &'a Policy,
    kernel: &'a Kernel,
    plan: &'a Plan,
    cost: Cost,
    /// A light kernel's threads have little to do as it is.
    spreads_thin: bool,
    /// A plan may have position tracks after the last that the kernel uses.
    positions: usize,
}

impl<'a> Variants<'a> {
    /// A block of a list has to find its job first, so it takes as much as that of a heavy kernel. Nor is it spread
    /// thin: the list as a whole is large, and each further variant would cost it a launch.
    #[inline]
    pub fn new(policy: &'a Policy, kernel: &'a Kernel, plan: &'a Plan, is_listed: bool) -> Self {
        let mut cost = cost_of(kernel);
        let spreads_thin = !cost.is_light && !is_listed;
        cost.is_light &= !is_listed;
        let positions = if plan.positions().is_empty() { 0 } else { position_count(kernel) };
        Self { policy, kernel, plan, cost, spreads_thin, positions }
    }

    /// All that `Geometry::choose` can give, over all lengths, strides and addresses. Some may come twice.
    pub fn all(self) -> impl Iterator<Item = Variant> {
        let forms: &[Form] = match self.plan.kind {
            Loop::Flat if self.plan.outputs().len() == 1 => &[Form::Flat, Form::Shifted],
            Loop::Flat => &[Form::Flat, Form::Shifted, Form::Gather],
            Loop::Rows => &[Form::Rows, Form::Ragged, Form::Gather],
            Loop::Tiled { .. } if !self.has_strided_output() => &[Form::WideTile, Form::TurnedTile, Form::Gather],
            Loop::Tiled { .. } | Loop::Gather => &[Form::Gather],
        };
        let boxes = [false, true].map(|stages_broadcasts| self.box_tile(stages_broadcasts));
        let others = [self.thin(self.of(forms[0]))].into_iter().chain(boxes).flatten();
        forms.iter().map(move |&form| self.of(form)).chain(others)
    }

    #[inline]
    pub fn of(&self, form: Form) -> Variant {
        self.policy.variant(form, self.plan.shape.len(), self.cost, self.operands())
    }

    /// The flat or row variant for the plan's number of elements.
    #[inline]
    pub fn for_its_size(&self, form: Form) -> Variant {
        let usual = self.of(form);
        self.thin(usual).filter(|_| self.plan.len() < self.policy.spread_below as usize).unwrap_or(usual)
    }

    #[inline]
    fn thin(&self, usual: Variant) -> Option<Variant> {
        (matches!(usual.form, Form::Flat | Form::Rows) && self.spreads_thin)
            .then(|| self.policy.spread_thin(usual, self.positions > 0))
    }

    /// An input that is broadcast along the last axis must be staged if it varies along a box's other columns.
    pub fn box_tile(&self, stages_broadcasts: bool) -> Option<Variant> {
        let restaged = |operand: Operand| match operand.access {
            Access::Broadcast if stages_broadcasts && operand.is_input => Operand { access: Access::Staged, ..operand },
            _ => operand,
        };
        let can_be_stored = |track: &plan::Track| track.bits != 4 || track.access == plan::Access::Contiguous;
        // Lanes must take neighbouring elements of an output with gaps, which the gather loop does more simply.
        let gains = match self.plan.kind {
            Loop::Flat => false,
            Loop::Gather => !self.has_strided_output(),
            Loop::Rows | Loop::Tiled { .. } => true,
        };
        (gains && self.plan.outputs().iter().all(can_be_stored))
            .then(|| {
                self.policy.variant(Form::BoxTile, self.plan.shape.len(), self.cost, self.operands().map(restaged))
            })
            .filter(|variant| box_tile::has_room(variant, self.plan.operands().len(), scalar_count(self.kernel)))
    }

    /// The per cent of a wide tile that a matrix must fill.
    pub fn least_tile_fill(&self) -> u32 {
        if self.cost.is_light {
            self.policy.min_tile_fill
        } else {
            self.policy.min_tile_fill.max(LEAST_HEAVY_TILE_FILL)
        }
    }

    pub fn has_strided_output(&self) -> bool {
        self.plan.outputs().iter().any(|track| track.access == plan::Access::Strided)
    }

    #[inline]
    fn operands(&self) -> impl Iterator<Item = Operand> {
        let (plan, inputs) = (self.plan, self.plan.inputs().len());
        plan.tracks[..plan.operands().len() + self.positions].iter().enumerate().map(move |(index, track)| Operand {
            bits: track.bits,
            is_input: index < inputs,
            access: match track.access {
                plan::Access::Contiguous => Access::Contiguous,
                plan::Access::Broadcast => Access::Broadcast,
                plan::Access::Strided => Access::Strided,
                plan::Access::Transposed => Access::Staged,
            },
        })
    }
}
