"""The casts of docs/formats.md and the layouts of their scales, in plain torch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ferry_ep._formats import KINDS, TILE_ROWS
from ferry_ep.errors import ArgumentError

_E4M3_MAX, _E2M1_MAX = 448.0, 6.0
# Halfway between each two magnitudes of E2M1.
_E2M1_MIDDLES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def cast(x: Tensor, name: str, global_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The values and the scales of `[tokens, hidden]` rows, as a dispatch stores them."""
    (value_bits, scale_bits, block), hidden = KINDS[name], x.shape[1]
    blocks = torch.unflatten(pad(x.detach().float(), (0, -hidden % block)), 1, (-1, block))
    is_finite = blocks.isfinite()
    amax = blocks.where(is_finite, 0).abs().amax(2)
    if name.startswith("fp8"):
        scales, factors = _fp8_scales(amax, name != "fp8")
        scales = scales if scale_bits == 32 else scales.view(torch.int32) >> 23
        scaled = (blocks * factors[..., None]).where(is_finite, torch.nan)
    else:
        scales, factors, not_a_number = _micro_scales(amax, name, global_scale)
        scales = scales.where(is_finite.all(2), not_a_number)
        scaled = (blocks * factors[..., None]).where(is_finite.all(2, keepdim=True), 0)
    scaled = scaled.flatten(1)[:, :hidden]
    if scale_bits == 8:
        scales = _words(scales.to(torch.uint8))
    if value_bits == 8:
        return scaled.clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn).contiguous(), scales
    codes = pad(_e2m1(scaled), (0, hidden % 2))
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales


def through_mxfp8(rows: Tensor) -> Tensor:
    """What an FP8 combine makes of rows, in float32. Gradients pass as if it changed nothing."""
    values, scales = cast(rows, "mxfp8")
    factors = scales.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)
    exact = rows.float()
    return values.float() * factors[:, : rows.shape[1]] + (exact - exact.detach())


def laid_out(scales: Tensor, layout: str) -> Tensor:
    """Row-major scales, `[..., rows, n]`, in the chosen layout."""
    if layout == "rows":
        return scales
    if layout == "columns":
        return scales.mT.contiguous().mT
    if layout != "tiles":
        raise ArgumentError(f"scale_layout: {layout!r} is none of rows, columns and tiles")
    padded = pad(scales, (0, 0, 0, -scales.shape[-2] % TILE_ROWS))
    tiles = padded.reshape(padded.shape[:-1].numel() // TILE_ROWS, 4, 32, padded.shape[-1])
    return tiles.permute(0, 3, 2, 1).reshape(padded.shape)


def _words(scales: Tensor) -> Tensor:
    rows, words = len(scales), -(-scales.shape[1] // 4)
    padded = pad(scales, (0, 4 * words - scales.shape[1]))
    return padded.reshape(-1).clone().view(torch.int32).view(rows, words)


def _power_above(values: Tensor) -> Tensor:
    """`ceil(log2(values))` exactly, for positive values."""
    mantissa, exponent = values.frexp()
    return exponent - (mantissa == 0.5).int()


def _fp8_scales(amax: Tensor, is_rounded: bool) -> tuple[Tensor, Tensor]:
    amax = amax.clamp(min=1e-4)
    scales = amax * amax.new_tensor(1 / _E4M3_MAX)
    if not is_rounded:
        return scales, torch.full_like(amax, _E4M3_MAX) / amax
    scales = _power_above(scales).double().exp2().float()
    return scales, 1 / scales


def _micro_scales(amax: Tensor, name: str, factor: Tensor | None) -> tuple[Tensor, Tensor, int]:
    """The scales' bytes, what each block is multiplied by, and the byte of NaN."""
    if name == "nvfp4":
        factor = amax.new_ones(()) if factor is None else factor.detach().reshape(())
        wanted = factor * (amax * amax.new_tensor(1 / _E2M1_MAX))
        scales = wanted.clamp(max=_E4M3_MAX).to(torch.float8_e4m3fn)
        factors = (factor.expand_as(amax) / scales.float()).where(scales.float() != 0, 0)
        return scales.view(torch.uint8), factors, 0x7F
    ratios = amax.double() / amax.new_tensor(_E4M3_MAX if name == "mxfp8" else _E2M1_MAX)
    powers = _power_above(ratios).where(amax > 0, -127).clamp(min=-127)
    return powers + 127, (-powers).double().exp2().float(), 0xFF


def _e2m1(values: Tensor) -> Tensor:
    """The nearest codes. A tie goes up only from an odd code."""
    size, codes = values.abs(), 8 * values.signbit().to(torch.uint8)
    for code, middle in enumerate(_E2M1_MIDDLES):
        codes += (size >= middle) if code % 2 else (size > middle)
    return codes
