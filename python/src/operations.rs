//! Each step of a tape, as a call to the library.

use crate::error::OrRaise;
use crate::scheme::axis_in;
use crate::value::{Expression, Quantizing, Value};
use castiron::quant::{Parts, Quantized};
use castiron::{DType, Dyn, Expr, Mode, Over, nn};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use smallvec::{SmallVec, smallvec};
use std::rc::Rc;

/// Runs the body with a number or an expression under each name, since the library takes either but no union of them.
macro_rules! either {
    ($body:expr) => { $body };
    ($body:expr, $name:ident $(, $names:ident)*) => {
        if $name.is_number() {
            let $name = $name.argument()?;
            either!($body $(, $names)*)
        } else {
            let $name = $name.expr()?;
            either!($body $(, $names)*)
        }
    };
}

/// As `either`, where `None` is allowed too.
macro_rules! bounds {
    ($body:expr) => { $body };
    ($body:expr, $name:ident $(, $names:ident)*) => {
        if $name.optional().is_none_or(Value::is_number) {
            let $name = $name.optional().map(Value::argument).transpose()?;
            bounds!($body $(, $names)*)
        } else {
            let $name = $name.expr()?;
            bounds!($body $(, $names)*)
        }
    };
}

macro_rules! operator {
    ($a:ident $operator:tt $b:ident) => {
        if $a.is_number() { $a.argument()? $operator $b.expr()? } else { either!($a.expr()? $operator $b, $b) }
    };
}

pub fn apply<'a>(name: &str, arguments: &[&Value<'a>]) -> PyResult<SmallVec<[Value<'a>; 1]>> {
    let rank = arguments.iter().map(|argument| argument.rank()).max().unwrap_or(0);
    let ranked = |expr| Value::Expr(expr, rank);
    Ok(match (name, arguments) {
        ("take", [x, axis, indices]) => {
            let taken = x.expr()?.take(axis_in(axis.fixed::<i64>()? as isize, x.rank())?, indices.expr()?);
            smallvec![Value::Expr(taken, x.rank().saturating_sub(1) + indices.rank())]
        }
        ("put", [x, axis, indices]) => smallvec![Value::Put(x.expr()?, axis.fixed::<i64>()? as isize, indices.expr()?)],
        ("quantize", [x, scheme, peak]) => {
            let peak = peak.optional().map(|peak| peak.tensor()?.typed().or_raise()).transpose()?;
            let (scheme, rank) = (scheme.scheme(x.rank())?, x.rank());
            let quantizing = Rc::new(Quantizing { x: x.expr()?, rank, scheme, peak, parts: Default::default() });
            (0..3).map(|part| Value::Part(quantizing.clone(), part)).collect()
        }
        ("nn.rope", [a, b, cos, sin]) => {
            <[_; 2]>::from(nn::rope((a.expr()?, b.expr()?), cos.expr()?, sin.expr()?)).into_iter().map(ranked).collect()
        }
        ("nn.adamw", _) => adamw(arguments)?.into_iter().map(ranked).collect(),
        ("dequantize", [scheme, elements, parts @ ..]) => {
            smallvec![Value::Expr(dequantize(scheme, elements, parts)?.into_dyn(), elements.rank())]
        }
        _ => smallvec![ranked(single(name, arguments)?)],
    })
}

fn unknown(name: &str) -> PyErr {
    PyValueError::new_err(format!("no step is called {name:?} and takes these arguments"))
}

