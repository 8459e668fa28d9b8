//! Runs any chain, as threaded code: each link is a function that ends by calling the next.
//!
//! The System V convention passes a whole window in registers, and the compiler makes those calls jumps. So a link costs
//! about four instructions besides its work. A `match` in a loop costs three times that, and spills the window.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: the window's level and its memory")]

use super::step::{Action, Reading, Step};
use super::window::{Body, Code, Integer, Next, Window};
use crate::backend::cpu::cast::x86::function::with_function;
use crate::backend::cpu::cast::x86::vector::Vector;
use crate::backend::cpu::chain::link::{Binary, REDUCED};
use crate::program::Reducer;
use core::ptr::null;

/// Code for the window `W` that does `$body`.
macro_rules! code {
    (|$x:pat_param, $step:pat_param, $first:pat_param| $body:expr) => {{
        struct This;
        impl Body for This {
            #[inline(always)]
            unsafe fn run<W: Window>($x: W, $step: *const Step, $first: usize) -> Next<W> {
                $body
            }
        }
        W::code::<This>()
    }};
}

/// Code that passes the window `$body` on to the next step. `$action` binds parts of its own step's action.
macro_rules! link {
    (|$x:pat_param, $step:pat_param, $first:pat_param $(, $action:pat_param)?| $body:expr) => {
        code!(|$x, step, $first| {
            let $step = &*step;
            $(let $action = (*step).action else { core::hint::unreachable_unchecked() };)?
            Next::Jump(step.add(1), $body)
        })
    };
}

/// A link that does `$body` and passes its window on as it is.
macro_rules! store {
    (|$x:ident, $step:ident, $first:ident $(, $action:pat_param)?| $body:expr) => {
        link!(|$x, $step, $first $(, $action)?| {
            $body;
            $x
        })
    };
}

