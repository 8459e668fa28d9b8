//! Matrices times vectors, with stored scales and with work on the sums. The CPU has a loop of its own for these.

use crate::placed::{Placed, check};
use crate::reductions::tree_sum;
use crate::trial::{self, Trial};
use crate::values::{Values, convert};
use castiron::DType::{self, *};
use castiron::quant::{Group, Scheme};
use castiron::{Device, Expr, Over, Result, Tensor, bf16};
use std::cell::Cell;

/// An `f32` expression, and its value at each element of a shape.
type Factor = (Expr<'static, f32>, Vec<f32>);

/// Mostly with contiguous rows, as weights have. Their padding and their start vary.
fn stored(trial: &mut Trial, what: &str, values: &Values) -> Result<Expr<'static, castiron::Dyn>> {
    if trial.one_in(8) {
        return Ok(Placed::source(trial, what, values)?.lazy());
    }
    let (last, [before, after]) =
        (values.shape.len() - 1, [[0, 0, 0, 2, 1], [0, 0, 0, 6, 1]].map(|it| trial.pick(&it)));
    let (mut wider, len) = (values.shape.clone(), values.shape[last]);
    wider[last] += before + after;
    let mut buffer = Values::random(trial, values.dtype, &wider);
    for (row, codes) in buffer.codes.chunks_mut(wider[last]).zip(values.codes.chunks(len)) {
        row[before..][..len].copy_from_slice(codes);
    }
    trial.note(format_args!("{what}: {}{:?}, padded by {before} and {after}", values.dtype, values.shape));
    Ok(buffer.tensor().to_device(trial.device)?.slice(last, before..before + len)?.lazy())
}

/// One value for each box of `spans`.
fn factor(trial: &mut Trial, what: &str, dtypes: &[DType], shape: &[usize], spans: [usize; 3]) -> Result<Factor> {
    let (dtype, counts) =
        (trial.pick(dtypes), Vec::from_iter(shape.iter().zip(spans).map(|(len, span)| len.div_ceil(span))));
    let mut values = Values::natural(trial, dtype, &counts);
    if dtype.bits() <= 8 && trial.one_in(4) {
        values = Values::random(trial, dtype, &counts);
    } else if trial.one_in(12) {
        // The sign of a sum of zeros shows what a short row is padded with.
        let zero = convert(trial.pick(&[0, 1 << 31]), F32, dtype);
        values.codes.fill(zero);
    }
    let mut expression = stored(trial, what, &values)?;
    if (1..3).any(|axis| spans[axis] > 1 && counts[axis] > 1) {
        expression = expression.repeat(Over::tiles(1, [1, 2].map(|axis| spans[axis])));
    }
    let codes = values.spread(shape, &spans).codes.into_iter();
    Ok((expression.cast(), codes.map(|code| f32::from_bits(convert(code, dtype, F32) as u32)).collect()))
}

fn times(trial: &mut Trial, (a, left): Factor, (b, right): Factor) -> Factor {
    (if trial.rng.bool() { a * b } else { b * a }, left.iter().zip(right).map(|(left, right)| left * right).collect())
}

