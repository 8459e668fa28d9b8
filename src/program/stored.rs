//! The stored form of a program. It names everything in text, so it does not depend on the order of any enum.
//!
//! Version 1 is `{version, nodes: [{op, dtype, args, options}], outputs}`. The options are strings: an input's index,
//! a scalar's bits in hexadecimal, a cast's rounding and overflow, a stochastic cast's overflow, a custom operation's code,
//! the groups of a reduction, a repeat or an index, the output of an `old`, the axis of a `take` or a `put`.

use super::{Composite, Op, Operation, Over, Primitive, Program, Reduction, Term};
use crate::error::{Error, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename = "Program", deny_unknown_fields)]
struct Stored {
    #[serde(deserialize_with = "known_version")]
    version: u32,
    nodes: Vec<StoredNode>,
    outputs: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "Node", deny_unknown_fields)]
struct StoredNode {
    op: String,
    dtype: String,
    args: Vec<u32>,
    options: Vec<String>,
}

/// Checked as it is read, so that a later format is reported as such and not by its first unknown field.
fn known_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match u32::deserialize(deserializer)? {
        VERSION => Ok(VERSION),
        other => {
            Err(de::Error::custom(format!("program format {other} is unknown; this castiron reads format {VERSION}")))
        }
    }
}

impl StoredNode {
    fn new(term: &Term) -> Self {
        let options = match &term.operation {
            Operation::Input(number) | Operation::Old(number) | Operation::Take(number) | Operation::Put(number) => {
                vec![number.to_string()]
            }
            Operation::Scalar(bits) => vec![format!("{bits:x}")],
            Operation::Cast(round, overflow) => vec![round.to_string(), overflow.to_string()],
            Operation::StochasticCast(overflow) => vec![overflow.to_string()],
            Operation::Custom(code) => vec![code.to_string()],
            Operation::Reduce(_, over) | Operation::Repeat(over) | Operation::Index(over) => over.to_options(),
            Operation::Reinterpret | Operation::Op(_) => Vec::new(),
        };
        Self { op: term.operation.name().into(), dtype: term.dtype.to_string(), args: term.args.to_vec(), options }
    }

    fn term(&self) -> Result<Term, Box<dyn std::error::Error>> {
        let mut ops = Primitive::ALL.iter().map(|&op| Op::from(op)).chain(Composite::ALL.iter().map(|&op| op.into()));
        let operation = match (self.op.as_str(), &self.options[..]) {
            ("input", [index]) => Operation::Input(index.parse()?),
            ("old", [index]) => Operation::Old(index.parse()?),
            ("take", [axis]) => Operation::Take(axis.parse()?),
            ("put", [axis]) => Operation::Put(axis.parse()?),
            ("scalar", [bits]) => Operation::Scalar(u64::from_str_radix(bits, 16)?),
            ("cast", [round, overflow]) => Operation::Cast(round.parse()?, overflow.parse()?),
            ("stochastic_cast", [overflow]) => Operation::StochasticCast(overflow.parse()?),
            ("custom", [code]) => Operation::Custom(code.as_str().into()),
            ("reinterpret", []) => Operation::Reinterpret,
            (name, []) => Operation::Op(
                ops.find(|op| op.is_public() && op.signature().name == name)
                    .ok_or("no such operation without options")?,
            ),
            ("index", options) => Operation::Index(Over::from_options(options)?),
            ("repeat", options) => Operation::Repeat(Over::from_options(options)?),
            (name, options) => match Reduction::ALL.into_iter().find(|how| how.name() == name) {
                Some(how) => Operation::Reduce(how, Over::from_options(options)?),
                None => return Err(format!("no such operation with the options {options:?}").into()),
            },
        };
        Ok(Term { dtype: self.dtype.parse()?, operation, args: self.args[..].into() })
    }
}

impl Serialize for Program {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let nodes = self.terms.iter().map(StoredNode::new).collect();
        Stored { version: VERSION, nodes, outputs: self.outputs.to_vec() }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Program {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = Stored::deserialize(deserializer)?;
        let terms = stored.nodes.iter().enumerate().map(|(id, node)| {
            node.term()
                .map_err(|reason| Error::Program { node: format!("`%{id}: {}`", node.op), reason: reason.to_string() })
        });
        let program = terms.collect::<Result<_>>().and_then(|terms| Self::from_terms(terms, stored.outputs.into()));
        Ok(Self { is_trusted: false, ..program.map_err(de::Error::custom)? })
    }
}
