//! Says how a kernel that was not prepared differs from the nearest one that was.

use super::context::Wanted;
use crate::error::{Error, List};
use crate::program::{Kernel, Node, Step};
use std::mem::discriminant;

pub(super) fn refusal<'a>(wanted: Wanted<'_>, prepared: impl Iterator<Item = Wanted<'a>>) -> Error {
    let nearest = prepared.filter_map(|known| difference(wanted, known)).min();
    let (difference, remedy) = nearest.map_or_else(
        || ("no prepared kernel resembles it".into(), "prepare this operation at start-up"),
        |(_, difference, remedy)| (difference, remedy),
    );
    Error::NotPrepared { kernel: wanted.kernel.to_string(), difference, remedy }
}

/// How far apart the two are, in what, and the remedy; or nothing if they are unrelated.
fn difference(wanted: Wanted<'_>, known: Wanted<'_>) -> Option<(usize, String, &'static str)> {
    let (ours, theirs) = (wanted.kernel, known.kernel);
    let (form, known_form) = (wanted.form.to_string(), known.form.to_string());
    if ours == theirs && wanted.is_dependent != known.is_dependent {
        let difference =
            format!("it was prepared {} dependent launch", if known.is_dependent { "for" } else { "without" });
        return Some((1, difference, "prepare it on the device that runs it"));
    }
    if ours == theirs {
        let difference = match form == known_form {
            true => "its operands step or broadcast in another way than those for which it was prepared".into(),
            false => format!("these sizes, strides and addresses need the {form}, and it has the {known_form}"),
        };
        return Some((
            0,
            difference,
            "give `Program::prepare` specs with these strides, and ranges that hold these sizes",
        ));
    }
    if let Some(difference) = other_types(ours, theirs) {
        return Some((3, difference, "prepare it for these types too"));
    }
    let is_alike = ours.input_dtypes().eq(theirs.input_dtypes()) && ours.output_dtypes().eq(theirs.output_dtypes());
    if !is_alike {
        return None;
    }
    let remedy = "prepare the very expression that runs";
    let Some((node, known_node)) = ours.nodes.iter().zip(&theirs.nodes).find(|(ours, theirs)| ours != theirs) else {
        return Some((4, format!("the nearest is {theirs}, which ends otherwise"), remedy));
    };
    let distance =
        if ours.nodes.len() == theirs.nodes.len() && operations(ours).eq(operations(theirs)) { 2 } else { 4 };
    let (step, known_step) = (describe(ours, node), describe(theirs, known_node));
    Some((distance, format!("it has {step} where the nearest, {theirs}, has {known_step}"), remedy))
}

/// What a kernel does, leaving out the casts that its types bring.
fn operations(kernel: &Kernel) -> impl Iterator<Item = &Step> {
    kernel.nodes.iter().map(|node| &node.step).filter(|step| !matches!(step, Step::Cast(_)))
}

fn other_types(ours: &Kernel, theirs: &Kernel) -> Option<String> {
    let types = |kernel: &Kernel| format!("({}) -> ({})", List(kernel.input_dtypes()), List(kernel.output_dtypes()));
    let are_akin = operations(ours).map(discriminant).eq(operations(theirs).map(discriminant));
    (are_akin && types(ours) != types(theirs)).then(|| format!("the nearest is for {}", types(theirs)))
}

fn describe(kernel: &Kernel, node: &Node) -> String {
    let arguments = List(node.args.iter().map(|&id| match kernel.node(id).step {
        Step::Input(index) => format!("input {index}"),
        Step::Scalar(index) => format!("scalar {index}"),
        _ => format!("step {id}"),
    }));
    match node.step {
        Step::Cast(how) => {
            format!("a cast to {} (rounding {:?}, overflow {:?})", node.dtype, how.rounding, how.overflow)
        }
        Step::Op(op) => format!("`{}({arguments})`", op.name()),
        Step::Scalar(_) => format!("a number of type {}", node.dtype),
        Step::Custom(ref code) => format!("the custom code {code:?}"),
        ref step => format!("`{step:?}`"),
    }
}
