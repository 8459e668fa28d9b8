//! Routes, noise and the flat loop.

use super::*;
use crate::backend::cpu::cast::{Register, Route};
use crate::backend::cpu::{
    flat::Pass,
    policy::MAX_BLOCK_LEN,
    simd::{Block, Native, Streaming},
};
use crate::scalar::{Conversion, Mode, Number, Overflow, Round, Rounding, cast_bits, clip_bits, noise};

/// Each distinct conversion between two types.
fn conversions(from: DType, to: DType) -> Vec<Conversion> {
    let mut distinct = Vec::new();
    for mode in Round::ALL.iter().map(|&round| Mode::new().round(round)).chain([Mode::stochastic(0)]) {
        for conversion in Overflow::ALL.iter().map(|&overflow| Conversion::new(from, to, mode.overflow(overflow))) {
            if !distinct.contains(&conversion) {
                distinct.push(conversion);
            }
        }
    }
    distinct
}

/// Runs a route on every level, in blocks that end between vectors.
fn check(
    route: &Route,
    [from, to]: [DType; 2],
    patterns: &[u64],
    noise: &[u64],
    expected: &[u64],
) -> Result<(), String> {
    const BLOCK: usize = MAX_BLOCK_LEN - 3;
    let (mut source, mut noises) = (Elements::new(from, patterns), Elements::new(DType::U16, noise));
    // Some hand-written loops run only when they stream.
    let streaming = Streaming { prefetch_bytes: 64, fronts: 2 };
    for (simd, streaming) in Simd::available().flat_map(|simd| [(simd, None), (simd, Some(streaming))]) {
        let mut result =
            Elements { words: vec![0x5555_5555_5555_5555; (patterns.len() * to.size()).div_ceil(8)], size: to.size() };
        // SAFETY: the three are distinct, and hold each block.
        unsafe {
            if streaming.is_some() {
                if !route.run_natively(&Block::unary(simd, source.at(0), result.at(0), patterns.len()), streaming) {
                    continue;
                }
                simd.fence();
            } else {
                for start in (0..patterns.len()).step_by(BLOCK) {
                    let args = [source.at(start).cast_const(), noises.at(start).cast_const(), std::ptr::null()];
                    let block = Block { simd, args, out: result.at(start), len: BLOCK.min(patterns.len() - start) };
                    route.run(block, &mut [Register::new(), Register::new()]);
                }
            }
        }
        if let Some(index) = (0..patterns.len()).find(|&index| !agree(to, result.get(index), expected[index])) {
            let (bits, noise, found, expected) = (patterns[index], noise[index], result.get(index), expected[index]);
            return Err(format!(
                "{simd:?}: {from} {bits:#x} with noise {noise:#x} gave {to} {found:#x}, not {expected:#x}"
            ));
        }
    }
    Ok(())
}

#[test]
fn every_cast_equals_the_definition() {
    let rng = &mut Rng::with_seed(1);
    let mut failures = Vec::new();
    for &from in DType::ALL {
        let mut patterns = sources(rng, from);
        // Loops have shortcuts for a group without a NaN or a huge value, which random patterns seldom make.
        let value = |bits| f64::from_bits(Number::from_bits(from, bits).to_bits(DType::F64, Mode::new()));
        for limit in [1e9, 2.5e15] {
            let moderate = patterns.iter().copied().filter(|&bits| value(bits).abs() < limit);
            patterns.extend(moderate.take(6000).collect::<Vec<_>>());
        }
        let noise: Vec<_> = patterns.iter().map(|_| near_a_tie(rng, 16)).collect();
        for &to in DType::ALL {
            for conversion in conversions(from, to) {
                let cast = |(&bits, &noise)| cast_bits(bits, from, to, conversion, noise as u16);
                let expected: Vec<_> = patterns.iter().zip(&noise).map(cast).collect();
                let outcome = check(&Route::cast(from, to, conversion), [from, to], &patterns, &noise, &expected);
                failures.extend(outcome.err().map(|failure| format!("{failure}, under {conversion:?}")));
            }
        }
    }
    assert!(failures.is_empty(), "{} casts differ:\n{}", failures.len(), failures[..failures.len().min(30)].join("\n"));
}

#[test]
fn every_clip_equals_the_definition() {
    let rng = &mut Rng::with_seed(2);
    for &dtype in DType::ALL {
        let patterns = sources(rng, dtype);
        let (least, greatest) = dtype.format().extremes();
        let mut bounds = vec![least, greatest, 0, 1 << (dtype.bits() - 1), pattern(rng, dtype), pattern(rng, dtype)];
        bounds = bounds.into_iter().map(|bits| dtype.canonical(bits)).filter(|&bits| !is_nan(bits, dtype)).collect();
        for [min, max] in bounds.iter().flat_map(|&min| bounds.iter().map(move |&max| [min, max])) {
            let expected: Vec<_> = patterns.iter().map(|&bits| clip_bits(bits, dtype, min, max)).collect();
            let outcome = check(&Route::clip(dtype, [min, max]), [dtype; 2], &patterns, &patterns, &expected);
            assert_eq!(outcome, Ok(()), "between {min:#x} and {max:#x}");
        }
    }
}

