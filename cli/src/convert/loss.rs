//! Measuring what a conversion loses.

use castiron::{DType, Mode, Number, Overflow, bytemuck, num_traits};
use std::ops::{AddAssign, Range};

/// What one tensor lost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Loss {
    /// Values beyond the target's range. An infinity that stays one does not count.
    pub overflowed: u64,
    /// Values that were not zero and now are.
    pub flushed: u64,
    /// NaNs that became numbers, in a target that has no NaN.
    pub hidden_nans: u64,
    /// Finite values that decode to none, as those that share a block with a NaN or an infinity do.
    pub spoiled: u64,
    /// Over the values that are finite before and after quantisation.
    pub squared_error: f64,
    pub squared_values: f64,
    pub largest_error: f32,
}

impl AddAssign for Loss {
    fn add_assign(&mut self, other: Self) {
        self.overflowed += other.overflowed;
        self.flushed += other.flushed;
        self.hidden_nans += other.hidden_nans;
        self.spoiled += other.spoiled;
        self.squared_error += other.squared_error;
        self.squared_values += other.squared_values;
        self.largest_error = self.largest_error.max(other.largest_error);
    }
}

impl Loss {
    /// The norm of the error over the norm of the values.
    pub fn relative_error(&self) -> f64 {
        if self.squared_error == 0.0 { 0.0 } else { (self.squared_error / self.squared_values).sqrt() }
    }

    /// Compares values with what they decode to after quantisation.
    pub fn between(values: &[f32], decoded: &[f32]) -> Self {
        let all = Self::sums(values, decoded);
        if all.squared_error.is_finite() {
            return all;
        }
        let pairs = values.iter().copied().zip(decoded.iter().copied());
        let (kept, decoded): (Vec<_>, Vec<_>) = pairs.filter(|(value, decoded)| (value - decoded).is_finite()).unzip();
        let finite = values.iter().filter(|value| value.is_finite()).count();
        Self { spoiled: (finite - kept.len()) as u64, ..Self::sums(&kept, &decoded) }
    }

    fn sums(values: &[f32], decoded: &[f32]) -> Self {
        // Separate sums for each lane let the compiler vectorise what it may not reorder.
        const LANES: usize = 32;
        let (mut errors, mut squares, mut largest) = ([0f64; LANES], [0f64; LANES], [0f32; LANES]);
        for (values, decoded) in values.chunks(LANES).zip(decoded.chunks(LANES)) {
            for lane in 0..values.len().min(decoded.len()).min(LANES) {
                let error = (values[lane] - decoded[lane]).abs();
                errors[lane] += f64::from(error) * f64::from(error);
                squares[lane] += f64::from(values[lane]) * f64::from(values[lane]);
                largest[lane] = if error > largest[lane] { error } else { largest[lane] };
            }
        }
        Self {
            squared_error: errors.iter().sum(),
            squared_values: squares.iter().sum(),
            largest_error: largest.into_iter().fold(0.0, f32::max),
            ..Self::default()
        }
    }

