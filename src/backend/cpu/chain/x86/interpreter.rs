//! Runs any chain, as threaded code: each link is a function that ends by calling the next.
//!
//! The System V convention passes a whole window in registers, and the compiler makes those calls jumps. So a link costs
//! about four instructions besides its work. A `match` in a loop costs three times that, and spills the window.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2, F16C, FMA and a whole window")]
#![allow(improper_ctypes_definitions, reason = "only Rust calls these")]

use super::step::{Action, Reading, Step, Stretch, for_each_line, for_each_window};
use super::window::*;
use crate::backend::cpu::cast::x86::formats::{Bf16, Byte, Half, Single};
use crate::backend::cpu::cast::x86::group::*;
use crate::backend::cpu::chain::link::{Binary, REDUCED};
use crate::backend::cpu::chain::port::{SHORTEST_RUN, Sweep};
use crate::backend::cpu::simd::Ahead;
use crate::program::Reducer;
use core::arch::x86_64::*;

type V = __m256;
/// Takes its step, the number of the window's first element, and the window. Gives the step at which to go on, or null.
pub(super) type Code = unsafe extern "sysv64" fn(*const Step, usize, V, V, V, V, V, V, V, V) -> *const Step;

pub(super) unsafe fn run(steps: &mut [Step], sweep: &Sweep<'_>, ahead: &mut Ahead<'_>) {
    #[target_feature(enable = "avx2,f16c,fma")]
    unsafe fn run_stretch(steps: &[Step], stretch: Stretch, ahead: &mut Ahead<'_>) -> Option<usize> {
        for_each_window!(stretch, ahead, |first| run_one_window(steps, first))
    }
    for_each_line(steps, sweep, |steps, stretch| run_stretch(steps, stretch, ahead));
}

/// A call that passes vectors must stand in a function that has them, so this cannot be one of its own.
macro_rules! call {
    ($step:expr, $first:expr, $window:expr) => {{
        let (step, [[a, b, c, d], [e, f, g, h]]): (*const Step, Window) = ($step, $window);
        ((*step).code)(step, $first, a, b, c, d, e, f, g, h)
    }};
}

#[target_feature(enable = "avx2,f16c,fma")]
#[inline]
pub(super) unsafe fn run_one_window(steps: &[Step], first: usize) {
    let mut step = steps.as_ptr();
    loop {
        // The first step is a load, so whatever the registers hold will do.
        let (a, b, c, d, e, f, g, h);
        core::arch::asm!(
            "",
            out("ymm0") a, out("ymm1") b, out("ymm2") c, out("ymm3") d,
            out("ymm4") e, out("ymm5") f, out("ymm6") g, out("ymm7") h,
            options(nomem, nostack, preserves_flags),
        );
        step = call!(step, first, [[a, b, c, d], [e, f, g, h]]);
        if step.is_null() {
            return;
        }
    }
}

/// Code that gives what `$body` does.
macro_rules! code {
    (|$x:pat_param, $step:ident, $first:ident| $body:expr) => {{
        #[target_feature(enable = "avx2,f16c,fma")]
        #[allow(clippy::too_many_arguments, reason = "they are the window")]
        unsafe extern "sysv64" fn code(
            $step: *const Step,
            $first: usize,
            a: V,
            b: V,
            c: V,
            d: V,
            e: V,
            f: V,
            g: V,
            h: V,
        ) -> *const Step {
            let $x: Window = [[a, b, c, d], [e, f, g, h]];
            $body
        }
        code as Code
    }};
}

/// Code that passes the window `$body` on to the next step. `$action` binds parts of its own step's action.
macro_rules! link {
    (|$x:pat_param, $step:pat_param, $first:pat_param $(, $action:pat_param)?| $body:expr) => {
        code!(|$x, step, first| {
            let ($step, $first) = (&*step, first);
            $(let $action = (*step).action else { core::hint::unreachable_unchecked() };)?
            call!(step.add(1), first, $body)
        })
    };
}

/// Evaluates `$body` with the constant `$name` equal to `$value`, which is one of these variants.
macro_rules! with_constant {
    ($value:expr, $name:ident: $type:ident [$($variant:ident)+] $body:expr) => {
        match $value {
            $($type::$variant => {
                const $name: $type = $type::$variant;
                $body
            })+
        }
    };
}

