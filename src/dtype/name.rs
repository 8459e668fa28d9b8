//! Printing and parsing type names.

use super::DType::{self, *};
use crate::error::{Error, Excerpt};
use core::{fmt, str::FromStr};

/// Other libraries' names, without underscores. A name with several types is ambiguous.
const ALIASES: &[(&[&str], &[DType])] = &[
    (&["boolean"], &[Bool]),
    (&["int4"], &[I4]),
    (&["uint4"], &[U4]),
    (&["int8"], &[I8]),
    (&["uint8", "ubyte"], &[U8]),
    (&["int16", "short"], &[I16]),
    (&["uint16", "ushort"], &[U16]),
    (&["int32", "intc"], &[I32]),
    (&["uint32", "uintc"], &[U32]),
    (&["int64", "long", "longlong"], &[I64]),
    (&["uint64", "ulong", "ulonglong"], &[U64]),
    (&["float16", "fp16", "half"], &[F16]),
    (&["bfloat16"], &[BF16]),
    (&["float32", "fp32", "single"], &[F32]),
    (&["float64", "fp64", "double"], &[F64]),
    (&["float8e4m3fn", "f8e4m3fn", "fp8e4m3", "fp8e4m3fn", "e4m3", "e4m3fn"], &[F8E4M3]),
    (&["float8e5m2", "fp8e5m2", "e5m2"], &[F8E5M2]),
    (&["float8e4m3fnuz", "fp8e4m3fnuz", "e4m3fnuz"], &[F8E4M3Fnuz]),
    (&["float8e5m2fnuz", "fp8e5m2fnuz", "e5m2fnuz"], &[F8E5M2Fnuz]),
    (&["float8e8m0", "float8e8m0fnu", "e8m0", "ue8m0"], &[F8E8M0]),
    (&["float6e2m3", "float6e2m3fn", "e2m3"], &[F6E2M3]),
    (&["float6e3m2", "float6e3m2fn", "e3m2"], &[F6E3M2]),
    (&["float4e2m1", "float4e2m1fn", "float4e2m1fnx2", "e2m1", "f4", "fp4", "float4"], &[F4E2M1]),
    // NumPy and PyTorch disagree on these three.
    (&["float"], &[F32, F64]),
    (&["int"], &[I32, I64]),
    (&["byte"], &[I8, U8]),
    (&["uint"], &[U32, U64]),
    (&["f8", "fp8", "float8"], &[F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz]),
    (&["f6", "fp6", "float6"], &[F6E2M3, F6E3M2]),
    // In ml_dtypes this is a third format, which has infinities.
    (&["float8e4m3"], &[F8E4M3, F8E4M3Fnuz]),
];

const MODULES: &[&str] = &["torch", "np", "numpy", "ml_dtypes", "jnp", "tensorproto"];

/// Compares a typed name with a lower-case one, ignoring case and separators.
pub(crate) fn is_spelling_of(typed: &str, name: &str) -> bool {
    let is_letter = |byte: &u8| !matches!(byte, b'_' | b'-');
    typed.trim().bytes().filter(is_letter).map(|byte| byte.to_ascii_lowercase()).eq(name.bytes().filter(is_letter))
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bare = match text.split_once('.') {
            Some((module, bare)) if MODULES.iter().any(|known| is_spelling_of(module, known)) => bare,
            _ => text,
        };
        if let Some(&dtype) = Self::ALL.iter().find(|dtype| is_spelling_of(bare, dtype.name())) {
            return Ok(dtype);
        }
        match ALIASES.iter().find(|(names, _)| names.iter().any(|name| is_spelling_of(bare, name))) {
            Some((_, [dtype])) => Ok(*dtype),
            Some((_, candidates)) => Err(Error::AmbiguousDType { text: Excerpt::new(text), candidates }),
            None => Err(Error::UnknownDType { text: Excerpt::new(text) }),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
