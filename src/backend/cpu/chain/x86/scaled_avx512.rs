//! Between `bf16` and a minifloat, times an `f32`, with AVX-512. One loop keeps the constants and tables of both ends in
//! registers, of which the interpreter's links would each load their own.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: `avx512bf16` and a whole window")]

use super::avx512::Avx512;
use super::step::{Action, Reading, Step, Stretch, for_each_line, for_each_window};
use super::window::Window;
use crate::backend::cpu::cast::x86::vector::Vector;
use crate::backend::cpu::chain::link::Binary;
use crate::backend::cpu::chain::port::Sweep;
use crate::backend::cpu::simd::Ahead;

pub(super) unsafe fn try_run(steps: &mut [Step], sweep: &Sweep<'_>, ahead: &mut Ahead<'_>) -> bool {
    let [source, Step { action: Action::Binary(Binary::Mul, reading), .. }, target, _end] = *steps else {
        return false;
    };
    macro_rules! with_reading {
        ($narrows:literal) => {
            match reading {
                Reading::F32 => run::<$narrows, { Reading::F32 as u8 }>,
                Reading::Shared => run::<$narrows, { Reading::Shared as u8 }>,
                Reading::Runs => run::<$narrows, { Reading::Runs as u8 }>,
                _ => return false,
            }
        };
    }
    let run = match (source.action, target.action) {
        (Action::Binary(Binary::Load, Reading::Bf16), Action::StoreMinifloat { .. }) => with_reading!(true),
        // Look-up is faster for codes that lie two to a byte.
        (Action::LoadMinifloat(_), Action::StoreBf16) if source.packed(0).is_none() => with_reading!(false),
        _ => return false,
    };
    for_each_line::<Avx512>(steps, sweep, |steps, stretch| run([steps[0], steps[1], steps[2]], stretch, ahead));
    true
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512bf16")]
unsafe fn run<const NARROWS: bool, const READING: u8>(
    [source, factor, target]: [Step; 3],
    stretch: Stretch,
    ahead: &mut Ahead<'_>,
) -> Option<usize> {
    macro_rules! scaled {
        ($x:expr, $first:expr) => {{
            let (x, y) = ($x, Avx512::read::<READING>(&factor, $first));
            Avx512::from_fn(
                #[inline(always)]
                |number| Vector::mul(x.vector(number), y.vector(number)),
            )
        }};
    }
    match (source.action, target.action) {
        (_, Action::StoreMinifloat { format, .. }) if NARROWS => for_each_window!(stretch, ahead, |first| {
            scaled!(Avx512::read::<{ Reading::Bf16 as u8 }>(&source, first), first)
                .store_minifloat(&format, &target, first)
        }),
        (Action::LoadMinifloat(format), _) if !NARROWS => for_each_window!(stretch, ahead, |first| {
            scaled!(Avx512::load_minifloat(&format, &source, first), first).store_bf16::<false>(&target, first)
        }),
        _ => unreachable!("`try_run` has checked the ends"),
    }
}
