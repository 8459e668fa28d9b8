//! Casts and clips of one block, each as a short route through shared loops.
//!
//! A cast widens its source exactly to a pivot, `f32` or `f64`, rounds there if the mode asks for more than the
//! default, and encodes the target. For the common pairs that comes to one stage.

mod clip;
mod float;
mod integer;
mod round;
mod stage;

pub(crate) use clip::NarrowClip;
#[cfg(feature = "std")]
pub(crate) use clip::clip;
pub(crate) use float::Encoder;
#[cfg(feature = "std")]
pub(crate) use float::{Decoder, f32_to_bf16};

use super::policy::MAX_BLOCK_LEN;
use super::simd::{Block, Native, Streaming};
use crate::dtype::{DType, Format, IntFormat};
use crate::scalar::{Conversion, Overflow, Rounding};

use core::mem::MaybeUninit;
pub(crate) use integer::{Long, Truncator};
use round::{Bias, Grid};
pub(crate) use stage::Stage;

const MAX_STAGES: usize = 5;

/// Room for a block of any type. The spare line lets noise start between Philox's groups, and keeps neighbouring
/// registers from lying a multiple of 4 KiB apart, where loads wait for unrelated stores.
#[repr(C, align(64))]
pub(crate) struct Register(MaybeUninit<[u64; MAX_BLOCK_LEN + 8]>);

impl Register {
    pub const fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

/// A cast or a clip of blocks. It reads any bit pattern and writes canonical ones.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    stages: [Stage; MAX_STAGES],
    len: usize,
    /// The bytes in a source element and in a result.
    pub sizes: [usize; 2],
}

impl Route {
    fn empty(from: DType, to: DType) -> Self {
        Self { stages: [Stage::F32ToF64; MAX_STAGES], len: 0, sizes: [from.size(), to.size()] }
    }

    /// A copy that makes each pattern canonical.
    #[cfg(feature = "std")]
    pub fn copy(dtype: DType) -> Self {
        Self::cast(dtype, dtype, Conversion::default_for(dtype))
    }

    /// `conversion` must be simplified.
    pub fn cast(from: DType, to: DType, conversion: Conversion) -> Self {
        let mut route = Self::empty(from, to);
        match (from.format(), to.format()) {
            (_, Format::Bool) => route.truth(from),
            _ if from == to && conversion.overflow != Overflow::Saturate => route.mask(to),
            _ if from == to && from.format().has_infinity() => route.saturate(to),
            (Format::Bool | Format::Int(_), Format::Int(int)) => route.between_integers(from, to, int, conversion),
            _ => route.through_pivot(from, to, conversion),
        }
        route
    }

    /// The bounds are canonical, and not NaN.
    pub fn clip(dtype: DType, bounds: [u64; 2]) -> Self {
        let mut route = Self::empty(dtype, dtype);
        let whole = route.fill_byte(dtype);
        let extend = |bound: u64| if dtype == DType::I4 { (bound ^ 8).wrapping_sub(8) } else { bound };
        route.limit(whole, bounds.map(extend));
        if dtype == DType::I4 {
            route.mask(dtype);
        }
        route
    }

    /// Multiplies `f32` by a number.
    #[cfg(feature = "std")]
    pub fn scale(factor: f32) -> Self {
        let mut route = Self::empty(DType::F32, DType::F32);
        route.push(Stage::Scale(factor));
        route
    }

    /// Adds a route that takes this one's results, unless that would be too long or need noise.
    #[cfg(feature = "std")]
    pub fn try_append(&mut self, next: &Self) -> bool {
        let fits = self.len + next.len <= self.stages.len()
            && !self.stages().iter().chain(next.stages()).any(Stage::is_stochastic);
        if fits {
            next.stages().iter().for_each(|&stage| self.push(stage));
            self.sizes[1] = next.sizes[1];
        }
        fits
    }

    /// Whether it copies the bytes as they are.
    pub fn is_copy(&self) -> bool {
        self.len == 0
    }

    /// Whether it needs the spare registers, and with them blocks of at most [`MAX_BLOCK_LEN`].
    pub fn has_intermediates(&self) -> bool {
        self.len > 1
    }

    /// Whether it has a hand-written loop.
    #[cfg(feature = "std")]
    pub fn is_native(&self, simd: super::simd::Simd) -> bool {
        let nowhere = core::ptr::dangling_mut::<u64>().cast();
        // SAFETY: the block is empty.
        unsafe { self.run_natively(&Block::unary(simd, nowhere, nowhere, 0), None) }
    }

    /// Runs a block of any length as one hand-written loop, if there is one. See [`Native::convert`].
    ///
    /// # Safety
    /// The promises of [`Block`] for this route's types.
    pub unsafe fn run_natively(&self, block: &Block, streaming: Option<Streaming>) -> bool {
        let len = if self.is_copy() { block.len * self.sizes[0] } else { block.len };
        // SAFETY: passed on from the caller.
        unsafe { block.simd.convert(self.stages(), &Block { len, ..*block }, streaming) }
    }

