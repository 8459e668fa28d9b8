//! How each type lays a value out in bits.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Bool,
    Int(IntFormat),
    Float(FloatFormat),
    /// `f8e8m0`: 2^(code − 127), with NaN at 255.
    Scale,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IntFormat {
    pub bits: u32,
    pub signed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FloatFormat {
    pub exponent_bits: u32,
    pub mantissa_bits: u32,
    pub bias: i32,
    pub specials: Specials,
}

/// Which codes of a float format are not finite numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Specials {
    /// The top exponent holds the infinities and NaNs.
    Ieee,
    /// The top code of each sign is NaN.
    NanOnly,
    /// The code of −0 is the only NaN.
    NanForNegativeZero,
    None,
}

impl Format {
    pub(super) const fn signed(bits: u32) -> Self {
        Self::Int(IntFormat { bits, signed: true })
    }

    pub(super) const fn unsigned(bits: u32) -> Self {
        Self::Int(IntFormat { bits, signed: false })
    }

    pub(super) const fn float(exponent_bits: u32, mantissa_bits: u32, bias: i32, specials: Specials) -> Self {
        Self::Float(FloatFormat { exponent_bits, mantissa_bits, bias, specials })
    }

    #[inline(always)]
    pub const fn bits(self) -> u32 {
        match self {
            Self::Bool | Self::Scale => 8,
            Self::Int(int) => int.bits,
            Self::Float(float) => 1 + float.exponent_bits + float.mantissa_bits,
        }
    }

    pub const fn has_infinity(self) -> bool {
        matches!(self, Self::Float(FloatFormat { specials: Specials::Ieee, .. }))
    }

    pub const fn has_nan(self) -> bool {
        match self {
            Self::Float(float) => !matches!(float.specials, Specials::None),
            other => matches!(other, Self::Scale),
        }
    }

    /// The codes of the least and the greatest value: the infinities, where the format has them.
    pub const fn extremes(self) -> (u64, u64) {
        match self {
            Self::Bool => (0, 1),
            Self::Scale => (0, 254),
            Self::Int(int) => (int.min_magnitude(), int.max()),
            Self::Float(float) => {
                let top = float.max_code() + self.has_infinity() as u64;
                (top | float.sign_bit(), top)
            }
        }
    }
}

impl IntFormat {
    pub const fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    pub const fn max(self) -> u64 {
        self.mask() >> self.signed as u32
    }

    /// The magnitude of the least value, which is also its code.
    pub const fn min_magnitude(self) -> u64 {
        (self.signed as u64) << (self.bits - 1)
    }
}

impl FloatFormat {
    pub const fn sign_bit(self) -> u64 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    /// The code of the largest finite value.
    pub const fn max_code(self) -> u64 {
        let reserved = match self.specials {
            Specials::Ieee => 1 << self.mantissa_bits,
            Specials::NanOnly => 1,
            Specials::NanForNegativeZero | Specials::None => 0,
        };
        self.sign_bit() - 1 - reserved
    }

    /// What a NaN becomes: the largest value, in a format that has no NaN.
    pub const fn nan_code(self) -> u64 {
        match self.specials {
            Specials::Ieee => self.max_code() + 1 + (1 << (self.mantissa_bits - 1)),
            Specials::NanForNegativeZero => self.sign_bit(),
            Specials::NanOnly | Specials::None => self.sign_bit() - 1,
        }
    }

    /// The base-2 logarithm of the smallest subnormal.
    pub const fn min_exponent(self) -> i32 {
        1 - self.bias - self.mantissa_bits as i32
    }

    pub const fn has_negative_zero(self) -> bool {
        !matches!(self.specials, Specials::NanForNegativeZero)
    }
}