macro_rules! with_reading {
    ($value:expr, $name:ident => $body:expr) => {
        with_constant!($value, $name: Reading [F32 F16 Bf16 Pairs Shared Runs] $body)
    };
}

impl Action {
    pub(super) fn code(self) -> Code {
        match self {
            Self::Binary(op, reading) => binary(op, reading),
            Self::MulAdd([factor, addend]) => {
                with_reading!(factor, FACTOR => with_reading!(addend, ADDEND => code!(|x, step, first| {
                    let [addend, factor] = [read::<{ ADDEND as u8 }>(&*step, first), read::<{ FACTOR as u8 }>(&*step.add(1), first)];
                    call!(step.add(2), first, map!(x, |x, at| _mm256_fmadd_ps(x, factor[at / 4][at % 4], addend[at / 4][at % 4])))
                })))
            }
            Self::LoadMinifloat(_) => link!(|_, step, first, Action::LoadMinifloat(it)| load_bytes(it, step, first)),
            Self::LoadByte(Integer { mask: 0xff, sign: 0 }) => {
                link!(|_, step, first| load(&Byte::<false>, step.elements(first, 1)))
            }
            Self::LoadByte(Integer { mask: 0xff, .. }) => {
                link!(|_, step, first| load(&Byte::<true>, step.elements(first, 1)))
            }
            Self::LoadByte(_) => link!(|_, step, first, Action::LoadByte(ref it)| load_bytes(it, step, first)),
            Self::Square => link!(|x, _, _| map!(x, |x| _mm256_mul_ps(x, x))),
            Self::Sqrt => link!(|x, _, _| map!(x, |x| _mm256_sqrt_ps(x))),
            Self::Neg => link!(|x, _, _| map!(x, |x| negated(x))),
            Self::Abs => link!(|x, _, _| map!(x, |x| magnitude(x))),
            Self::Round => link!(|x, _, _| rounded(x)),
            Self::Shorten => link!(|x, _, _| [shortened(x[0]), shortened(x[1])]),
            // A sequence needs all the registers for itself.
            Self::Function(_) => link!(|x, step, _, Action::Function(function)| {
                let spare = step.line.cast::<Window>();
                spare.write(x);
                function(&mut *spare);
                spare.read()
            }),
            Self::StoreF32 => link!(|x, step, first| {
                let vectors = each!(at in [0, 1, 2, 3, 4, 5, 6, 7] => _mm256_castps_si256(x[at / 4][at % 4]));
                put(vectors, step.elements(first, 4), step.manner);
                x
            }),
            Self::StoreF16 => link!(|x, step, first| {
                let [low, high] = encoded(&Half, x);
                put([low[0], low[1], high[0], high[1]], step.elements(first, 2), step.manner);
                x
            }),
            Self::StoreBf16 => link!(|x, step, first| {
                let codes = each!(at in [0, 2, 4, 6] => join_in_order(x[at / 4][at % 4], x[at / 4][at % 4 + 1]));
                put(codes, step.elements(first, 2), step.manner);
                x
            }),
            Self::StorePairs => link!(|x, step, first| {
                let codes = each!(at in [0, 2, 4, 6] => join_pairs(x[at / 4][at % 4], x[at / 4][at % 4 + 1]));
                put(codes, step.elements(first, 2), step.manner);
                x
            }),
            Self::StoreMinifloat { is_last: false, .. } => {
                link!(|x, step, first, Action::StoreMinifloat { ref format, .. }| {
                    store_bytes(format, x, step, first);
                    x
                })
            }
            // Its constants need the registers that would keep the window.
            Self::StoreMinifloat { is_last: true, .. } => code!(|x, step, first| {
                let Action::StoreMinifloat { ref format, .. } = (*step).action else {
                    core::hint::unreachable_unchecked()
                };
                store_bytes(format, x, &*step, first);
                core::ptr::null()
            }),
            Self::StoreByte { .. } => link!(|x, step, first, Action::StoreByte { ref format, rounds }| {
                store_bytes(format, if rounds { rounded(x) } else { x }, step, first);
                x
            }),
            Self::ClearNonFinite => link!(|x, _, _| {
                map!(x, |x| _mm256_and_ps(x, _mm256_cmp_ps::<_CMP_LT_OQ>(magnitude(x), _mm256_set1_ps(f32::INFINITY))))
            }),
            Self::Reduce { reducer, is_paired } => with_constant!(reducer, REDUCER: Reducer [Sum Max Min Amax] {
                match is_paired {
                    true => code!(|x, step, first| store_reduced::<true>(REDUCER, x, &*step, first)),
                    false => code!(|x, step, first| store_reduced::<false>(REDUCER, x, &*step, first)),
                }
            }),
            Self::Pause => code!(|x, step, _first| {
                (*step).line.cast::<Window>().write(x);
                step.add(1)
            }),
            Self::End => code!(|_, _step, _first| core::ptr::null()),
        }
    }
}