    fn tally(&mut self, fate: Fate, count: u64) {
        match fate {
            Fate::Overflows => self.overflowed += count,
            Fate::Flushes => self.flushed += count,
            Fate::HidesNan => self.hidden_nans += count,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Overflows,
    Flushes,
    HidesNan,
}

/// A cast from a float, one value at a time.
#[derive(Clone, Copy)]
struct Judge {
    from: DType,
    to: DType,
    mode: Mode,
}

fn value_of(dtype: DType, bits: u64) -> f64 {
    f64::from_bits(Number::from_bits(dtype, bits).to_bits(DType::F64, Mode::new()))
}

fn cast(value: f64, to: DType, mode: Mode) -> Number {
    Number::from_bits(to, Number::from(value).to_bits(to, mode))
}

impl Judge {
    fn fate(self, bits: u64) -> Option<Fate> {
        let value = value_of(self.from, bits);
        let result = cast(value, self.to, self.mode);
        if value.is_nan() {
            (!result.is_nan()).then_some(Fate::HidesNan)
        } else if result == Number::from(value) {
            None
        } else if self.overflows(value) {
            Some(Fate::Overflows)
        } else {
            (result == Number::from(0)).then_some(Fate::Flushes)
        }
    }

    /// Whether the value is out of range once rounded.
    fn overflows(self, value: f64) -> bool {
        let Self { to, mode, .. } = self;
        let saturating = mode.overflow(Overflow::Saturate);
        if to.is_float() {
            // Half the value rounds as the value would if the type had room for one more power of two.
            let magnitude = |value| value_of(to, Number::from(value).to_bits(to, saturating)).abs();
            return magnitude(value / 2.0) > magnitude(f64::INFINITY) / 2.0;
        }
        let is_whole = value.abs() >= (1u64 << f64::MANTISSA_DIGITS) as f64;
        let rounded = if is_whole { Number::from(value) } else { cast(value, DType::I64, mode) };
        let end = |infinity| cast(infinity, to, saturating);
        to.is_integer() && (rounded < end(f64::NEG_INFINITY) || rounded > end(f64::INFINITY))
    }
}

/// Counts what a cast loses from the source's bit patterns alone, so that it costs a device nothing.
pub struct Census {
    bits: u32,
    /// Each holds the patterns that, under the mask, lie in the range.
    classes: Vec<(Fate, u64, Range<u64>)>,
}

impl Census {
    /// `from` must be a float.
    pub fn new(from: DType, to: DType, mode: Mode) -> Self {
        let (judge, bits) = (Judge { from, to, mode }, from.bits());
        if bits <= 8 {
            let class = |pattern| Some((judge.fate(pattern)?, u64::MAX, pattern..pattern + 1));
            return Self { bits, classes: (0..1 << bits).filter_map(class).collect() };
        }
        // The wider floats have IEEE's order: zero, finite magnitudes, infinity, NaNs. Rounding keeps that order.
        let (sign, infinity) = (1 << (bits - 1), Number::from(f64::INFINITY).to_bits(from, Mode::new()));
        let magnitudes = |sign_bit: u64| {
            let is = |fate, magnitude| judge.fate(sign_bit | magnitude) == Some(fate);
            let overflow_start = first(1..infinity, |magnitude| is(Fate::Overflows, magnitude));
            [
                (Fate::Flushes, 1..first(1..infinity, |magnitude| !is(Fate::Flushes, magnitude))),
                (Fate::Overflows, overflow_start..infinity + u64::from(is(Fate::Overflows, infinity))),
                (Fate::HidesNan, infinity + 1..if is(Fate::HidesNan, infinity + 1) { sign } else { infinity + 1 }),
            ]
        };
        let mut classes = Vec::new();
        for ((fate, positive), (_, negative)) in magnitudes(0).into_iter().zip(magnitudes(sign)) {
            if positive == negative {
                classes.push((fate, sign - 1, positive));
            } else {
                classes
                    .extend([(fate, u64::MAX, positive), (fate, u64::MAX, sign + negative.start..sign + negative.end)]);
            }
        }
        classes.retain(|(.., range)| !range.is_empty());
        Self { bits, classes }
    }

    /// `bytes` must be aligned for the source type.
    pub fn count(&self, bytes: &[u8]) -> Loss {
        let mut loss = Loss::default();
        match self.bits {
            _ if self.classes.is_empty() => {}
            16 => self.count_wide::<u16>(bytes, &mut loss),
            32 => self.count_wide::<u32>(bytes, &mut loss),
            64 => self.count_wide::<u64>(bytes, &mut loss),
            _ => self.count_narrow(bytes, &mut loss),
        }
        loss
    }

    fn count_wide<T>(&self, bytes: &[u8], loss: &mut Loss)
    where
        T: bytemuck::Pod
            + num_traits::PrimInt
            + num_traits::WrappingSub
            + num_traits::WrappingAdd
            + Into<u64>
            + From<bool>,
        u64: num_traits::AsPrimitive<T>,
    {
        // A block stays in the first cache for all classes, and its count fits the narrowest `T`.
        for block in bytemuck::cast_slice::<u8, T>(bytes).chunks(4096) {
            for (fate, mask, range) in &self.classes {
                let [mask, start, len] =
                    [*mask, range.start, range.end - range.start].map(num_traits::AsPrimitive::as_);
                let is_in = |pattern: &T| <T as From<bool>>::from((*pattern & mask).wrapping_sub(&start) < len);
                loss.tally(*fate, block.iter().map(is_in).fold(T::zero(), |sum, one| sum.wrapping_add(&one)).into());
            }
        }
    }

    fn count_narrow(&self, bytes: &[u8], loss: &mut Loss) {
        let mut counts = [0u64; 256];
        bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
        for (fate, _, range) in &self.classes {
            let pattern = range.start as usize;
            let in_either_half =
                || (0..16).map(|other| counts[other << 4 | pattern] + counts[pattern << 4 | other]).sum();
            loss.tally(*fate, if self.bits == 4 { in_either_half() } else { counts[pattern] });
        }
    }
}

/// The first value for which `holds` does, or the range's end. It must hold for all later ones too.
fn first(mut range: Range<u64>, holds: impl Fn(u64) -> bool) -> u64 {
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        if holds(middle) { range.end = middle } else { range.start = middle + 1 }
    }
    range.start
}

#[cfg(test)]
mod tests {
    use super::*;
    use castiron::Round;

