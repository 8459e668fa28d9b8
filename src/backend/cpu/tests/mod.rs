//! Holds every instruction set that this machine has to the scalar definition.

mod casts;
mod chains;
mod groups;
mod jobs;
mod kernels;
mod layouts;
mod math;
mod reference;

use super::words::{read_word, splat};
use super::{Engine, policy::Policy, simd::Simd};
use crate::dtype::{DType, Format};
use crate::scalar::is_nan;
use fastrand::Rng;
use std::{io::Write, sync::LazyLock};

/// `CASTIRON_TEST_STRIDE=n` keeps one case in `n`, for emulators and memory checkers. Make it odd.
fn stride() -> usize {
    std::env::var("CASTIRON_TEST_STRIDE").map_or(1, |text| text.parse().expect("CASTIRON_TEST_STRIDE is a count"))
}

/// Each level with the default tuning.
fn engines() -> impl Iterator<Item = Engine> {
    Simd::available().map(|simd| Engine { simd, policy: Policy::new(|_, default| default) })
}

/// Any level, with a tuning that may send a small job down the paths of a large one.
fn random_engine(rng: &mut Rng) -> Engine {
    let simd = rng.choice(Simd::available().collect::<Vec<_>>()).unwrap();
    let rng = std::cell::RefCell::new(rng);
    let policy = Policy::new(|_, default| {
        let rng = &mut rng.borrow_mut();
        [default, rng.usize(..100), rng.usize(..400)][rng.usize(..3)]
    });
    Engine { simd, policy }
}

/// Aligned elements, a byte or more each. It has no spare words, so that a memory checker sees an overrun.
#[derive(Clone)]
struct Elements {
    words: Vec<u64>,
    size: usize,
}

impl Elements {
    fn new(dtype: DType, patterns: &[u64]) -> Self {
        let size = dtype.size();
        let mut elements = Self { words: vec![0; (patterns.len() * size).div_ceil(8)], size };
        for (index, &bits) in patterns.iter().enumerate() {
            // SAFETY: the words hold that many elements.
            unsafe { splat(bits, size, elements.at(index), 1) };
        }
        elements
    }

    fn at(&mut self, index: usize) -> *mut u8 {
        bytemuck::cast_slice_mut::<_, u8>(&mut self.words)[index * self.size..].as_mut_ptr()
    }

    fn get(&self, index: usize) -> u64 {
        let bytes = &bytemuck::cast_slice::<_, u8>(&self.words)[index * self.size..][..self.size];
        // SAFETY: those are the element's bytes.
        unsafe { read_word(bytes.as_ptr(), self.size) }
    }
}

/// Equal, but for which NaN they are.
fn agree(dtype: DType, a: u64, b: u64) -> bool {
    a == b || (is_nan(a, dtype) && is_nan(b, dtype))
}

/// Random leading bits and then a run of equal ones, give or take one: a tie, or next to one, at some precision.
fn near_a_tie(rng: &mut Rng, bits: u32) -> u64 {
    let run = u64::MAX >> rng.u32(64 - bits..64) >> 1;
    (rng.u64(..) & !run).wrapping_add_signed(rng.i64(-1..=1)) & u64::MAX >> (64 - bits)
}

/// valgrind emulates the instruction for `i64` to `f32` with two roundings.
static MACHINE_ROUNDS_TWICE: LazyLock<bool> = LazyLock::new(|| {
    let is_wrong = std::hint::black_box((1i64 << 60) + (1 << 36) + 1) as f32 == (1u64 << 60) as f32;
    if is_wrong {
        _ = writeln!(std::io::stderr(), "skipped: i64 values of more than 53 digits, which this machine rounds twice");
    }
    is_wrong
});

/// valgrind emulates −(a × b) + c as −(a × b − c), which turns `gelu` of +0 into −0.
static MACHINE_NEGATES_ZERO: LazyLock<bool> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("fma") {
        let mut zero = 0f32;
        // SAFETY: the processor has the instruction, which touches only this register.
        unsafe { std::arch::asm!("vfnmadd213ss {0}, {0}, {0}", inout(xmm_reg) zero, options(nomem, nostack)) };
        if zero.is_sign_negative() {
            _ = writeln!(std::io::stderr(), "skipped: the results of gelu, whose zero this machine negates");
            return true;
        }
    }
    false
});

/// A stored pattern, which need not be canonical. Those of wide types favour the values where rounding goes wrong.
fn pattern(rng: &mut Rng, dtype: DType) -> u64 {
    let width = 8 * dtype.size() as u32;
    let bits = match dtype.format() {
        Format::Float(float) if width >= 16 => {
            let top = (1 << float.exponent_bits) - 1;
            let around_one = |spread: i32, rng: &mut Rng| (float.bias + rng.i32(-spread..=spread)).clamp(0, top);
            let fields = [
                0,
                top,
                rng.i32(0..=top),
                around_one(152, rng),
                around_one(66, rng),
                around_one(26, rng),
                around_one(8, rng),
            ];
            let field = fields[rng.usize(..fields.len())] as u64;
            (u64::from(rng.bool()) * float.sign_bit())
                | field << float.mantissa_bits
                | near_a_tie(rng, float.mantissa_bits)
        }
        Format::Int(_) if width >= 16 => {
            let digits = if rng.u8(..4) == 0 { width } else { rng.u32(1..=width) };
            let magnitude = near_a_tie(rng, digits);
            if rng.bool() { magnitude.wrapping_neg() } else { magnitude }
        }
        Format::Bool => [0, 0, 1, rng.u64(..)][rng.usize(..4)],
        _ => rng.u64(..),
    };
    if dtype == DType::I64 && *MACHINE_ROUNDS_TWICE {
        return bits as i64 as f64 as i64 as u64;
    }
    bits & u64::MAX >> (64 - width)
}

/// Every pattern of up to 16 bits, and a sample of wider ones.
fn sources(rng: &mut Rng, dtype: DType) -> Vec<u64> {
    match dtype.size() {
        // Several times over, to meet different noise.
        1 => (0..8usize.div_ceil(stride()) as u64 * 256).map(|bits| bits % 256).collect(),
        2 => (0..1 << 16).step_by(stride()).collect(),
        _ => (0..40_001 / stride()).map(|_| pattern(rng, dtype)).collect(),
    }
}
