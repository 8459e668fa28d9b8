//! A window in registers: what each level must be able to do with one, and the stores that they share.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: the window's level and its memory")]

use super::step::{Minifloat, Step, Stretch};
use crate::backend::cpu::cast::Truncator;
use crate::backend::cpu::cast::x86::function::Sequence;
use crate::backend::cpu::cast::x86::minifloat::Narrower;
use crate::backend::cpu::cast::x86::vector::Vector;
use crate::backend::cpu::chain::link::WINDOW;
use crate::backend::cpu::simd::Ahead;
use core::arch::x86_64::*;

/// Every function needs a processor that has the window's level. Those that take a step and the number of the window's
/// `first` element read or write that step's memory.
pub(super) trait Window: Copy {
    type Vector: Vector;
    const IS_AVX512: bool;

    fn code<B: Body>() -> Code;
    /// Takes a window through steps that have this level's code.
    unsafe fn run(steps: &[Step], first: usize);
    unsafe fn run_stretch(steps: &[Step], stretch: Stretch, ahead: &mut Ahead<'_>) -> Option<usize>;

    /// `vector` is given each number in turn. Mark it `#[inline(always)]`.
    unsafe fn from_fn(vector: impl Fn(usize) -> Self::Vector) -> Self;
    fn vector(&self, number: usize) -> Self::Vector;

    /// For a `Reading`.
    unsafe fn read<const READING: u8>(step: &Step, first: usize) -> Self;
    unsafe fn load_minifloat(format: &Minifloat, step: &Step, first: usize) -> Self;
    unsafe fn load_integer(format: Integer, step: &Step, first: usize) -> Self;

    /// `spare` has room for a window.
    unsafe fn apply<S: Sequence>(self, spare: *mut Self) -> Self;
    /// To `bf16` and back.
    unsafe fn shortened(self) -> Self;
    /// Combines neighbours three times, which is the order of a sum. The results are the first eight lanes.
    unsafe fn tree<const IS_PAIRED: bool>(
        self,
        op: impl Fn(Self::Vector, Self::Vector) -> Self::Vector,
    ) -> Self::Vector;

    unsafe fn store_f32(self, step: &Step, first: usize);
    unsafe fn store_f16(self, step: &Step, first: usize);
    unsafe fn store_bf16<const IS_PAIRED: bool>(self, step: &Step, first: usize);
    unsafe fn store_minifloat(self, format: &Narrower, step: &Step, first: usize);
    unsafe fn store_integer(self, format: Truncator, step: &Step, first: usize);
}

/// What a step does with a window, at any level.
pub(super) trait Body {
    unsafe fn run<W: Window>(x: W, step: *const Step, first: usize) -> Next<W>;
}

pub(super) enum Next<W> {
    Jump(*const Step, W),
    /// With the step at which to go on, or null.
    Return(*const Step),
}

/// A function that takes its step, the number of the window's first element, and the vectors of one level's window.
pub(super) type Code = *const ();

/// Memory for a window.
#[repr(align(64))]
pub(super) struct Temporary(#[expect(dead_code, reason = "steps use it through pointers")] [f32; WINDOW]);

/// See `Source::Byte`.
#[derive(Clone, Copy)]
pub(super) struct Integer {
    pub mask: u8,
    pub sign: u8,
}

/// How a target is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    Cached,
    Streamed,
    StreamedInHalves,
}

#[inline(always)]
pub(super) unsafe fn put<const N: usize>(vectors: [__m256i; N], to: *mut u8, manner: Manner) {
    let to = to.cast::<__m256i>();
    if manner == Manner::Cached {
        for (index, &vector) in vectors.iter().enumerate() {
            to.add(index).write_unaligned(vector);
        }
    } else if manner == Manner::Streamed {
        for (index, &vector) in vectors.iter().enumerate() {
            _mm256_stream_si256(to.add(index), vector);
        }
    } else {
        for (index, &vector) in vectors.iter().enumerate() {
            stream_in_halves(to.add(index), vector);
        }
    }
}

/// Allocators align only to half a vector. The intrinsic for those has the encoding from before AVX, and
/// mixing the two stalls some processors.
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn stream_in_halves(to: *mut __m256i, vector: __m256i) {
    core::arch::asm!(
        "vmovntdq [{to}], {low}",
        "vmovntdq [{to} + 16], {high}",
        to = in(reg) to,
        low = in(xmm_reg) _mm256_castsi256_si128(vector),
        high = in(xmm_reg) _mm256_extracti128_si256::<1>(vector),
        options(nostack, preserves_flags),
    );
}

/// Tells the compiler to give its registers to the other branch.
#[cold]
#[inline(always)]
pub(super) fn seldom() {}

/// The part of a [`Window`] that passes it from step to step, in the registers that the System V convention gives it.
macro_rules! threaded_code {
    ($features:literal, $window:ident($vectors:tt): $($x:ident $register:tt),+: $vector:ty) => {
        fn code<B: Body>() -> Code {
            #[target_feature(enable = $features)]
            #[allow(clippy::too_many_arguments, improper_ctypes_definitions, reason = "they are the window")]
            unsafe extern "sysv64" fn code<B: Body>(step: *const Step, first: usize, $($x: $vector),+) -> *const Step {
                match B::run($window($vectors), step, first) {
                    Next::Jump(step, $window($vectors)) => threaded_code!(@call step, first, $($x),+: $vector),
                    Next::Return(step) => step,
                }
            }
            code::<B> as Code
        }

        #[target_feature(enable = $features)]
        #[inline]
        unsafe fn run(steps: &[Step], first: usize) {
            let mut step = steps.as_ptr();
            loop {
                // The first step is a load, so whatever the registers hold will do.
                let ($($x),+);
                core::arch::asm!("", $(out($register) $x,)+ options(nomem, nostack, preserves_flags));
                step = threaded_code!(@call step, first, $($x),+: $vector);
                if step.is_null() {
                    return;
                }
            }
        }

        #[target_feature(enable = $features)]
        unsafe fn run_stretch(steps: &[Step], stretch: Stretch, ahead: &mut Ahead<'_>) -> Option<usize> {
            for_each_window!(stretch, ahead, |first| Self::run(steps, first))
        }
    };
    // A call that passes vectors must stand in a function that has them, so this cannot be one of its own.
    (@call $step:ident, $first:ident, $($x:ident),+: $vector:ty) => {{
        #[allow(improper_ctypes_definitions, reason = "only Rust calls these")]
        type Function = unsafe extern "sysv64" fn(*const Step, usize, $($x: $vector),+) -> *const Step;
        core::mem::transmute::<Code, Function>((*$step).code)($step, $first, $($x),+)
    }};
}
pub(super) use threaded_code;
