//! The error bounds in docs/expressions.md. With `--nocapture`, prints the errors that it finds.

use crate::common::devices;
use crate::{has_exact_arithmetic, unless_unsupported, vector};
use castiron::{Element, Expr, cast, traits::Float};

struct Function<T: Float> {
    name: &'static str,
    build: fn(&Expr<'static, T>, &Expr<'static, T>) -> Expr<'static, T>,
    exact: fn(f64, f64) -> f64,
    /// The bound in units in the last place, for this `x`.
    ulps: fn(f64) -> f64,
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The limit at −∞ is −0.
fn gated(x: f64, gate: f64) -> f64 {
    if gate == 0.0 { -0.0 } else { x * gate }
}

fn functions<T: Float>() -> [Function<T>; 11] {
    use std::f64::consts::{FRAC_2_PI, SQRT_2};
    let function = |name, build, exact, ulps| Function { name, build, exact, ulps };
    [
        function("exp", |x, _| x.exp(), |x, _| x.exp(), |_| 3.0),
        function("log", |x, _| x.log(), |x, _| x.ln(), |_| 3.0),
        function("pow", |x, y| x.pow(y), f64::powf, |_| 4.0),
        function("sin", |x, _| x.sin(), |x, _| x.sin(), |_| 4.0),
        function("cos", |x, _| x.cos(), |x, _| x.cos(), |_| 4.0),
        function("tanh", |x, _| x.tanh(), |x, _| x.tanh(), |_| 4.0),
        function("erf", |x, _| x.erf(), |x, _| libm::erf(x), |_| 4.0),
        function("sigmoid", |x, _| x.sigmoid(), |x, _| sigmoid(x), |_| 5.0),
        function("silu", |x, _| x.silu(), |x, _| gated(x, sigmoid(x)), |_| 5.0),
        function(
            "gelu",
            |x, _| x.gelu(),
            |x, _| gated(x, libm::erfc(-x / SQRT_2) / 2.0),
            |x| 8.0 + 2.0 * x.min(0.0).powi(2),
        ),
        function(
            "gelu_tanh",
            |x, _| x.gelu_tanh(),
            |x, _| gated(x, sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3)))),
            |x| 8.0 + 6.0 * x.min(0.0).powi(2),
        ),
    ]
}

/// `tiny` is the absolute error that the activations may have where an exponential overflows or underflows.
fn check<T: Element + Float>(any_value: fn(u64) -> T, epsilon: f64, smallest: f64, tiny: f64) {
    // The `f64` reference is itself only as good as an `f64` result.
    let slack = if T::DTYPE.bits() == 64 { 2.0 } else { 1.0 };
    let mut rng = fastrand::Rng::with_seed(11);
    let specials = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    let grid = specials.iter().flat_map(|&x| specials.map(|y| (cast::<T>(x), cast::<T>(y))));
    let random = (0..60_000).map(|index| {
        let spread = [2.0, 12.0, 110.0][index % 3];
        let x = if index % 4 == 0 { any_value(rng.u64(..)) } else { cast((rng.f64() * 2.0 - 1.0) * spread) };
        (x, cast::<T>(if index % 5 == 0 { f64::from(rng.i32(-9..9)) } else { rng.f64() * 40.0 - 20.0 }))
    });
    let (xs, ys): (Vec<T>, Vec<T>) = grid.chain(random).unzip();
    for device in devices().iter().filter(|device| has_exact_arithmetic(device)) {
        let (x, y) = (vector(device, &xs).lazy(), vector(device, &ys).lazy());
        for (index, function) in functions::<T>().into_iter().enumerate() {
            let Some(result) = unless_unsupported(device, (function.build)(&x, &y).eval()) else { continue };
            let mut worst = (0.0f64, 0.0f64);
            for ((got, &x), &y) in result.to_vec().unwrap().into_iter().zip(&xs).zip(&ys) {
                let (got, x, y): (f64, f64, f64) = (cast(got), cast(x), cast(y));
                let exact = (function.exact)(x, y);
                let is_activation = index >= 7;
                if got == cast::<f64>(cast::<T>(exact))
                    || (got.is_nan() && exact.is_nan())
                    || (is_activation && (got - exact).abs() < tiny)
                {
                    continue;
                }
                let error = (got - exact).abs() / (exact.abs().log2().floor().exp2() * epsilon).max(smallest);
                assert!(
                    error <= slack * (function.ulps)(x),
                    "{}({x:e}, {y:e}) on {device} is {got:e}, not {exact:e}: {error} ulps",
                    function.name
                );
                worst = if error > worst.0 { (error, x) } else { worst };
            }
            println!("{} {} on {device}: {:.2} ulps at {:.3e}", function.name, T::DTYPE, worst.0, worst.1);
        }
    }
}

#[test]
fn f32_functions_are_within_their_bounds() {
    check(|bits| f32::from_bits(bits as u32), f32::EPSILON.into(), f32::from_bits(1).into(), 1e-36);
}

#[test]
fn f64_functions_are_within_their_bounds_of_the_hosts() {
    check(f64::from_bits, f64::EPSILON, f64::from_bits(1), 1e-305);
}