    /// [`Self::run_natively`] to 4-bit results that lie two to a byte. The block's length must be even.
    ///
    /// # Safety
    /// As there.
    pub unsafe fn pack_natively(&self, block: &Block, streaming: Option<Streaming>) -> bool {
        let mut stages = [Stage::Pack; MAX_STAGES + 1];
        stages[..self.len].copy_from_slice(self.stages());
        // SAFETY: passed on from the caller.
        unsafe { block.simd.convert(&stages[..=self.len], &Block { len: block.len / 2, ..*block }, streaming) }
    }

    /// A stochastic cast takes each element's noise as its second argument.
    ///
    /// # Safety
    /// The promises of [`Block`] for this route's types, and see [`Self::has_intermediates`].
    #[inline]
    pub unsafe fn run(&self, mut block: Block, spare: &mut [Register; 2]) {
        let block = &mut block;
        let (stages, simd, out) = (self.stages(), block.simd, block.out);
        // SAFETY: each stage reads what the one before it wrote, and writes to the other register or to the result.
        unsafe {
            if self.is_copy() {
                return out.copy_from_nonoverlapping(block.args[0], block.len * self.sizes[0]);
            }
            for (index, stage) in stages.iter().enumerate() {
                block.out = out;
                if simd.convert(&stages[index..], block, None) {
                    return;
                }
                if index + 1 == stages.len() {
                    return stage.run_portably(block);
                }
                block.out = spare[index % 2].as_mut_ptr();
                stage.run(block);
                block.args[0] = block.out;
            }
        }
    }

    fn stages(&self) -> &[Stage] {
        &self.stages[..self.len]
    }

    fn push(&mut self, stage: Stage) {
        self.stages[self.len] = stage;
        self.len += 1;
    }

    fn truth(&mut self, from: DType) {
        let mask = match from.format() {
            Format::Float(float) if float.has_negative_zero() => float.sign_bit() - 1,
            _ => u64::MAX >> (64 - from.bits()),
        };
        self.push(Stage::Truth { size: from.size(), mask, always: from == DType::F8E8M0 });
    }

    /// Clears the unused bits of a type that has any.
    fn mask(&mut self, dtype: DType) {
        if dtype.bits() < 8 {
            self.push(Stage::Byte { mask: (1 << dtype.bits()) - 1, sign: 0 });
        }
    }

    /// Makes a `bool` or a 4-bit integer into the byte-sized integer that is returned. Other types stay as they are.
    fn fill_byte(&mut self, dtype: DType) -> DType {
        match dtype {
            DType::Bool => self.truth(dtype),
            DType::U4 => self.mask(dtype),
            DType::I4 => self.push(Stage::Byte { mask: 0xf, sign: 8 }),
            _ => return dtype,
        }
        if dtype == DType::I4 { DType::I8 } else { DType::U8 }
    }

    fn limit(&mut self, dtype: DType, bounds: [u64; 2]) {
        self.push(match dtype.format() {
            format @ Format::Float(float) if dtype.size() <= 2 => {
                Stage::NarrowClip { size: dtype.size(), clip: NarrowClip::new(float, format.extremes().1, bounds) }
            }
            _ => Stage::Clip { dtype, bounds },
        });
    }

    /// Brings the infinities of a type that has them back to its largest values.
    fn saturate(&mut self, dtype: DType) {
        let (least, greatest) = dtype.format().extremes();
        self.limit(dtype, [least - 1, greatest - 1]);
    }

    fn between_integers(&mut self, from: DType, to: DType, target: IntFormat, conversion: Conversion) {
        let from = self.fill_byte(from);
        let (magnitude, max) = from.format().extremes();
        if conversion.overflow == Overflow::Saturate {
            self.limit(from, [magnitude.min(target.min_magnitude()).wrapping_neg(), max.min(target.max())]);
        }
        self.resize(from, to);
        self.mask(to);
    }

    fn resize(&mut self, from: DType, to: DType) {
        if from.size() != to.size() {
            self.push(Stage::Resize { from: from.size(), signed: is_signed(from), to: to.size() });
        }
    }

