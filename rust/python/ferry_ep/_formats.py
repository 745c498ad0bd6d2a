"""The formats to which a dispatch can cast, and the outputs for its rows, scales and payload."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ferry_ep._native import Cast, ScaleLayout
from ferry_ep._torch import Allocate, dense

Format = Literal["fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8", "nvfp4", "mxfp4"]
Layout = Literal["rows", "columns", "tiles"]

TILE_ROWS = 128


class Kind(NamedTuple):
    """The bits of a value and of a scale, and the elements that share a scale."""

    value_bits: int
    scale_bits: int
    block: int


KINDS = {
    "fp8": Kind(8, 32, 128),
    "fp8_pow2": Kind(8, 32, 128),
    "fp8_ue8m0": Kind(8, 8, 128),
    "mxfp8": Kind(8, 8, 32),
    "nvfp4": Kind(4, 8, 16),
    "mxfp4": Kind(4, 8, 32),
}
_CASTS = dict(
    zip(
        KINDS,
        (Cast.FP8, Cast.FP8_POWER_OF_TWO, Cast.FP8_UE8M0, Cast.MXFP8, Cast.NVFP4, Cast.MXFP4),
        strict=True,
    )
)
_LAYOUTS = {"rows": ScaleLayout.ROWS, "columns": ScaleLayout.COLUMNS, "tiles": ScaleLayout.TILES}


class ScalesAndPayload(NamedTuple):
    """The cast and the tensors beside a dispatch's rows. `scales` and `payload` are outputs."""

    cast: Cast | None
    scales: Tensor | None
    layout: ScaleLayout
    global_scale: Tensor | None = None
    sent_scales: Tensor | None = None
    sent_payload: Tensor | None = None
    payload: Tensor | None = None


class FormatOptions(NamedTuple):
    """The arguments of `Group.dispatch` with these names. An operator takes them in this order."""

    cast: str | None = None
    scales: Tensor | None = None
    global_scale: Tensor | None = None
    scale_layout: str = "rows"
    payload: Tensor | None = None

    def problem(self, x: Tensor) -> str | None:
        """Why these arguments do not go with each other or with `x`, if that is so."""
        cast, scales, global_scale, layout, payload = self
        if not (cast is None or (isinstance(cast, str) and cast in KINDS)):
            return f"cast: {cast!r} is none of {', '.join(KINDS)}"
        if layout not in ("rows", "columns", "tiles"):
            return f"scale_layout: {layout!r} is none of rows, columns, tiles"
        for name, tensor in (("scales", scales), ("payload", payload)):
            if not (tensor is None or (isinstance(tensor, Tensor) and tensor.dim() == 2)):
                return f"{name}: it must be a tensor of two dimensions"
        if cast is not None and scales is not None:
            return "scales: they are for rows that are cast already, and cast is given too"
        if global_scale is not None and not (cast == "nvfp4" and isinstance(global_scale, Tensor)):
            return 'global_scale: it must be a tensor, and needs cast="nvfp4"'
        if cast is None and scales is None:
            return None if layout == "rows" else "scale_layout: it needs cast or scales"
        if x.requires_grad and torch.is_grad_enabled():
            return "x: quantised rows have no gradient, so detach it or use torch.no_grad()"
        return None

    def allocate(
        self, allocate: Allocate, x: Tensor, outer: tuple[int, ...]
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The rows, scales and payload. `outer` is `(rows,)`, or `(experts, capacity)`."""

        def by_rows(outer: tuple[int, ...], columns: int, dtype: torch.dtype) -> Tensor:
            strides = (outer[-1] * columns, columns, 1)[-len(outer) - 1 :]
            return allocate((*outer, columns), strides, dtype)

        hidden, rows, scales, payload = x.shape[1], outer[-1], None, None
        columns, dtype, words, scale_type = hidden, x.dtype, None, torch.int32
        if self.cast is not None:
            value_bits, scale_bits, block = KINDS[self.cast]
            columns, words = -(-hidden * value_bits // 8), -(-hidden // (32 * block // scale_bits))
            dtype = torch.float8_e4m3fn if value_bits == 8 else torch.uint8
            scale_type = torch.float32 if scale_bits == 32 else torch.int32
        elif self.scales is not None:
            words, scale_type = self.scales.shape[1], self.scales.dtype
        if words is not None and self.scale_layout == "columns":
            # TMA needs each column of a matrix to begin on a multiple of 16 bytes.
            strides = (1, _align(rows, 4)) if len(outer) == 1 else (rows * words, 1, rows)
            scales = allocate((*outer, words), strides, scale_type)
        elif words is not None:
            padded = _align(rows, TILE_ROWS) if self.scale_layout == "tiles" else rows
            scales = by_rows((*outer[:-1], padded), words, scale_type)
        if self.payload is not None:
            payload = by_rows(outer, self.payload.shape[1], self.payload.dtype)
        return by_rows(outer, columns, dtype), scales, payload

    def with_outputs(self, scales: Tensor | None, payload: Tensor | None) -> ScalesAndPayload:
        """What the extension takes, given the outputs that `allocate` has made."""
        factor = self.global_scale
        return ScalesAndPayload(
            None if self.cast is None else _CASTS[self.cast],
            scales,
            _LAYOUTS[self.scale_layout],
            None if factor is None else factor.reshape(-1),
            self.scales,
            dense(self.payload),
            payload,
        )


def _align(rows: int, multiple: int) -> int:
    return (rows + multiple - 1) // multiple * multiple
