//! The cast to FP8 that `Cast` in the ABI defines. It gives the same bits as `cuda/common/fp8.cuh`,
//! with the hardware's conversion done in software.

use ferry_core::abi;
use multiversion::multiversion;

use crate::sum::{element_bytes, widen};

const BLOCK: usize = abi::SCALE_BLOCK as usize;
const LARGEST: f32 = 448.0;

/// Casts `row` into `values`, and writes its scale words to `scales`.
#[multiversion(targets("x86_64+avx2"))]
pub fn cast_row(element_type: u32, cast: u32, row: &[u8], values: &mut [u8], scales: &mut [u32]) {
    scales.fill(0);
    let mut floats = [0.0; BLOCK];
    let blocks = row.chunks(BLOCK * element_bytes(element_type)).zip(values.chunks_mut(BLOCK));
    for (block, (row, values)) in blocks.enumerate() {
        let floats = &mut floats[..values.len()];
        widen(element_type, row, floats);
        // Magnitudes order as their bits do, and a maximum of integers vectorises.
        let finite = |value: &f32| if value.is_finite() { value.abs().to_bits() } else { 0 };
        let amax = f32::from_bits(floats.iter().map(finite).fold(1e-4_f32.to_bits(), u32::max));
        let scale = amax * (1.0 / LARGEST);
        let exponent = (scale.to_bits() + 0x7f_ffff) >> 23;
        match cast {
            abi::CAST_FP8 => scales[block] = scale.to_bits(),
            abi::CAST_FP8_POWER_OF_TWO => scales[block] = exponent << 23,
            _ => scales[block / 4] |= exponent << (block % 4 * 8),
        }
        let multiplier = match cast {
            abi::CAST_FP8 => LARGEST / amax,
            _ => f32::from_bits((254 - exponent) << 23),
        };
        for (byte, value) in values.iter_mut().zip(floats) {
            *byte = to_e4m3(*value * multiplier);
        }
    }
}

/// Converts to E4M3, rounding to nearest even and saturating. It has no branches, so that it
/// vectorises.
#[inline(always)]
fn to_e4m3(value: f32) -> u8 {
    const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
    // One unit in the last place of this float32 is E4M3's smallest subnormal, so adding it rounds
    // a value to a multiple of that.
    const SUBNORMAL_BIAS: f32 = 16384.0;
    let magnitude = value.abs().to_bits().min(LARGEST.to_bits());
    let normal =
        ((magnitude + 0x7_ffff + (magnitude >> 20 & 1)) >> 20).wrapping_sub((127 - 7) << 3);
    let subnormal =
        (f32::from_bits(magnitude) + SUBNORMAL_BIAS).to_bits() - SUBNORMAL_BIAS.to_bits();
    let code = if magnitude < SMALLEST_NORMAL.to_bits() { subnormal } else { normal };
    if value.is_finite() { (value.to_bits() >> 24 & 0x80 | code) as u8 } else { 0x7f }
}
