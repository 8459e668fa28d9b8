//! Whether two borrowed tensors share memory, which the borrow checker cannot know.

use crate::tensor::kind::Kind;
use crate::tensor::{Raw, TensorView};

/// False only if no element of one lies on an element of the other, as [`borrow_mut`](super::borrow_mut) requires.
///
/// It is false for tensors whose spans are apart, and for those that keep to different parts of a stride, as a matrix's
/// column slices do.
pub fn may_overlap(first: &TensorView<'_, impl Kind>, second: &TensorView<'_, impl Kind>) -> bool {
    let both = [&first.raw, &second.raw];
    let [(start, len), (other_start, other_len)] = both.map(|raw| span(raw, |_| true));
    if first.is_empty() || second.is_empty() || start + len <= other_start || other_start + other_len <= start {
        return false;
    }
    let are_apart_modulo = |period: i128| {
        let [(start, len), (other_start, other_len)] = both.map(|raw| span(raw, |step| step % period != 0));
        (len..=period - other_len).contains(&(other_start - start).rem_euclid(period))
    };
    !both.into_iter().flat_map(steps).any(|(_, step)| are_apart_modulo(step.abs()))
}

/// For each axis that moves: how many steps it takes, and their length in bits.
fn steps(raw: &Raw<'_>) -> impl Iterator<Item = (i128, i128)> {
    let moving = raw.layout.axes().filter(|&(len, stride)| len > 1 && stride != 0);
    moving.map(|(len, stride)| (len as i128 - 1, stride as i128 * i128::from(raw.bits)))
}

/// The lowest bit that the chosen steps reach, and how many bits they span.
fn span(raw: &Raw<'_>, is_chosen: impl Fn(i128) -> bool) -> (i128, i128) {
    let bits = i128::from(raw.bits);
    let first = 8 * raw.memory().place.address() as i128 + raw.layout.offset() as i128 * bits;
    let reaches = steps(raw).filter(|&(_, step)| is_chosen(step)).map(|(count, step)| count * step);
    reaches.fold((first, bits), |(start, len), reach| (start + reach.min(0), len + reach.abs()))
}
