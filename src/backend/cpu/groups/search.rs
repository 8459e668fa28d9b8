//! Reductions that only look for one element of each group, by a key.

use super::chain::args;
use super::view::{Shape, View};
use crate::backend::cpu::simd::{Simd, with_type};
use crate::backend::cpu::words::read_word;
use crate::dtype::DType;
use crate::plan::Level;
use crate::program::Primitive::{Eq, Ne, Or, Select};
use crate::program::{Kernel, NodeId, Reducer, Step};
use std::mem::MaybeUninit;

const LANES: usize = 64;

#[derive(Clone, Copy)]
pub(super) enum Search {
    /// The second half of an argmax or argmin: the number of the first element that is NaN or has the key's bits.
    First,
    /// The element whose number the key is, or −∞. That is how a cross-entropy finds its target's logit.
    Numbered,
}

impl Search {
    /// If a node is one: with its `f32` elements, and the key.
    pub fn of(kernel: &Kernel, id: NodeId) -> Option<(Self, [NodeId; 2])> {
        first(kernel, id).map(|nodes| (Self::First, nodes)).or_else(|| Some((Self::Numbered, numbered(kernel, id)?)))
    }

    /// A group is a line, or `across` the lines one place in each. Its elements here are numbered from `first`.
    ///
    /// # Safety
    /// `from` must hold an array of `f32` or `bf16` of this shape. `keys` must hold one for each of its groups, and `found`
    /// have room for as many results, apart from both.
    pub unsafe fn run(
        self,
        simd: Simd,
        from: (View, Shape),
        (first, across): (usize, bool),
        [keys, found]: [*mut u8; 2],
    ) {
        use std::slice::{from_raw_parts, from_raw_parts_mut};
        let groups = if across { from.1.len } else { from.1.lines };
        // SAFETY: the caller vouches for the memory, whose types are those of the nodes.
        unsafe {
            match self {
                Self::First => find_first(
                    simd,
                    from,
                    (first, across),
                    from_raw_parts(keys.cast(), groups),
                    from_raw_parts_mut(found.cast(), groups),
                ),
                Self::Numbered => find_numbered(
                    from,
                    (first, across),
                    from_raw_parts(keys.cast(), groups),
                    from_raw_parts_mut(found.cast(), groups),
                ),
            }
        }
    }
}

fn numbered(kernel: &Kernel, id: NodeId) -> Option<[NodeId; 2]> {
    let (node, step) = (kernel.node(id), |id: NodeId| &kernel.node(id).step);
    let is_max = (node.dtype, &node.step) == (DType::F32, &Step::Reduce(Reducer::Max, Level::Group));
    let &[is_chosen, x, none] = args(kernel, *node.args.first().filter(|_| is_max)?, Select)? else { return None };
    let &[number, key] = args(kernel, is_chosen, Eq)? else { return None };
    let index = *kernel.node(number).args.first().filter(|_| *step(number) == Step::Reinterpret)?;
    let least = Step::Constant(f32::NEG_INFINITY.to_bits().into());
    let is_numbered = kernel.node(key).dtype == DType::I64 && *step(index) == Step::Index(Level::Group);
    (is_numbered && *step(none) == least).then_some([x, key])
}

unsafe fn find_numbered(
    (from, Shape { lines, len }): (View, Shape),
    (first, across): (usize, bool),
    keys: &[u64],
    found: &mut [MaybeUninit<f32>],
) {
    for (group, (&key, found)) in keys.iter().zip(found).enumerate() {
        let place =
            Some(key.wrapping_sub(first as u64)).filter(|&place| place < if across { lines } else { len } as u64);
        found.write(place.map_or(f32::NEG_INFINITY, |place| {
            let at = if across { from.at(place as usize, group) } else { from.at(group, place as usize) };
            // SAFETY: the place lies within the array, for which the caller vouches.
            f32::from_bits((unsafe { read_word(at, from.size) } as u32) << (32 - 8 * from.size))
        }));
    }
}

fn first(kernel: &Kernel, id: NodeId) -> Option<[NodeId; 2]> {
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

/// Few elements match, so it looks through many at a time for any. A group that has none gets `u64::MAX`.
unsafe fn find_first(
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
