//! The second half of an argmax or argmin of floats. Few elements match, so it looks through many at a time for any.

use super::chain::args;
use super::view::{Shape, View};
use crate::backend::cpu::simd::{Simd, with_type};
use crate::dtype::DType;
use crate::plan::Level;
use crate::program::Primitive::{Eq, Ne, Or, Select};
use crate::program::{Kernel, NodeId, Reducer, Step};
use std::mem::MaybeUninit;

const LANES: usize = 64;

/// If a node finds the first element of each group that is NaN or has the bits of a key: the `f32` elements and key.
pub(super) fn searched(kernel: &Kernel, id: NodeId) -> Option<[NodeId; 2]> {
    let (node, step) = (kernel.node(id), |id: NodeId| &kernel.node(id).step);
    let candidate = *node.args.first().filter(|_| node.step == Step::Reduce(Reducer::Min, Level::Group))?;
    let &[matches, index, none] = args(kernel, candidate, Select)? else { return None };
    let &[is_equal, is_nan] = args(kernel, matches, Or)? else { return None };
    let float = |bits: NodeId| Some(*kernel.node(bits).args.first()?).filter(|_| *step(bits) == Step::Reinterpret);
    let &[bits, key_bits] = args(kernel, is_equal, Eq)? else { return None };
    let floats @ [x, _] = [float(bits)?, float(key_bits)?];
    let are_f32 = floats.iter().all(|&id| kernel.node(id).dtype == DType::F32);
    let gives_index = (step(index), step(none)) == (&Step::Index(Level::Group), &Step::Constant(u64::MAX));
    (are_f32 && gives_index && args(kernel, is_nan, Ne)? == [x, x]).then_some(floats)
}

/// Writes the number of each group's first match, counted from `first`, or `u64::MAX`. A group is a line,
/// or `across` the lines one place in each.
///
/// # Safety
/// `from` must hold an array of `f32` or `bf16` of this shape.
pub(super) unsafe fn find_first(
    simd: Simd,
    (from, Shape { lines, len }): (View, Shape),
    (first, across): (usize, bool),
    keys: &[u32],
    found: &mut [MaybeUninit<u64>],
) {
    found.fill(MaybeUninit::new(u64::MAX));
    // SAFETY: all have just been written.
    let found = unsafe { &mut *(std::ptr::from_mut(found) as *mut [u64]) };
    with_type!(from.size, T: [2 => i16, _ => i32] simd.vectorise(found, #[inline(always)] move |found| {
        const DROPPED: u32 = 32 - T::BITS;
        const INFINITY: T = (f32::INFINITY.to_bits() >> DROPPED) as T;
        // Only NaN matches a key that the type cannot hold.
        let narrow = |key: u32| if key >> DROPPED << DROPPED == key { (key >> DROPPED) as T } else { T::MAX };
        let matches = |bits: T, key: T| (bits == key) | (bits & T::MAX > INFINITY);
        for line in 0..lines {
            // SAFETY: the caller vouches for the line.
            let values = unsafe { std::slice::from_raw_parts(from.at(line, 0).cast::<T>(), len) };
            // A fold, unlike `any`, vectorises.
            if across {
                for ((values, keys), found) in values.chunks(LANES).zip(keys.chunks(LANES)).zip(found.chunks_mut(LANES)) {
                    let each = || values.iter().zip(keys).map(|(&bits, &key)| matches(bits, narrow(key)));
                    if each().fold(0, |any, matches| any | T::from(matches)) != 0 {
                        for (_, found) in each().zip(found).filter(|&(matches, _)| matches) {
                            *found = (*found).min((first + line) as u64);
                        }
                    }
                }
                continue;
            }
            let (key, windows) = (narrow(keys[line]), values.as_chunks::<LANES>().0);
            let mut passed = 0;
            while windows.get(passed).is_some_and(|window| window.iter().fold(0, |any, &bits| any | T::from(matches(bits, key))) == 0) {
                passed += 1;
            }
            if let Some(index) = values[passed * LANES..].iter().position(|&bits| matches(bits, key)) {
                found[line] = (first + passed * LANES + index) as u64;
            }
        }
    }));
}
