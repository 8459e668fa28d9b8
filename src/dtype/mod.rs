//! The 23 element types: one table of their formats, and a Rust type for each.

mod element;
mod format;
mod minifloat;
mod name;
mod nibble;
mod number_traits;

pub use element::Element;
pub(crate) use element::{from_raw, to_raw};
pub(crate) use format::{FloatFormat, Format, IntFormat, Specials};
pub use minifloat::{F4E2M1, F6E2M3, F6E3M2, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0};
pub(crate) use name::is_spelling_of;
pub use nibble::{I4, U4};

/// Passes the table of types to a macro. A row is `Variant, RustType, "name", format, "doc";`.
macro_rules! dtype_table {
    ($consumer:ident $(, $extra:tt)*) => {
        $consumer! {
            $($extra)*
            Bool, bool, "bool", Format::Bool, "One byte; any non-zero byte reads as true.";
            I4, $crate::I4, "i4", Format::signed(4), "−8 to 7.";
            U4, $crate::U4, "u4", Format::unsigned(4), "0 to 15.";
            I8, i8, "i8", Format::signed(8), "`i8`.";
            U8, u8, "u8", Format::unsigned(8), "`u8`.";
            I16, i16, "i16", Format::signed(16), "`i16`.";
            U16, u16, "u16", Format::unsigned(16), "`u16`.";
            I32, i32, "i32", Format::signed(32), "`i32`.";
            U32, u32, "u32", Format::unsigned(32), "`u32`.";
            I64, i64, "i64", Format::signed(64), "`i64`.";
            U64, u64, "u64", Format::unsigned(64), "`u64`.";
            F16, $crate::f16, "f16", Format::float(5, 10, 15, Specials::Ieee), "IEEE half precision.";
            BF16, $crate::bf16, "bf16", Format::float(8, 7, 127, Specials::Ieee), "The upper half of an `f32`.";
            F32, f32, "f32", Format::float(8, 23, 127, Specials::Ieee), "`f32`.";
            F64, f64, "f64", Format::float(11, 52, 1023, Specials::Ieee), "`f64`.";
            F8E4M3, $crate::F8E4M3, "f8e4m3", Format::float(4, 3, 7, Specials::NanOnly),
                "OCP fp8 up to 448, without infinity.";
            F8E5M2, $crate::F8E5M2, "f8e5m2", Format::float(5, 2, 15, Specials::Ieee), "OCP fp8 up to 57344.";
            F8E4M3Fnuz, $crate::F8E4M3Fnuz, "f8e4m3fnuz", Format::float(4, 3, 8, Specials::NanForNegativeZero),
                "fp8 up to 240, without infinity or −0.";
            F8E5M2Fnuz, $crate::F8E5M2Fnuz, "f8e5m2fnuz", Format::float(5, 2, 16, Specials::NanForNegativeZero),
                "fp8 up to 57344, without infinity or −0.";
            F8E8M0, $crate::F8E8M0, "f8e8m0", Format::Scale, "A power of two: the scale of an MX block.";
            F6E2M3, $crate::F6E2M3, "f6e2m3", Format::float(2, 3, 1, Specials::None), "OCP fp6 up to 7.5.";
            F6E3M2, $crate::F6E3M2, "f6e3m2", Format::float(3, 2, 3, Specials::None), "OCP fp6 up to 28.";
            F4E2M1, $crate::F4E2M1, "f4e2m1", Format::float(2, 1, 1, Specials::None), "OCP fp4 up to 6.";
        }
    };
}
pub(crate) use dtype_table;

macro_rules! match_dtype {
    ($dtype:tt $alias:ident $body:tt $($variant:ident, $rust:ty, $name:literal, $format:expr, $doc:literal;)*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $alias = $rust;
                $body
            })*
        }
    };
}
pub(crate) use match_dtype;

/// Evaluates `$body` with `$alias` naming the Rust type of a run-time dtype.
macro_rules! with_element {
    ($dtype:expr, $alias:ident => $body:expr) => {{
        use $crate::dtype::match_dtype;
        $crate::dtype::dtype_table!(match_dtype, $dtype, $alias, $body)
    }};
}
pub(crate) use with_element;

macro_rules! define_dtype {
    ($($variant:ident, $rust:ty, $name:literal, $format:expr, $doc:literal;)*) => {
        /// An element type known at run time.
        ///
        /// Parsing ignores case and accepts the names that NumPy, PyTorch, ONNX and safetensors use.
        ///
        /// ```
        /// # use castiron::DType;
        /// assert_eq!("float8_e4m3fn".parse(), Ok(DType::F8E4M3));
        /// assert_eq!(DType::F8E4M3.to_string(), "f8e4m3");
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = $doc] $variant,)*
        }

        impl DType {
            /// Every type.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// The short lower-case name, such as `bf16`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            #[inline(always)]
            pub(crate) const fn format(self) -> Format {
                match self {
                    $(Self::$variant => $format,)*
                }
            }
        }
    };
}
dtype_table!(define_dtype);

impl DType {
    /// The bits in a value: 4, 6, 8, 16, 32 or 64. `bool` counts as 8.
    #[inline]
    pub const fn bits(self) -> u32 {
        self.format().bits()
    }

    /// The bytes that `len` elements take in a tensor, where 4-bit types lie two to a byte.
    /// `None` if that overflows.
    pub const fn bytes_for(self, len: usize) -> Option<usize> {
        if self.bits() == 4 { Some(len.div_ceil(2)) } else { len.checked_mul(self.size()) }
    }

    /// Whether this is a floating-point type, `f8e8m0` included.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self.format(), Format::Float(_) | Format::Scale)
    }

    /// Whether this is an integer type. `bool` is none.
    #[inline]
    pub const fn is_integer(self) -> bool {
        matches!(self.format(), Format::Int(_))
    }

    /// Only for the signed floats.
    #[inline]
    pub(crate) const fn float_format(self) -> FloatFormat {
        match self.format() {
            Format::Float(format) => format,
            _ => panic!("only signed floats have such a format"),
        }
    }

    /// The size of the Rust type.
    #[inline]
    pub(crate) const fn size(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    /// The room that an element takes in a tensor.
    #[cfg(feature = "std")]
    pub(crate) const fn packed_bits(self) -> u32 {
        self.bits().next_power_of_two()
    }

    /// Drops what carries no value from a stored pattern: unused bits, and all of a `bool` but its truth.
    #[inline(always)]
    pub(crate) const fn canonical(self, bits: u64) -> u64 {
        let used = bits & (u64::MAX >> (64 - self.bits()));
        if matches!(self, Self::Bool) { (used != 0) as u64 } else { used }
    }
}
