"""Loads and stores of a tile of a matrix, which the kernels share."""

import triton
import triton.language as tl


@triton.jit
def load_tile(
    start: tl.tensor, row: tl.tensor, end: tl.tensor, stride: tl.tensor, column: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Rows from `end` on and columns from `width` on are zeros."""
    is_inside = (row < end)[:, None] & (column < width)[None, :]
    return tl.load(start + row[:, None].to(tl.int64) * stride + column[None, :], mask=is_inside, other=0.0)


@triton.jit
def store_tile(
    start: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    stride: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    tile: tl.tensor,
) -> None:
    is_inside = (row < end)[:, None] & (column < width)[None, :]
    tl.store(start + row[:, None].to(tl.int64) * stride + column[None, :], tile, mask=is_inside)
