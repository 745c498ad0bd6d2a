//! Element types.

use std::fmt;

use crate::abi;

/// The type of a tensor's elements. Dispatch moves any of them as bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum DType {
    /// bfloat16.
    BF16 = abi::TYPE_BF16,
    /// IEEE half precision.
    F16 = abi::TYPE_F16,
    /// IEEE single precision.
    F32 = abi::TYPE_F32,
    /// IEEE double precision.
    F64 = abi::TYPE_F64,
    /// FP8 with 4 exponent bits and no infinity (`float8_e4m3fn`).
    F8E4M3 = abi::TYPE_F8E4M3,
    /// FP8 with 5 exponent bits.
    F8E5M2 = abi::TYPE_F8E5M2,
    /// Bytes.
    U8 = abi::TYPE_U8,
    /// 8-bit integers.
    I8 = abi::TYPE_I8,
    /// 16-bit integers.
    I16 = abi::TYPE_I16,
    /// 32-bit integers.
    I32 = abi::TYPE_I32,
    /// 64-bit integers.
    I64 = abi::TYPE_I64,
}

pub(crate) const NAMES: [(DType, &str); 11] = [
    (DType::BF16, "bf16"),
    (DType::F16, "f16"),
    (DType::F32, "f32"),
    (DType::F64, "f64"),
    (DType::F8E4M3, "f8e4m3"),
    (DType::F8E5M2, "f8e5m2"),
    (DType::U8, "u8"),
    (DType::I8, "i8"),
    (DType::I16, "i16"),
    (DType::I32, "i32"),
    (DType::I64, "i64"),
];

impl DType {
    /// The bytes of one element.
    pub const fn size(self) -> usize {
        match self {
            Self::F8E4M3 | Self::F8E5M2 | Self::U8 | Self::I8 => 1,
            Self::BF16 | Self::F16 | Self::I16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES.iter().find(|(dtype, _)| dtype == self).map_or("?", |(_, name)| name))
    }
}

/// Unsafe copies rely on an element having the size of its `DTYPE`, so no other crate may implement
/// [`Element`].
mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can hold. It cannot be implemented outside Ferry.
pub trait Element: bytemuck::Pod + sealed::Sealed {
    /// Its element type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {
        $(
            impl sealed::Sealed for $rust {}
            impl Element for $rust {
                const DTYPE: DType = DType::$dtype;
            }
            const _: () = assert!(size_of::<$rust>() == DType::$dtype.size());
        )*
    };
}

elements!(half::bf16 => BF16, half::f16 => F16, f32 => F32, f64 => F64);
elements!(u8 => U8, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
