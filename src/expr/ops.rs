//! The methods and operators of expressions. What each computes is in `program::op`.

use super::operand::{Argument, IntoArgument};
use super::tree::Tree;
use super::{Bound, Expr, Operand};
use crate::dtype::DType;
use crate::program::{Composite, Op, Operation, Primitive};
use crate::scalar::{Mode, Number};
use crate::tensor::kind::{Arithmetic, Bitwise, Float, Integer, Kind};
use crate::{Dyn, I4, U4, bf16, f16};
use std::ops;

fn apply<'a, R: Kind, const N: usize>(op: impl Into<Op>, dtype: DType, args: [Argument<'a>; N]) -> Expr<'a, R> {
    let op = op.into();
    let args = args.map(|arg| arg.operand(op, dtype, 0));
    Expr::new(Tree::apply(op.result(dtype), Operation::Op(op), args))
}

macro_rules! methods {
    ($family:ident -> $result:ty { $($(#[$doc:meta])+ $method:ident($($operand:ident),*) = $op:expr;)* }) => {
        impl<'a, T: $family> Expr<'a, T> {$(
            $(#[$doc])+
            #[must_use]
            pub fn $method(&self, $($operand: impl Operand<'a, T>),*) -> Expr<'a, $result> {
                apply($op, self.dtype(), [Argument::Tree(self.tree.clone()), $($operand.into_argument()),*])
            }
        )*}
    };
}

methods!(Arithmetic -> T {
    /// `self × factor + addend`, with one rounding. Nothing else is ever contracted.
    mul_add(factor, addend) = Primitive::MulAdd;
    /// The magnitude. The least value of a signed integer wraps to itself.
    abs() = Primitive::Abs;
    /// −1, 1, or the value itself if it is zero or NaN.
    sign() = Composite::Sign;
    /// The lesser value; NaN if either is. −0 is below +0.
    minimum(other) = Primitive::Minimum;
    /// The greater value; NaN if either is. −0 is below +0.
    maximum(other) = Primitive::Maximum;
    /// `maximum(0)`.
    relu() = Composite::Relu;
});

methods!(Float -> T {
    /// Rounds down to a whole number.
    floor() = Primitive::Floor;
    /// Rounds up to a whole number.
    ceil() = Primitive::Ceil;
    /// Rounds to the nearest whole number, and a tie to the even one.
    round() = Primitive::Round;
    /// Rounds toward zero to a whole number.
    trunc() = Primitive::Trunc;
    /// The correctly rounded square root.
    sqrt() = Primitive::Sqrt;
    /// `1 / sqrt(x)`, each step correctly rounded.
    rsqrt() = Composite::Rsqrt;
    /// `1 / x`.
    recip() = Composite::Recip;
    /// e to this power.
    exp() = Primitive::Exp;
    /// The natural logarithm.
    log() = Primitive::Log;
    /// This value to a power, with the special cases of C's `pow`.
    pow(exponent) = Primitive::Pow;
    /// The sine, in radians.
    sin() = Primitive::Sin;
    /// The cosine, in radians.
    cos() = Primitive::Cos;
    /// The hyperbolic tangent.
    tanh() = Primitive::Tanh;
    /// The error function.
    erf() = Primitive::Erf;
    /// `1 / (1 + exp(−x))`.
    sigmoid() = Composite::Sigmoid;
    /// `x × sigmoid(x)`.
    silu() = Composite::Silu;
    /// `x / 2 × (1 + erf(x / √2))`.
    gelu() = Composite::Gelu;
    /// The `tanh` approximation to [`gelu`](Self::gelu).
    gelu_tanh() = Composite::GeluTanh;
});

methods!(Kind -> bool {
    /// `==`, which is false for NaN.
    eq(other) = Primitive::Eq;
    /// `!=`, which is true for NaN.
    ne(other) = Primitive::Ne;
    /// `<`.
    lt(other) = Primitive::Lt;
    /// `<=`.
    le(other) = Primitive::Le;
    /// `>`.
    gt(other) = Composite::Gt;
    /// `>=`.
    ge(other) = Composite::Ge;
    /// Whether the value is NaN.
    is_nan() = Composite::IsNan;
    /// Whether the value is neither NaN nor an infinity.
    is_finite() = Composite::IsFinite;
});

impl<'a, T: Kind> Expr<'a, T> {
    /// Limits the value to a range, as [`clip`](crate::clip) does. A NaN in a tensor of bounds gives NaN there.
    #[must_use]
    pub fn clip(&self, min: impl Bound<'a, T>, max: impl Bound<'a, T>) -> Self {
        let dtype = self.dtype();
        let args = [self.tree.clone(), min.into_argument().bound(dtype, true), max.into_argument().bound(dtype, false)];
        apply(Primitive::Clip, dtype, args.map(Argument::Tree))
    }

    /// Replaces NaN and the infinities. `None` stands for 0, the largest finite value and the most negative one.
    #[must_use]
    pub fn nan_to_num(
        &self,
        nan: impl Bound<'a, T>,
        infinity: impl Bound<'a, T>,
        neg_infinity: impl Bound<'a, T>,
    ) -> Self {
        let dtype = self.dtype();
        let or = |given: Argument<'a>, default: f64| {
            given.operand(Composite::NanToNum.into(), dtype, Number::from(default).to_bits(dtype, Mode::SATURATE))
        };
        let args = [
            self.tree.clone(),
            or(nan.into_argument(), 0.0),
            or(infinity.into_argument(), f64::INFINITY),
            or(neg_infinity.into_argument(), f64::NEG_INFINITY),
        ];
        apply(Composite::NanToNum, dtype, args.map(Argument::Tree))
    }
}

impl<'a> Expr<'a, bool> {
    /// `if_true` where this is true, and `if_false` elsewhere.
    #[must_use]
    pub fn select<T: Kind>(&self, if_true: impl Operand<'a, T>, if_false: impl Operand<'a, T>) -> Expr<'a, T> {
        let (if_true, if_false) = (if_true.into_argument(), if_false.into_argument());
        // A number adapts to an expression, and two numbers read from text are `f64`.
        let leader =
            if matches!(if_true, Argument::Number(..)) { [&if_false, &if_true] } else { [&if_true, &if_false] };
        let dtype = leader.into_iter().find_map(Argument::dtype).unwrap_or(DType::F64);
        apply(Primitive::Select, dtype, [Argument::Tree(self.tree.clone()), if_true, if_false])
    }
}

macro_rules! unary_operator {
    ($family:ident: $operator:ident $method:ident for $($this:ty),*) => {$(
        impl<'a, T: $family> ops::$operator for $this {
            type Output = Expr<'a, T>;

            fn $method(self) -> Expr<'a, T> {
                apply(Primitive::$operator, self.dtype(), [Argument::Tree(self.tree.clone())])
            }
        }
    )*};
}

unary_operator!(Arithmetic: Neg neg for Expr<'a, T>, &Expr<'a, T>);
unary_operator!(Bitwise: Not not for Expr<'a, T>, &Expr<'a, T>);

/// Rust allows a value on the left only type by type, so each family lists its members, and after `|` the type of a
/// literal. With two such types, Rust could not infer that of `(1.0 - x).abs()`.
macro_rules! binary_operators {
    ($family:ident $members:tt: $($operator:ident $method:ident $op:ident),*) => {$(
        binary_operators!(@expr $family $operator $method $op for Expr<'a, T>, &Expr<'a, T>);
        binary_operators!(@values $operator $method $op for $members);
        binary_operators!(@value $operator $method $op for Number, Dyn);
    )*};
    (@expr $family:ident $operator:ident $method:ident $op:ident for $($this:ty),*) => {$(
        impl<'a, T: $family, R: Operand<'a, T>> ops::$operator<R> for $this {
            type Output = Expr<'a, T>;

            fn $method(self, other: R) -> Expr<'a, T> {
                apply(Primitive::$op, self.dtype(), [Argument::Tree(self.tree.clone()), IntoArgument::into_argument(other)])
            }
        }
    )*};
    (@values $operator:ident $method:ident $op:ident for [$($member:ty $(| $literal:ty)?),*]) => {$(
        binary_operators!(@value $operator $method $op for $member, $member);
        $(binary_operators!(@value $operator $method $op for $literal, $member);)?
    )*};
    (@value $operator:ident $method:ident $op:ident for $value:ty, $member:ty) => {
        impl<'a> ops::$operator<Expr<'a, $member>> for $value {
            type Output = Expr<'a, $member>;

            fn $method(self, other: Expr<'a, $member>) -> Self::Output {
                apply(Primitive::$op, other.dtype(), [Number::from(self).into(), Argument::Tree(other.tree)])
            }
        }
    };
}

binary_operators!(Arithmetic [I4, U4, i8, u8, i16, u16, i32, u32, i64, u64, f16 | f32, bf16 | f32, f32, f64]:
    Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
binary_operators!(Bitwise [bool, I4, U4, i8, u8, i16, u16, i32, u32, i64, u64]:
    BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);
binary_operators!(Integer [I4, U4, i8, u8, i16, u16, i32, u32, i64, u64]: Shl shl Shl, Shr shr Shr);
