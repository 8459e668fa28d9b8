//! Giving a program's scalars new values, by the rules that the first ones were held by.

use super::term::narrowest;
use super::{Composite, NodeId, Op, Operation, Primitive, Program, Step};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::scalar::{Number, Round};

/// How a number becomes one scalar's bit pattern.
#[derive(Clone, Copy)]
pub(crate) struct ScalarRule {
    held: DType,
    role: Role,
}

#[derive(Clone, Copy)]
enum Role {
    Operand,
    /// Given in a narrow float type where a number of any other would have been held as `f32`.
    Narrow,
    Bound {
        is_min: bool,
    },
    Comparand {
        dtype: DType,
        toward: Option<Round>,
    },
}

impl Op {
    /// For a comparison: the side on which a neighbour of its second operand compares alike.
    pub(crate) fn neighbour_side(self) -> Option<Round> {
        match self {
            Self::Primitive(Primitive::Lt) | Self::Composite(Composite::Ge) => Some(Round::Up),
            Self::Primitive(Primitive::Le) | Self::Composite(Composite::Gt) => Some(Round::Down),
            _ => None,
        }
    }
}

impl Program {
    /// One for each of [`Self::scalars`].
    pub(crate) fn scalar_rules(&self) -> Vec<ScalarRule> {
        let scalars = (0..).zip(&self.terms).filter(|(_, term)| matches!(term.operation, Operation::Scalar(_)));
        let rule = |(index, (id, term)): (usize, (NodeId, &super::Term))| {
            let role = self.role_in_clip(index).or_else(|| self.role_in_operation(id)).unwrap_or(Role::Operand);
            ScalarRule { held: term.dtype, role }
        };
        scalars.enumerate().map(rule).collect()
    }

    /// Asks the kernel, in which a scalar bounds a clip even through a cast that changes nothing.
    fn role_in_clip(&self, index: usize) -> Option<Role> {
        let kernel = &self.lowered.kernel;
        let mut clips = kernel.nodes.iter().filter(|node| node.step == Step::Op(Primitive::Clip));
        let side =
            clips.find_map(|clip| clip.args[1..].iter().position(|&id| kernel.node(id).step == Step::Scalar(index)));
        side.map(|side| Role::Bound { is_min: side == 0 })
    }

    fn role_in_operation(&self, id: NodeId) -> Option<Role> {
        let held = self.terms[id as usize].dtype;
        self.terms.iter().filter(|term| term.args.contains(&id)).find_map(|term| {
            let Operation::Op(op) = term.operation else { return None };
            let dtype = narrowest(term.args.iter().map(|&arg| self.terms[arg as usize].dtype));
            match op.number_type(held) == held {
                false => Some(Role::Narrow),
                true => (op.signature().is_predicate && dtype.is_float() && term.args[0] != id)
                    .then(|| Role::Comparand { dtype, toward: op.neighbour_side() }),
            }
        })
    }
}

impl ScalarRule {
    #[inline]
    pub fn bits(self, number: Number) -> Result<u64> {
        match (number.bits_if(self.held), self.role) {
            (Some(bits), Role::Operand | Role::Narrow) => Ok(bits),
            _ => self.convert(number),
        }
    }

    fn convert(self, number: Number) -> Result<u64> {
        let Self { held, role } = self;
        let refusal = |remedy: &str| Error::Program {
            node: "a scalar".into(),
            reason: format!("{number} is not a value of {held}{remedy}"),
        };
        match role {
            Role::Bound { is_min } => number.to_bound(held, is_min),
            Role::Comparand { dtype, toward } if number.dtype() != Some(dtype) => {
                Ok(number.to_comparand(dtype, held, toward))
            }
            Role::Operand | Role::Comparand { .. } => number.to_operand(held).ok_or_else(|| refusal("")),
            Role::Narrow => (number.to_operand(held).filter(|&bits| Number::from_bits(held, bits) == number))
                .ok_or_else(|| refusal("; write an f32 there in the expression, so that it is held as one")),
        }
    }
}
