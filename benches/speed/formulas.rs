//! Elementwise work, each as an expression and by its definition.

use castiron::{Dyn, Expr};

pub const CLIP_BOUNDS: [i8; 2] = [-1, 3];
const SCALE: f32 = 0.75;
const LIMIT: f32 = 240.0;

type Input = Expr<'static, Dyn>;
/// Rounds to the inputs' type. An operation on those is exact in `f64`, or near enough that rounding twice is harmless.
type Rounding<'a> = &'a dyn Fn(f64) -> f64;

#[derive(Clone, Copy)]
pub struct Formula {
    /// What the peers call it.
    pub name: &'static str,
    /// How many inputs are whole, and how many after those are one row.
    pub inputs: [usize; 2],
    pub expression: fn(&[Input]) -> Input,
    /// The result before its last rounding.
    pub definition: fn(&[f64], Rounding<'_>) -> f64,
    /// False for a function that castiron computes to within a bound.
    pub is_exact: bool,
}

const fn exact(
    name: &'static str,
    inputs: usize,
    expression: fn(&[Input]) -> Input,
    definition: fn(&[f64], Rounding<'_>) -> f64,
) -> Formula {
    Formula { name, inputs: [inputs, 0], expression, definition, is_exact: true }
}

impl Formula {
    const fn within_a_bound(self) -> Self {
        Self { is_exact: false, ..self }
    }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn gelu(x: f64) -> f64 {
    x / 2.0 * libm::erfc(-x / std::f64::consts::SQRT_2)
}

pub const SCALE_CLIP: Formula = exact(
    "scale_clip_cast",
    1,
    |x| (&x[0] * SCALE).clip(-LIMIT, LIMIT),
    |x, round| round(x[0] * f64::from(SCALE)).clamp((-LIMIT).into(), LIMIT.into()),
);
pub const ADD: Formula = exact("add", 2, |x| &x[0] + &x[1], |x, _| x[0] + x[1]);
pub const DIV: Formula = exact("div", 2, |x| &x[0] / &x[1], |x, _| x[0] / x[1]);
pub const RELU: Formula = exact("relu", 1, |x| x[0].relu(), |x, _| x[0].max(0.0));
pub const MUL_ADD: Formula = exact("mul_add", 3, |x| &x[0] * &x[1] + &x[2], |x, round| round(x[0] * x[1]) + x[2]);
pub const MUL_ADD_ROW: Formula = Formula { inputs: [2, 1], ..MUL_ADD };
pub const EXP: Formula = exact("exp", 1, |x| x[0].exp(), |x, _| x[0].exp()).within_a_bound();
pub const TANH: Formula = exact("tanh", 1, |x| x[0].tanh(), |x, _| x[0].tanh()).within_a_bound();
pub const SIGMOID: Formula = exact("sigmoid", 1, |x| x[0].sigmoid(), |x, _| sigmoid(x[0])).within_a_bound();
pub const GELU: Formula = exact("gelu", 1, |x| x[0].gelu(), |x, _| gelu(x[0])).within_a_bound();
pub const GEGLU: Formula =
    exact("geglu", 2, |x| x[0].gelu() * &x[1], |x, round| round(gelu(x[0])) * x[1]).within_a_bound();
pub const SWIGLU: Formula =
    exact("silu_mul", 2, |x| x[0].silu() * &x[1], |x, round| round(x[0] * sigmoid(x[0])) * x[1]).within_a_bound();