    #[test]
    fn overflow_is_judged_after_rounding() {
        use DType::*;
        // The target, the rounding, the last value that fits and the first that does not.
        let edges = [
            (F16, Round::Default, 65519.0, 65520.0),
            (F16, Round::TowardZero, 65535.0, 65536.0),
            (F16, Round::Up, 65504.0, 65505.0),
            (F16, Round::Up, -65535.0, -65536.0),
            (F8E4M3, Round::Default, 464.0, 464.5),
            (F8E4M3, Round::NearestAway, 463.5, 464.0),
            (F4E2M1, Round::Default, 6.9, 7.0),
            (I8, Round::Default, 127.9, 128.0),
            (I8, Round::NearestEven, -128.5, -128.6),
            (U8, Round::Default, -0.9, -1.0),
            (U64, Round::Default, 1.8e19, 18446744073709551616.0),
        ];
        for (to, round, inside, outside) in edges {
            let census = Census::new(F32, to, Mode::new().round(round));
            let counts = [inside, outside].map(|value: f32| census.count(bytemuck::bytes_of(&value)).overflowed);
            assert_eq!(counts, [0, 1], "{to} {round}");
        }
    }

    #[test]
    fn the_census_equals_judging_each_value() {
        for from in [DType::F16, DType::BF16, DType::F8E5M2, DType::F8E4M3Fnuz, DType::F8E8M0, DType::F4E2M1] {
            let words: Vec<u16> = (0..=u16::MAX).step_by(if from.bits() == 16 { 7 } else { 257 }).collect();
            let patterns =
                words.iter().flat_map(|&word| (0..16).step_by(from.bits() as usize).map(move |at| word >> at));
            for (&to, &round) in DType::ALL.iter().flat_map(|to| Round::ALL.iter().map(move |round| (to, round))) {
                let (mode, mut expected) = (Mode::new().round(round), Loss::default());
                let fates = patterns.clone().filter_map(|pattern| Judge { from, to, mode }.fate(pattern.into()));
                fates.for_each(|fate| expected.tally(fate, 1));
                let counted = Census::new(from, to, mode).count(bytemuck::cast_slice(&words));
                assert_eq!(counted, expected, "{from} to {to}, {round}");
            }
        }
    }
}
