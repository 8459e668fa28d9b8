//! The element types of safetensors.

use castiron::DType;

#[derive(Debug, PartialEq)]
pub struct Storage {
    /// As a header spells it.
    pub name: &'static str,
    pub bits: u32,
    /// `None` for data that castiron can only copy.
    pub dtype: Option<DType>,
}

const fn typed(name: &'static str, dtype: DType) -> Storage {
    Storage { name, bits: dtype.bits(), dtype: Some(dtype) }
}

const ALL: &[Storage] = &[
    typed("BOOL", DType::Bool),
    typed("U8", DType::U8),
    typed("I8", DType::I8),
    typed("U16", DType::U16),
    typed("I16", DType::I16),
    typed("U32", DType::U32),
    typed("I32", DType::I32),
    typed("U64", DType::U64),
    typed("I64", DType::I64),
    typed("F16", DType::F16),
    typed("BF16", DType::BF16),
    typed("F32", DType::F32),
    typed("F64", DType::F64),
    typed("F8_E4M3", DType::F8E4M3),
    typed("F8_E5M2", DType::F8E5M2),
    typed("F8_E4M3FNUZ", DType::F8E4M3Fnuz),
    typed("F8_E5M2FNUZ", DType::F8E5M2Fnuz),
    typed("F8_E8M0", DType::F8E8M0),
    typed("F4", DType::F4E2M1),
    // The format packs these without saying in which order.
    Storage { name: "F6_E2M3", bits: 6, dtype: None },
    Storage { name: "F6_E3M2", bits: 6, dtype: None },
    Storage { name: "C64", bits: 64, dtype: None },
];

impl Storage {
    pub fn named(name: &str) -> Option<&'static Self> {
        ALL.iter().find(|storage| storage.name == name)
    }

    pub fn of(dtype: DType) -> Option<&'static Self> {
        ALL.iter().find(|storage| storage.dtype == Some(dtype))
    }

    /// The type, if it is a float that castiron reads.
    pub fn float(&self) -> Option<DType> {
        self.dtype.filter(|dtype| dtype.is_float())
    }

    pub fn alignment(&self) -> u64 {
        self.bits.div_ceil(8).into()
    }
}
