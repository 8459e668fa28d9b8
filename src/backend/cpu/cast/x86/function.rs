//! The sequences of `program::function` on four vectors at a time.
#![expect(
    unsafe_op_in_unsafe_fn,
    reason = "all is intrinsics, under one contract: the vector's level and a whole group"
)]

use super::formats::Single;
use super::group::*;
use super::vector::Vector;
use super::{Through, run};
use crate::backend::cpu::simd::{Block, Streaming};
use crate::dtype::DType;
use crate::program::Primitive::{self, *};
use crate::program::function::Machine;
use core::arch::x86_64::*;

pub(crate) trait Sequence: Copy {
    unsafe fn apply<V: Vector>(x: [V; 4]) -> [V; 4];
}

/// Evaluates `$body` with `$alias` naming the [`Sequence`] of `$op`.
macro_rules! with_function {
    ($op:expr, $alias:ident => $body:expr) => {{
        use $crate::backend::cpu::cast::x86::function::{Group, Sequence, Vanishing};
        use $crate::program::Primitive::{ExpHalf, ExpSingle};
        use $crate::program::function::{Real, half, single, with_sequence};
        match $op {
            ExpSingle => with_function!(@ single::exp, Plain, $alias = Vanishing<Plain> => $body),
            ExpHalf => with_function!(@ half::exp, Plain, $alias = Vanishing<Plain> => $body),
            op => with_sequence!(op, sequence => with_function!(@ sequence, Plain, $alias = Plain => $body)),
        }
    }};
    (@ $sequence:path, $plain:ident, $alias:ident = $type:ty => $body:expr) => {{
        #[derive(Clone, Copy, Default)]
        struct $plain;
        impl Sequence for $plain {
            #[inline(always)]
            unsafe fn apply<V: Vector>(x: [V; 4]) -> [V; 4] {
                $sequence(Real(Group::new(x))).0.vectors()
            }
        }
        type $alias = $type;
        $body
    }};
}
pub(crate) use with_function;

/// Applies a sequence to a block of `f32`.
pub(super) unsafe fn run_block(op: Primitive, block: &Block, streaming: Option<Streaming>) -> bool {
    with_function!(op, Function => run(&Through(Applied(Function::default()), Single), block, streaming))
}

#[derive(Clone, Copy)]
struct Applied<S>(S);

impl<S: Sequence> Decode for Applied<S> {
    const SIZE: usize = 4;

    #[inline(always)]
    unsafe fn decode(&self, from: *const __m256i) -> Floats {
        S::apply(Single.decode(from))
    }
}

/// An exponential that gives its zeros without a multiplication that underflows. Those are slow, and a masked softmax is
/// full of them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Vanishing<S>(S);

impl<S: Sequence> Sequence for Vanishing<S> {
    #[inline(always)]
    unsafe fn apply<V: Vector>(x: [V; 4]) -> [V; 4] {
        /// Below this, e^x is less than half the least subnormal.
        const FLOOR: f32 = -104.0;
        let vanishes = each!(i in [0, 1, 2, 3] => V::less(x[i], V::splat(FLOOR.to_bits())));
        let powers = S::apply(each!(i in [0, 1, 2, 3] => V::and_not(vanishes[i], x[i])));
        each!(i in [0, 1, 2, 3] => V::and_not(vanishes[i], powers[i]))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Group<V>([V; 4]);

impl<V> Group<V> {
    /// # Safety
    /// The processor must have the vector's level.
    #[inline(always)]
    pub unsafe fn new(vectors: [V; 4]) -> Self {
        Self(vectors)
    }

    #[inline(always)]
    pub fn vectors(self) -> [V; 4] {
        self.0
    }
}

impl<V: Vector> Machine for Group<V> {
    #[inline(always)]
    fn constant(bits: u32) -> Self {
        // SAFETY: constants are made only beside another group, which shows that the processor has the vector's level.
        Self([unsafe { V::splat(bits) }; 4])
    }

    #[inline(always)]
    fn apply(op: Primitive, dtype: DType, [a, b, c]: [Self; 3]) -> Self {
        // SAFETY: a group shows that the processor has the vector's level.
        Self(each!(i in [0, 1, 2, 3] => unsafe { step(op, dtype, a.0[i], b.0[i], c.0[i]) }))
    }
}

#[inline(always)]
unsafe fn step<V: Vector>(op: Primitive, dtype: DType, x: V, y: V, z: V) -> V {
    match (op, dtype) {
        (Add, DType::U32) => V::add_words(x, y),
        (Sub, DType::U32) => V::sub_words(x, y),
        (Shl, _) => V::shift_left(x, y),
        (Shr, _) => V::shift_right(x, y),
        (And, _) => V::and(x, y),
        (Or, _) => V::or(x, y),
        (Lt, _) => V::less(x, y),
        (Add, _) => V::add(x, y),
        (Sub, _) => V::sub(x, y),
        (Mul, _) => V::mul(x, y),
        (MulAdd, _) => V::in_turn(V::mul_add(x, y, z)),
        (Neg, _) => V::neg(x),
        (Abs, _) => V::abs(x),
        (Maximum, _) => V::max(y, x),
        (Minimum, _) => V::min(y, x),
        (Select, _) => V::select(x, y, z),
        _ => unreachable!("no sequence has this step"),
    }
}
