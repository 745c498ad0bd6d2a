// What a row holds as it travels: its format, its scales and its payload. docs/formats.md has the
// formula of each format.
//
// A *staged token* is its row, padded to 16 bytes, then the words of its scales, then those of its
// payload, all padded to 128 bytes.
#ifndef CUDA_COMMON_ABI_ROWS_H_
#define CUDA_COMMON_ABI_ROWS_H_

#include "cuda/common/abi/signature.h"

/// The values and scales of a row. Scales of one byte go four to a word from the low end, and
/// spare bytes are 0. So every format's scales travel as words.
enum RowFormat {
  /// Rows and their scales, if any, travel as they are.
  FORMAT_PLAIN = 0,
  /// E4M3 values, and a float32 scale for each `SCALE_BLOCK`.
  FORMAT_FP8 = 1,
  /// The same, with scales that are powers of two.
  FORMAT_FP8_POWER_OF_TWO = 2,
  /// The same, with each scale as its E8M0 byte.
  FORMAT_FP8_UE8M0 = 3,
  /// E4M3 values, and an E8M0 scale for each `MX_BLOCK`. This format and those after it are
  /// *microscaled*.
  FORMAT_MXFP8 = 4,
  /// E2M1 values, two to a byte from the low end, and an E4M3 scale for each `NVFP4_BLOCK`.
  FORMAT_NVFP4 = 5,
  /// E2M1 values, and an E8M0 scale for each `MX_BLOCK`.
  FORMAT_MXFP4 = 6,
};

enum RowGeometry {
  /// The consecutive elements of a row that have one scale.
  SCALE_BLOCK = 128,
  MX_BLOCK = 32,
  NVFP4_BLOCK = 16,
  /// In every format, the scales of this many elements fill whole words.
  CAST_UNIT = 512,
  /// The rows in a scale tile. See `Scales::is_tiled`.
  SCALE_TILE_ROWS = 128,
  MAX_PAYLOAD_WORDS = 16,
  /// `FIELD_SCALES` has the words of the payload from this bit up.
  PAYLOAD_SHIFT = 25,
  /// A combine may *pack* the rows that it returns. Each 512 bytes of a 16-bit row, or what is left
  /// of the row, then become 256 MXFP8 values, followed by their 8 scales as BF16.
  PACKED_RUN_BYTES = 272,
};

/// A matrix of scales, in words. Strides are in words too.
typedef struct Scales {
  Address data;
  uint32_t row_stride;
  uint32_t column_stride;
  /// Only for an output: whether it has the swizzled *scale tiles* of Blackwell's GEMMs. Each is
  /// one word of each of `SCALE_TILE_ROWS` rows, with that of row `r` at `r % 32 * 4 + r / 32`. A
  /// row's scale tiles are consecutive, so `column_stride` is `SCALE_TILE_ROWS`, and `row_stride`
  /// the words of a row.
  uint32_t is_tiled;
  uint32_t reserved;
} Scales;

/// How a dispatch turns its input into the rows that travel.
typedef struct Cast {
  /// With `FORMAT_NVFP4`, optional: a float32 that multiplies the input. Without it that is 1.
  Address global_scale;
  /// A `RowFormat`.
  uint32_t format;
  /// The `ElementType`, the elements and the size of a row of the input.
  uint32_t input_type;
  uint32_t hidden;
  uint32_t input_bytes;
  /// In normal mode, a mover casts this much of an input row at a time: a multiple of `CAST_UNIT`
  /// elements. Its buffer has a 32nd more, for their scales.
  uint32_t chunk_bytes;
  /// The elements that one word of scales covers.
  uint32_t word_elements;
} Cast;

/// A few words for each token, which a dispatch copies to each of the token's rows.
typedef struct Payload {
  /// `[tokens][words]` in, and `[rows][words]` out.
  Address input;
  Address output;
  uint32_t words;
  /// Where they are in a staged token.
  uint32_t offset;
} Payload;

#endif  // CUDA_COMMON_ABI_ROWS_H_