/// The steps that have one result, of their arguments' highest rank.
fn single<'a>(name: &str, arguments: &[&Value<'a>]) -> PyResult<Expression<'a>> {
    Ok(match (name, arguments) {
        ("cast", [x, dtype, rest @ ..]) => match mode(rest)? {
            (mode, None) => x.expr()?.cast_to(dtype.parse()?, mode),
            (mode, Some(counter)) => x.expr()?.cast_like_with(&Expr::input_of(dtype.parse()?, 0), mode, counter),
        },
        ("clip", [x, min, max]) => bounds!(x.expr()?.clip(min, max), min, max),
        ("add", [a, b]) => operator!(a + b),
        ("sub", [a, b]) => operator!(a - b),
        ("mul", [a, b]) => operator!(a * b),
        ("div", [a, b]) => operator!(a / b),
        ("rem", [a, b]) => operator!(a % b),
        ("and", [a, b]) => operator!(a & b),
        ("or", [a, b]) => operator!(a | b),
        ("xor", [a, b]) => operator!(a ^ b),
        ("shl", [a, b]) => operator!(a << b),
        ("shr", [a, b]) => operator!(a >> b),
        ("pow", [base, exponent]) if base.is_number() => {
            let (exponent, wide) = (exponent.expr()?, nn::widen(&exponent.expr()?));
            base.float()?.cast_like(&wide).pow(&wide).cast_like(&exponent)
        }
        ("pow", [a, b]) => either!(a.expr()?.pow(b), b),
        ("minimum", [a, b]) => either!(a.expr()?.minimum(b), b),
        ("maximum", [a, b]) => either!(a.expr()?.maximum(b), b),
        ("eq", [a, b]) => either!(a.expr()?.eq(b), b).into_dyn(),
        ("ne", [a, b]) => either!(a.expr()?.ne(b), b).into_dyn(),
        ("lt", [a, b]) => either!(a.expr()?.lt(b), b).into_dyn(),
        ("le", [a, b]) => either!(a.expr()?.le(b), b).into_dyn(),
        ("gt", [a, b]) => either!(a.expr()?.gt(b), b).into_dyn(),
        ("ge", [a, b]) => either!(a.expr()?.ge(b), b).into_dyn(),
        ("mul_add", [x, a, b]) => either!(x.expr()?.mul_add(a, b), a, b),
        ("nan_to_num", [x, a, b, c]) => bounds!(x.expr()?.nan_to_num(a, b, c), a, b, c),
        ("select", [condition, a, b, dtype]) if a.is_number() && b.is_number() => {
            let first = if dtype.parse::<DType>()? == DType::I64 { a.typed::<i64>()?.into_dyn() } else { a.float()? };
            condition.typed::<bool>()?.select::<Dyn>(first, b.argument()?)
        }
        ("select", [condition, a, b, _]) => either!(condition.typed::<bool>()?.select::<Dyn>(a, b), a, b),
        ("reinterpret", [x, dtype]) => x.expr()?.reinterpret_to(dtype.parse()?),
        ("out_of_range", [x, len]) => x.expr()?.out_of_range(len.fixed::<u64>()? as usize).into_dyn(),
        ("quantize_affine", [x, scheme, scales, zero_points]) => {
            let zero_points = zero_points.optional().map(Value::tensor).transpose()?;
            x.expr()?.encode_affine(scheme.scheme(x.rank())?, scales.tensor()?, zero_points).or_raise()?
        }
        ("custom", [code, dtype, rest @ ..]) => {
            let rest = rest.iter().map(|argument| argument.expr()).collect::<PyResult<Vec<_>>>()?;
            // SAFETY: `Expr.custom` puts the same conditions on its caller.
            unsafe { Expr::custom_of(dtype.parse()?, code.text()?, rest) }
        }
        ("nn.rms_norm", [x, weight, eps]) => nn::rms_norm(x.expr()?, weight.float()?, eps.fixed()?),
        ("nn.llama_rms_norm", [x, weight, eps]) => nn::llama_rms_norm(x.expr()?, weight.float()?, eps.fixed()?),
        ("nn.layer_norm", [x, weight, bias, eps]) => {
            nn::layer_norm(x.expr()?, weight.float()?, bias.float()?, eps.fixed()?)
        }
        ("nn.swiglu", [gate, up]) => nn::swiglu(gate.expr()?, up.expr()?),
        ("nn.geglu", [gate, up]) => nn::geglu(gate.expr()?, up.expr()?),
        ("nn.geglu_tanh", [gate, up]) => nn::geglu_tanh(gate.expr()?, up.expr()?),
        ("nn.cross_entropy", [logits, targets]) => nn::cross_entropy(logits.expr()?, targets.expr()?).into_dyn(),
        ("nn.cross_entropy_gradient", [logits, targets, scale]) => {
            nn::cross_entropy_gradient(logits.expr()?, targets.expr()?, scale.typed::<f32>()?)
        }
        ("nn.clip_factor", [norm, most]) => nn::clip_factor(norm.typed::<f32>()?, most.fixed()?).into_dyn(),
        (_, [x, groups]) => grouped(name, &x.expr()?, groups.over()?).ok_or_else(|| unknown(name))?,
        (_, [x]) => unary(name, &x.expr()?).ok_or_else(|| unknown(name))?,
        _ => return Err(unknown(name)),
    })
}