fn binary(op: Binary, reading: Reading) -> Code {
    macro_rules! lanes {
        (|$x:pat_param, $y:ident| $body:expr) => {
            with_reading!(reading, READING => link!(|x, step, first| {
                let operand = read::<{ READING as u8 }>(step, first);
                map!(x, |x, at| {
                    let ($x, $y) = (x, operand[at / 4][at % 4]);
                    $body
                })
            }))
        };
    }
    match op {
        Binary::Load => lanes!(|_, y| y),
        Binary::Add => lanes!(|x, y| _mm256_add_ps(x, y)),
        Binary::Sub => lanes!(|x, y| _mm256_sub_ps(x, y)),
        Binary::SubFrom => lanes!(|x, y| _mm256_sub_ps(y, x)),
        Binary::Mul => lanes!(|x, y| _mm256_mul_ps(x, y)),
        Binary::Div => lanes!(|x, y| _mm256_div_ps(x, y)),
        Binary::DivInto => lanes!(|x, y| _mm256_div_ps(y, x)),
        Binary::Minimum => lanes!(|x, y| minimum(x, y)),
        Binary::Maximum => lanes!(|x, y| negated(minimum(negated(x), negated(y)))),
        // These give their second operand unless the first is strictly beyond it, as a clip does.
        Binary::AtLeast => lanes!(|x, y| _mm256_max_ps(y, x)),
        Binary::AtMost => lanes!(|x, y| _mm256_min_ps(y, x)),
    }
}

#[inline(always)]
unsafe fn read<const READING: u8>(step: &Step, first: usize) -> Window {
    match const { Reading::ALL[READING as usize] } {
        Reading::F32 => load(&Single, step.elements(first, 4)),
        Reading::F16 => load(&Half, step.elements(first, 2)),
        Reading::Bf16 => load(&Bf16, step.elements(first, 2)),
        Reading::Pairs => load(&Pairs, step.elements(first, 2)),
        Reading::Shared => [[_mm256_set1_ps(*step.shared(first)); 4]; 2],
        Reading::Runs => {
            let [a, b, c, d] = each!(run in [0, 1, 2, 3] => _mm256_set1_ps(*step.shared(first + run * SHORTEST_RUN)));
            [[a, a, b, b], [c, c, d, d]]
        }
    }
}

#[inline(always)]
unsafe fn load_bytes(format: &impl Decode, step: &Step, first: usize) -> Window {
    match step.packed(first) {
        Some(from) => load_packed(format, from),
        None => load(format, step.elements(first, 1)),
    }
}

#[inline(always)]
unsafe fn encoded(format: &impl Encode, x: Window) -> [Results; 2] {
    let mut results = [[words(0); 8]; 2];
    each!(group in [0, 1] => format.encode(x[group], &mut results[group]));
    results
}

#[inline(always)]
unsafe fn store_bytes(format: &impl Encode, x: Window, step: &Step, first: usize) {
    let [low, high] = encoded(format, x);
    step.put_bytes([low[0], high[0]], first);
}

#[inline(always)]
unsafe fn store_reduced<const IS_PAIRED: bool>(reducer: Reducer, x: Window, step: &Step, first: usize) -> *const Step {
    _mm256_storeu_ps(step.line.cast::<f32>().add(first / REDUCED), reduce::<IS_PAIRED>(reducer, x));
    core::ptr::null()
}

#[inline(always)]
unsafe fn rounded(x: Window) -> Window {
    map!(x, |x| _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(x))
}
