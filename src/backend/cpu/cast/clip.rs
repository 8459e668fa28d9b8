//! One element of a clip whose bounds are not NaN.

use crate::dtype::FloatFormat;

#[inline(always)]
pub(crate) fn clip<T: PartialOrd>(x: T, min: T, max: T) -> T {
    let raised = if x < min { min } else { x };
    if raised > max { max } else { raised }
}

/// Clips a float of 16 bits or fewer without widening it, by comparing sign and magnitude as an integer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NarrowClip {
    sign_bit: u16,
    /// The greatest magnitude that is not NaN.
    pub greatest: u16,
    /// The code of −0 where that is NaN, and otherwise one that is NaN anyway or never occurs.
    lone_nan: u16,
    pub ranks: [i16; 2],
    /// What values below and above the bounds become.
    pub replacements: [u16; 2],
}

impl NarrowClip {
    pub fn new(format: FloatFormat, greatest: u64, bounds: [u64; 2]) -> Self {
        let (sign_bit, [min, max]) = (format.sign_bit() as u16, bounds.map(|bound| bound as u16));
        let ranks = [min, max].map(|code| (code & (sign_bit - 1)) as i16 * if code < sign_bit { 1 } else { -1 });
        Self {
            sign_bit,
            greatest: greatest as u16,
            lone_nan: if format.has_negative_zero() { u16::MAX } else { sign_bit },
            ranks,
            replacements: [if ranks[0] > ranks[1] { max } else { min }, max],
        }
    }
}

macro_rules! narrow_clip {
    ($name:ident, $word:ty, $signed:ty) => {
        impl NarrowClip {
            #[inline(always)]
            pub fn $name(self, code: $word) -> $word {
                let (sign_bit, [below, above]) = (self.sign_bit as $word, self.replacements);
                let (sign, magnitude) = (code & sign_bit, (code & (sign_bit - 1)) as $signed);
                let (code, rank) = (sign | magnitude as $word, if sign == 0 { magnitude } else { -magnitude });
                let is_nan = (magnitude > self.greatest as $signed) | (code == self.lone_nan as $word);
                let lowered = if rank > self.ranks[1] as $signed { above as $word } else { code };
                let clipped = if rank < self.ranks[0] as $signed { below as $word } else { lowered };
                if is_nan { code } else { clipped }
            }
        }
    };
}
narrow_clip!(clip_u8, u8, i8);
narrow_clip!(clip_u16, u16, i16);