macro_rules! methods {
    ($name:expr, $x:ident . $arguments:tt: $($method:ident)*) => {
        match $name {
            $(stringify!($method) => Some($x.$method $arguments.into_dyn()),)*
            _ => None,
        }
    };
}

fn unary<'a>(name: &str, x: &Expression<'a>) -> Option<Expression<'a>> {
    match name {
        "neg" => Some(-x),
        "not" => Some(!x),
        "nn.widen" => Some(nn::widen(x)),
        _ => methods!(name, x.(): abs sign relu floor ceil round trunc sqrt rsqrt recip exp log sin cos tanh erf
            sigmoid silu gelu gelu_tanh is_nan is_finite),
    }
}

fn grouped<'a>(name: &str, x: &Expression<'a>, over: Over) -> Option<Expression<'a>> {
    match name {
        "nn.softmax" => Some(nn::softmax(x, over)),
        "nn.log_softmax" => Some(nn::log_softmax(x, over)),
        _ => methods!(name, x.(over): sum mean max min amax argmax argmin index repeat),
    }
}

/// See `_expr.mode`. An offset that is an array comes apart.
fn mode<'a>(arguments: &[&Value<'a>]) -> PyResult<(Mode, Option<Expr<'a, u64>>)> {
    use crate::value::Held;
    let [round, overflow, seed, offset] = arguments else { return Err(unknown("cast")) };
    let mut mode = match (seed.optional(), round.optional()) {
        (Some(seed), _) => Mode::stochastic(u64::holding(seed.argument()?)?),
        (None, Some(round)) => Mode::new().round(round.parse()?),
        (None, None) => Mode::new(),
    };
    if let Some(overflow) = overflow.optional() {
        mode = mode.overflow(overflow.parse()?);
    }
    Ok(match offset.is_number() {
        true => (mode.offset(u64::holding(offset.argument()?)?), None),
        false => (mode, Some(offset.count()?)),
    })
}

fn dequantize<'a>(scheme: &Value<'a>, elements: &Value<'a>, parts: &[&Value<'a>]) -> PyResult<Expr<'a, f32>> {
    let (scheme, [scales, tensor_scale, zero_points]) = (scheme.scheme(elements.rank())?, parts) else {
        return Err(unknown("dequantize"));
    };
    if let Value::Part(..) = elements {
        let given = [&elements].into_iter().chain(parts).filter_map(|part| part.optional());
        return Expr::decode(scheme, &given.map(Value::expr).collect::<PyResult<Vec<_>>>()?).or_raise();
    }
    let mut parts = Parts::new(elements.tensor()?.clone(), scales.tensor()?.clone());
    parts.tensor_scale = tensor_scale.optional().map(|scale| scale.tensor()?.typed().or_raise()).transpose()?;
    parts.zero_points = zero_points.optional().map(Value::tensor).transpose()?.cloned();
    Ok(Quantized::from_parts(scheme, parts).or_raise()?.lazy())
}

fn adamw<'a>(arguments: &[&Value<'a>]) -> PyResult<[Expression<'a>; 3]> {
    let [w, m, v, gradient, rate, step, beta1, beta2, eps, decay, scale, skip, rest @ ..] = arguments else {
        return Err(unknown("nn.adamw"));
    };
    let (rounding, None) = mode(rest)? else {
        return Err(PyValueError::new_err("AdamW's offset is a number; its step is what moves the noise on"));
    };
    let adamw = nn::AdamW {
        betas: [beta1.fixed()?, beta2.fixed()?],
        eps: eps.fixed()?,
        weight_decay: decay.fixed()?,
        gradient_scale: scale.optional().map(Value::typed).transpose()?,
        skip: skip.optional().map(Value::typed).transpose()?,
        rounding,
        ..nn::AdamW::new(rate.typed::<f32>()?, step.count()?)
    };
    Ok(adamw.apply((w.expr()?, m.expr()?, v.expr()?), gradient.expr()?).into())
}