    fn through_pivot(&mut self, from: DType, to: DType, conversion: Conversion) {
        let Conversion { rounding, overflow } = conversion;
        let (rounds, stochastic) = (rounding != Rounding::default_for(to), rounding == Rounding::Stochastic);
        match (from.format(), to) {
            (Format::Int(int @ IntFormat { bits: 64, .. }), DType::F64) if rounds => {
                self.push(Stage::RoundLongToF64 { long: Long::new(int), bias: Bias::new(rounding), stochastic });
            }
            (Format::Int(int @ IntFormat { bits: 64, .. }), DType::F64) => self.push(Stage::LongToF64(Long::new(int))),
            (Format::Int(int @ IntFormat { bits: 64, .. }), DType::F32) if !rounds => {
                self.push(Stage::LongToF32(Long::new(int)));
            }
            (Format::Int(IntFormat { bits: 32, .. }), DType::F32) if !rounds => self.push(Stage::IntToF32(from)),
            (Format::Int(int @ IntFormat { bits: 64, .. }), _) if !rounds => {
                let long = Long::new(int);
                self.push(if has_f32_range(to) { Stage::LongToOddF32(long) } else { Stage::LongToCappedF32(long) });
                self.encode(DType::F32, to, overflow);
            }
            (Format::Int(IntFormat { bits: 32, signed }), _) if !rounds && to != DType::F64 => {
                // `f32` rounds only what overflows a float of less range anyway.
                self.push(if has_f32_range(to) { Stage::IntToOddF32 { signed } } else { Stage::IntToF32(from) });
                self.encode(DType::F32, to, overflow);
            }
            (Format::Float(_), DType::BF16) if from.size() == 1 => self.push(Stage::MinifloatToBf16(from)),
            _ => {
                let pivot = self.decode(from);
                if stochastic && (pivot, to) == (DType::F32, DType::BF16) {
                    self.push(Stage::F32ToBf16Stochastic);
                } else if rounds {
                    let grid = Grid::new(pivot, to, rounding);
                    self.push(match pivot {
                        DType::F32 => Stage::RoundF32 { grid, stochastic },
                        _ => Stage::RoundF64 { grid, stochastic },
                    });
                    self.encode(pivot, to, overflow);
                } else {
                    self.encode(pivot, to, overflow);
                }
            }
        }
        if overflow == Overflow::Saturate && to.is_float() && to.size() > 1 {
            self.saturate(to);
        }
    }

    /// Returns the pivot. Only 64-bit integers lose anything, and no rounding to `f32` or narrower can tell.
    fn decode(&mut self, from: DType) -> DType {
        let from = self.fill_byte(from);
        let (stage, pivot) = match (from, from.format()) {
            (DType::F32 | DType::F64, _) => return from,
            (DType::F16, _) => (Stage::F16ToF32, DType::F32),
            (DType::BF16, _) => (Stage::Bf16ToF32, DType::F32),
            (_, Format::Float(_)) => (Stage::MinifloatToF32(from), DType::F32),
            (_, Format::Scale) => (Stage::ScaleToF32, DType::F32),
            (_, Format::Int(int @ IntFormat { bits: 64, .. })) => (Stage::LongToOddF64(Long::new(int)), DType::F64),
            (_, Format::Int(IntFormat { bits: 32, signed })) => (Stage::IntToF64 { signed }, DType::F64),
            _ => (Stage::IntToF32(from), DType::F32),
        };
        self.push(stage);
        pivot
    }

    fn encode(&mut self, pivot: DType, to: DType, overflow: Overflow) {
        let stage = match (pivot, to, to.format()) {
            _ if pivot == to => return,
            (DType::F32, DType::F64, _) => Stage::F32ToF64,
            (DType::F32, _, Format::Int(int @ IntFormat { bits: 64, .. })) => Stage::F32ToLong(Long::new(int)),
            (DType::F64, DType::F32, _) => Stage::F64ToF32,
            (DType::F64, _, Format::Int(int @ IntFormat { bits: 64, .. })) => Stage::F64ToLong(Long::new(int)),
            (DType::F64, _, Format::Int(IntFormat { bits: 32, signed })) => Stage::F64ToInt { signed },
            (DType::F64, ..) => {
                self.push(if has_f32_range(to) { Stage::F64ToCoarseF32 } else { Stage::F64ToOddF32 });
                return self.encode(DType::F32, to, overflow);
            }
            (_, DType::F16, _) => Stage::F32ToF16,
            (_, DType::BF16, _) => Stage::F32ToBf16,
            (.., Format::Float(float)) => Stage::F32ToMinifloat(Encoder::new(float, overflow)),
            (.., Format::Int(IntFormat { bits: 32, signed })) => Stage::F32ToInt { signed },
            (.., Format::Int(int)) => Stage::F32ToNarrowInt { size: to.size(), truncator: Truncator::new(int) },
            _ => Stage::F32ToScale { overflowed: if overflow == Overflow::NonFinite { 255 } else { 254 } },
        };
        self.push(stage);
    }
}

/// Of the types narrower than `f32`.
fn has_f32_range(dtype: DType) -> bool {
    matches!(dtype, DType::BF16 | DType::F8E8M0)
}

fn is_signed(dtype: DType) -> bool {
    matches!(dtype.format(), Format::Int(IntFormat { signed: true, .. }))
}
