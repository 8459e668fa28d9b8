//! Copies, casts and clips on every kind of layout.

use super::jobs::{Operand, bound, compare, compare_on, random_conversion, random_shape};
use super::*;
use crate::{layout::Layout, program::Kernel, scalar::Conversion};
use std::collections::HashSet;

#[test]
fn copies_casts_and_clips_follow_any_layout() {
    let rng = &mut Rng::with_seed(4);
    let mut kinds = HashSet::new();
    for _ in 0..6000 / stride() {
        let by_width = [DType::I4, DType::U8, DType::BF16, DType::F32, DType::I64];
        let [from, to] =
            [(); 2].map(|()| if rng.bool() { *rng.choice(DType::ALL).unwrap() } else { by_width[rng.usize(..5)] });
        let (kernel, scalars) = match rng.u8(..3) {
            0 => (Kernel::copy(from), vec![]),
            1 => (Kernel::clip(from), vec![bound(rng, from), bound(rng, from)]),
            _ => (Kernel::cast(from, to, random_conversion(rng, from, to)), vec![rng.u64(..), rng.u64(..)]),
        };
        let shape = random_shape(rng);
        kinds.insert(std::mem::discriminant(&compare(rng, &kernel, &scalars, &shape)));
    }
    assert_eq!(kinds.len(), 4, "some kind of loop was never planned");
}

/// Each has a loop of its own, which random shapes are too small or too irregular to reach.
#[test]
fn the_usual_layouts_of_large_jobs_equal_the_interpreter() {
    use DType::*;
    let rng = &mut Rng::with_seed(10);
    let views: [(&[usize], &[isize]); 9] = [
        (&[128, 520], &[1, 128]),
        (&[141, 259], &[1, 143]),
        (&[2, 2, 301], &[602, 1, 2]),
        (&[2, 3, 9001], &[27_003, 1, 3]),
        (&[2, 4, 301], &[1204, 1, 4]),
        (&[2, 3001, 3], &[9003, 1, 3001]),
        (&[700, 64], &[1, 700]),
        (&[5, 1500], &[1601, 1]),
        (&[9000], &[1]),
    ];
    let pairs = [
        [U8, U8],
        [BF16, BF16],
        [F32, F32],
        [F64, F64],
        [U8, F32],
        [F32, BF16],
        [I4, F32],
        [F32, F4E2M1],
        [I64, F4E2M1],
        [F64, I4],
    ];
    let cases = views.into_iter().flat_map(|view| pairs.map(|pair| (view, pair)));
    for ((shape, strides), [from, to]) in cases.step_by(stride()) {
        let kernel = Kernel::cast(from, to, Conversion::default_for(to));
        for (simd, stream_from) in Simd::available().flat_map(|simd| [(simd, 0), (simd, usize::MAX)]) {
            let policy = Policy::new(|name, default| if name == "cpu_stream_from" { stream_from } else { default });
            let (dense, offset) = (Layout::row_major(shape).unwrap(), 2 * rng.usize(..20));
            let layouts = [(from, strides), (to, dense.strides())];
            let operands = layouts.map(|(dtype, strides)| {
                let layout = Layout::strided(shape, strides, offset, usize::MAX / 64).unwrap();
                Operand::with_layout(rng, dtype, dtype.packed_bits(), layout)
            });
            compare_on(&Engine { simd, policy }, &kernel, &[], &operands, dense, false);
        }
    }
}