#[test]
fn a_flat_pass_is_the_same_however_it_is_cut() {
    let rng = &mut Rng::with_seed(3);
    for _ in 0..2000 / stride() {
        let [from, to] = [(); 2].map(|()| *rng.choice(DType::ALL).unwrap());
        let (engine, conversion) = (random_engine(rng), rng.choice(conversions(from, to)).unwrap());
        let (len, skipped, in_place) = (
            [rng.usize(..100), rng.usize(..1500), rng.usize(..5000)][rng.usize(..3)],
            rng.usize(..70),
            to.size() <= from.size() && rng.bool(),
        );
        let (seed, first) = (rng.u64(..), [rng.u64(..), u64::MAX - 20][rng.usize(..2)]);
        let patterns: Vec<_> = (0..len).map(|_| pattern(rng, from)).collect();
        let (mut source, mut target) = (Elements::new(from, &patterns), Elements::new(to, &vec![1; skipped + len + 1]));
        let input = source.at(0);
        let route = Route::cast(from, to, conversion);
        let pass = Pass {
            noise: (conversion.rounding == Rounding::Stochastic).then_some([seed, first]),
            ..Pass::new(&route, input, if in_place { input } else { target.at(skipped) })
        };
        // SAFETY: both hold `len` elements, and are the same only when the result is no wider.
        unsafe { pass.run(&engine, len) };
        source.size = to.size();
        for (index, &bits) in patterns.iter().enumerate() {
            let found = if in_place { source.get(index) } else { target.get(skipped + index) };
            let expected = cast_bits(bits, from, to, conversion, noise(seed, first.wrapping_add(index as u64)));
            assert!(agree(to, found, expected), "{from} to {to}, {conversion:?}, element {index} of {len}, {engine:?}");
        }
        assert!((0..skipped).chain([skipped + len]).all(|index| target.get(index) == 1), "wrote outside the range");
    }
}

#[test]
fn an_empty_pass_does_nothing() {
    for (&from, &to) in DType::ALL.iter().flat_map(|from| DType::ALL.iter().map(move |to| (from, to))) {
        let (route, mut words) = (Route::cast(from, to, Conversion::default_for(to)), [7u64; 2]);
        for engine in engines() {
            let [source, target] = words.each_mut().map(|word| std::ptr::from_mut(word).cast());
            // SAFETY: there are no elements.
            unsafe { Pass::new(&route, source, target).run(&engine, 0) };
        }
        assert_eq!(words, [7; 2]);
    }
}

#[test]
#[ignore = "casts all 2^32 f32 values to seven types, which takes minutes"]
fn every_f32_narrows_as_the_definition_says() {
    // Constant types let the definition be compiled for each pair, which makes it several times faster.
    fn sweep<D: crate::Element>() {
        const CHUNK: u32 = 1 << 16;
        let route = Route::cast(DType::F32, D::DTYPE, Conversion::default_for(D::DTYPE));
        for start in (0..=u32::MAX).step_by(CHUNK as usize) {
            let source: Vec<_> = (0..CHUNK).map(|index| f32::from_bits(start + index)).collect();
            let expected: Vec<D> = source.iter().map(|&value| crate::cast(value)).collect();
            for engine in engines() {
                let mut found = vec![expected[0]; source.len()];
                let pass = Pass::new(&route, source.as_ptr().cast(), found.as_mut_ptr().cast());
                // SAFETY: the vectors are distinct and of one length.
                unsafe { pass.run(&engine, source.len()) };
                let raw = crate::dtype::to_raw::<D>;
                let wrong = found.iter().zip(&expected).position(|(&a, &b)| !agree(D::DTYPE, raw(a), raw(b)));
                assert_eq!(wrong, None, "to {} on {:?}, from {start:#x} on", D::DTYPE, engine.simd);
            }
        }
    }
    use crate::{F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0, bf16, f16};
    let sweeps = [
        sweep::<f16>,
        sweep::<bf16>,
        sweep::<F8E4M3>,
        sweep::<F8E5M2>,
        sweep::<F8E4M3Fnuz>,
        sweep::<F8E5M2Fnuz>,
        sweep::<F8E8M0>,
    ];
    sweeps.into_iter().for_each(|sweep| sweep());
}