/// The window of `$body` for the vectors of some others.
macro_rules! map {
    (|$($x:ident),+| $body:expr) => {
        W::from_fn(#[inline(always)] |number| {
            $(let $x = $x.vector(number);)+
            $body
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
    pub(super) fn code<W: Window>(self) -> Code {
        match self {
            Self::Binary(op, reading) => binary::<W>(op, reading),
            Self::MulAdd([factor, addend]) => {
                with_reading!(factor, FACTOR => with_reading!(addend, ADDEND => code!(|x, step, first| {
                    let (z, y) = (W::read::<{ ADDEND as u8 }>(&*step, first), W::read::<{ FACTOR as u8 }>(&*step.add(1), first));
                    Next::Jump(step.add(2), map!(|x, y, z| Vector::mul_add(x, y, z)))
                })))
            }
            Self::LoadMinifloat(_) => {
                link!(|_, step, first, Action::LoadMinifloat(ref format)| W::load_minifloat(format, step, first))
            }
            Self::LoadByte(Integer { mask: 0xff, sign: 0 }) => {
                link!(|_, step, first| W::load_integer(Integer { mask: 0xff, sign: 0 }, step, first))
            }
            Self::LoadByte(Integer { mask: 0xff, .. }) => {
                link!(|_, step, first| W::load_integer(Integer { mask: 0xff, sign: 0x80 }, step, first))
            }
            Self::LoadByte(_) => link!(|_, step, first, Action::LoadByte(Integer { sign, .. })| {
                W::load_integer(Integer { mask: 0xf, sign }, step, first)
            }),
            Self::Square => link!(|x, _, _| map!(|x| Vector::mul(x, x))),
            Self::Sqrt => link!(|x, _, _| map!(|x| Vector::sqrt(x))),
            Self::Neg => link!(|x, _, _| map!(|x| Vector::neg(x))),
            Self::Abs => link!(|x, _, _| map!(|x| Vector::abs(x))),
            Self::Round => link!(|x, _, _| map!(|x| Vector::round(x))),
            Self::Shorten => link!(|x, _, _| x.shortened()),
            Self::Function(op) => {
                with_function!(op, Function => link!(|x, step, _| x.apply::<Function>(step.line.cast())))
            }
            Self::StoreF32 => store!(|x, step, first| x.store_f32(step, first)),
            Self::StoreF16 => store!(|x, step, first| x.store_f16(step, first)),
            Self::StoreBf16 => store!(|x, step, first| x.store_bf16::<false>(step, first)),
            Self::StorePairs => store!(|x, step, first| x.store_bf16::<true>(step, first)),
            Self::StoreMinifloat { is_last: false, .. } => {
                store!(
                    |x, step, first, Action::StoreMinifloat { ref format, .. }| x.store_minifloat(format, step, first)
                )
            }
            // Its constants need the registers that would keep the window.
            Self::StoreMinifloat { is_last: true, .. } => code!(|x, step, first| {
                let Action::StoreMinifloat { ref format, .. } = (*step).action else {
                    core::hint::unreachable_unchecked()
                };
                x.store_minifloat(format, &*step, first);
                Next::Return(null())
            }),
            Self::StoreByte { .. } => store!(|x, step, first, Action::StoreByte { format, rounds }| {
                if rounds { map!(|x| Vector::round(x)) } else { x }.store_integer(format, step, first)
            }),
            Self::ClearNonFinite => link!(|x, _, _| {
                map!(|x| Vector::and(x, Vector::less(Vector::abs(x), Vector::splat(f32::INFINITY.to_bits()))))
            }),
            Self::Reduce { reducer, is_paired } => with_constant!(reducer, REDUCER: Reducer [Sum Max Min Amax] {
                match is_paired {
                    true => code!(|x, step, first| reduce::<W, true>(REDUCER, x, &*step, first)),
                    false => code!(|x, step, first| reduce::<W, false>(REDUCER, x, &*step, first)),
                }
            }),
            Self::Pause => code!(|x, step, _| {
                (*step).line.cast::<W>().write(x);
                Next::Return(step.add(1))
            }),
            Self::End => code!(|_, _, _| Next::Return(null())),
        }
    }
}

fn binary<W: Window>(op: Binary, reading: Reading) -> Code {
    macro_rules! lanes {
        (|$x:ident, $y:ident| $body:expr) => {
            with_reading!(reading, READING => link!(|$x, step, first| {
                let $y = W::read::<{ READING as u8 }>(step, first);
                map!(|$x, $y| $body)
            }))
        };
    }
    match op {
        Binary::Load => lanes!(|_x, y| y),
        Binary::Add => lanes!(|x, y| Vector::add(x, y)),
        Binary::Sub => lanes!(|x, y| Vector::sub(x, y)),
        Binary::SubFrom => lanes!(|x, y| Vector::sub(y, x)),
        Binary::Mul => lanes!(|x, y| Vector::mul(x, y)),
        Binary::Div => lanes!(|x, y| Vector::div(x, y)),
        Binary::DivInto => lanes!(|x, y| Vector::div(y, x)),
        Binary::Minimum => lanes!(|x, y| Vector::minimum(x, y)),
        Binary::Maximum => lanes!(|x, y| Vector::neg(Vector::minimum(Vector::neg(x), Vector::neg(y)))),
        // These give their second operand unless the first is strictly beyond it, as a clip does.
        Binary::AtLeast => lanes!(|x, y| Vector::max(y, x)),
        Binary::AtMost => lanes!(|x, y| Vector::min(y, x)),
    }
}

#[inline(always)]
unsafe fn reduce<W: Window, const IS_PAIRED: bool>(reducer: Reducer, x: W, step: &Step, first: usize) -> Next<W> {
    macro_rules! tree {
        ($window:expr, $op:ident) => {
            $window.tree::<IS_PAIRED>(
                #[inline(always)]
                |a, b| Vector::$op(a, b),
            )
        };
    }
    let results = match reducer {
        Reducer::Sum => tree!(x, add),
        Reducer::Min => tree!(x, minimum),
        Reducer::Max => Vector::neg(tree!(map!(|x| Vector::neg(x)), minimum)),
        Reducer::Amax => tree!(map!(|x| Vector::abs(x)), max_words),
    };
    step.line.cast::<f32>().add(first / REDUCED).cast::<[f32; 8]>().write(core::mem::transmute_copy(&results));
    Next::Return(null())
}
