//! The formats to which dispatch can cast a row, and the layouts of their scales.

use std::fmt;

use crate::abi;
use crate::dtype::DType;

/// A quantised form of a row: narrow values, and a scale for each *block* of consecutive elements. The
/// last block of a row may be shorter. docs/formats.md gives each formula.
///
/// Scales of one byte are packed four to an `i32` from its low end, and spare bytes are 0. Values of
/// four bits are packed two to a `u8` in the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum RowFormat {
    /// E4M3 values, and an `f32` scale for each 128 elements.
    Fp8 = abi::FORMAT_FP8,
    /// The same, with the scale rounded up to a power of two.
    Fp8PowerOfTwo = abi::FORMAT_FP8_POWER_OF_TWO,
    /// The same, with the scale `2^p` stored as the byte `p + 127`, which is E8M0.
    Fp8Ue8m0 = abi::FORMAT_FP8_UE8M0,
    /// E4M3 values, and an E8M0 scale for each 32 elements.
    Mxfp8 = abi::FORMAT_MXFP8,
    /// E2M1 values, and an E4M3 scale for each 16 elements. It may have a global scale too.
    Nvfp4 = abi::FORMAT_NVFP4,
    /// E2M1 values, and an E8M0 scale for each 32 elements.
    Mxfp4 = abi::FORMAT_MXFP4,
}

struct Description {
    name: &'static str,
    value_bits: usize,
    block_elements: u32,
    scale_bits: usize,
}

impl RowFormat {
    const ALL: [Self; 6] =
        [Self::Fp8, Self::Fp8PowerOfTwo, Self::Fp8Ue8m0, Self::Mxfp8, Self::Nvfp4, Self::Mxfp4];

    fn describe(self) -> Description {
        let (name, value_bits, block_elements, scale_bits) = match self {
            Self::Fp8 => ("fp8", 8, abi::SCALE_BLOCK, 32),
            Self::Fp8PowerOfTwo => ("fp8 with power-of-two scales", 8, abi::SCALE_BLOCK, 32),
            Self::Fp8Ue8m0 => ("fp8 with ue8m0", 8, abi::SCALE_BLOCK, 8),
            Self::Mxfp8 => ("mxfp8", 8, abi::MX_BLOCK, 8),
            Self::Nvfp4 => ("nvfp4", 4, abi::NVFP4_BLOCK, 8),
            Self::Mxfp4 => ("mxfp4", 4, abi::MX_BLOCK, 8),
        };
        Description { name, value_bits, block_elements, scale_bits }
    }

    /// The type of the tensor that holds the values.
    pub fn dtype(self) -> DType {
        if self.describe().value_bits == 8 { DType::F8E4M3 } else { DType::U8 }
    }

    /// That tensor's columns, for rows of `hidden` elements.
    pub fn columns(self, hidden: usize) -> usize {
        hidden.div_ceil(8 / self.describe().value_bits)
    }

    /// The type of the tensor that holds the scales.
    pub fn scale_dtype(self) -> DType {
        if self.describe().scale_bits == 32 { DType::F32 } else { DType::I32 }
    }

    /// That tensor's columns, for rows of `hidden` elements.
    pub fn scale_columns(self, hidden: usize) -> usize {
        hidden.div_ceil(word_elements(self))
    }
}

impl fmt::Display for RowFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.describe().name)
    }
}

/// The elements whose scales fill one word.
pub fn word_elements(format: RowFormat) -> usize {
    let Description { block_elements, scale_bits, .. } = format.describe();
    block_elements as usize * 32 / scale_bits
}

/// The name of an `abi::RowFormat`.
pub(crate) fn format_name(format: u32) -> Option<&'static str> {
    if format == abi::FORMAT_PLAIN {
        return Some("none");
    }
    RowFormat::ALL.into_iter().find(|&it| it as u32 == format).map(|it| it.describe().name)
}

/// The size of the first `bytes` of a row that a combine returns, if it `packs` its rows or not.
pub fn returned_bytes(packs: bool, bytes: u32) -> u32 {
    if packs { bytes.div_ceil(RUN_BYTES) * abi::PACKED_RUN_BYTES } else { bytes }
}

/// A *run* is the part of a row that a warp covers with 16 bytes in each lane.
pub const RUN_BYTES: u32 = 512;

/// How the scales of each expert's rows lie in the output of a low-latency dispatch. Each expert has
/// room for `capacity` rows, and a row has `n` columns of scales.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScaleLayout {
    /// `[local experts * n, capacity]`, as DeepGEMM wants them.
    #[default]
    Columns,
    /// `[local experts * capacity, n]`.
    Rows,
    /// The swizzled tiles of Blackwell's GEMMs, in a tensor of the shape of [`ScaleLayout::Rows`] whose
    /// `capacity` is rounded up to a multiple of 128. Within an expert, column `c` of row `r` is element
    /// `(r / 128 * n + c) * 128 + r % 32 * 4 + r % 128 / 32`.
    Tiles,
}