/// The sum of each row of a matrix times the vector.
fn product(trial: &mut Trial, shape: &[usize], vector: &Factor) -> Result<Factor> {
    let &[batch, rows, columns] = shape else { unreachable!() };
    let (is_narrow, shared) = (trial.rng.bool(), trial.pick(&[1, batch]));
    let narrow = [F8E4M3, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz, F6E2M3, F6E3M2, F4E2M1, F4E2M1, F4E2M1, I4, U4, I8];
    let mut matrix =
        factor(trial, "matrix", if is_narrow { &narrow } else { &[BF16, F16, F32] }, shape, [shared, 1, 1])?;
    for nth in 0..if is_narrow { trial.pick(&[0, 1, 1, 2, 2, 3]) } else { 0 } {
        let block =
            if nth > 0 && !trial.one_in(8) { columns } else { trial.pick(&[8, 16, 16, 32, 64, 128, 24, columns]) };
        let spans = [batch, trial.pick(&[1, 1, 3, rows]), block];
        let scale = match trial.one_in(6) {
            true => (Expr::scalar(0.3), vec![0.3; matrix.1.len()]),
            false => factor(trial, "scales", &[F32, F32, F8E4M3, F8E8M0, BF16, F16], shape, spans)?,
        };
        matrix = times(trial, matrix, scale);
    }
    let (products, values) = times(trial, matrix, vector.clone());
    let sum = |row: &[f32]| tree_sum(F32, &Vec::from_iter(row.iter().map(|value| u64::from(value.to_bits()))));
    Ok((products.sum(2), values.chunks(columns).map(|row| f32::from_bits(sum(row) as u32)).collect()))
}

#[test]
fn matrices_times_vectors() {
    trial::run(|trial| {
        let (short, long) = (8 * trial.len(40), 64 * trial.len(40));
        let columns = trial.pick(&[short, short, long, long, 576, short + 1]);
        let shape =
            [trial.pick(&[1, 1, 2, 5]), trial.len((12_000 / columns).min(200)) + trial.pick(&[0, 3, 3]), columns];
        let vector = factor(trial, "vector", &[F32, F32, BF16, F16], &shape, [1, shape[1], 1])?;
        let (mut sums, of_sums) = (product(trial, &shape, &vector)?, [shape[0], shape[1], 1]);
        if trial.one_in(4) {
            let other = product(trial, &shape, &vector)?;
            sums = times(trial, sums, other);
        }
        if trial.one_in(3) {
            let gain = factor(trial, "gain", &[F32, BF16], &of_sums, [1; 3])?;
            sums = times(trial, sums, gain);
        }
        let (dtype, codes) = (trial.pick(&[F32, F32, BF16]), sums.1.iter().map(|sum| u64::from(sum.to_bits())));
        let want =
            Values { dtype, shape: of_sums.into(), codes: codes.map(|code| convert(code, F32, dtype)).collect() };
        check(trial, &sums.0.cast_to(dtype, castiron::Mode::new()), &want)
    });
}

/// Counts the jobs that this thread gives to the CPU's loop for products.
struct Witness;

thread_local! {
    static JOBS: Cell<usize> = const { Cell::new(0) };
}

impl log::Log for Witness {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().ends_with("cpu::products")
    }

    fn log(&self, record: &log::Record<'_>) {
        JOBS.set(JOBS.get() + usize::from(self.enabled(record.metadata())));
    }

    fn flush(&self) {}
}

/// The general loop gives the same bits, so only the log shows if a change to lowering hides the pattern.
#[test]
fn the_products_of_a_model_take_the_cpus_own_loop() -> Result<()> {
    if !Device::cpu().description().starts_with("avx") {
        crate::common::skip("only AVX2 has such a loop");
        return Ok(());
    }
    log::set_logger(&Witness).unwrap();
    log::set_max_level(log::LevelFilter::Trace);
    let (weight, x) = (Tensor::from_vec(vec![bf16::ONE; 2048], [16, 128])?, Tensor::from_vec(vec![2f32; 128], [128])?);
    let mut matrices = vec![weight.lazy().cast::<f32>()];
    for scheme in
        [Scheme::fp8(F8E4M3, Group::Row), Scheme::fp8(F8E4M3, Group::Tile(8, 64)), Scheme::NVFP4, Scheme::MXFP4]
    {
        matrices.push(weight.quantize(scheme)?.lazy());
    }
    for (count, matrix) in (1..).zip(matrices) {
        let sums = (matrix * &x).sum(1);
        assert_eq!((sums.eval()?.to_vec()?, (&sums + 1.0).eval()?.to_vec()?), (vec![256.0; 16], vec![257.0; 16]));
        assert_eq!(JOBS.get(), 2 * count);
    }
    Ok(())
}
