"""Matmuls of rows that are sorted by expert. `ends` has the row after each expert's last.

No grid depends on `ends`, so the host never waits for the router. Sizes are given in vectors of 8 elements.
Each expert's matrix is dense, and begins `matrix_vectors` after that of the expert before.
"""

import triton
import triton.language as tl
from tiles import load_tile, store_tile

TILE = tl.constexpr(128)
STEP = tl.constexpr(32)
MOST_EXPERTS = tl.constexpr(1024)


@triton.jit
def grouped_matmul(
    rows: tl.tensor,
    matrices: tl.tensor,
    ends: tl.tensor,
    output: tl.tensor,
    experts: tl.tensor,
    input_vectors: tl.tensor,
    output_vectors: tl.tensor,
    matrix_vectors: tl.tensor,
    IS_TRANSPOSED: tl.constexpr,
) -> None:
    """One program computes one tile of one expert's output, and those past the last tile do nothing.

    A matrix has the shape [inputs, outputs], or [outputs, inputs] if it is transposed. Neighbouring programs
    take the same rows, which therefore come from the L2 cache.
    """
    inputs, outputs = input_vectors * 8, output_vectors * 8
    row_tile, column_tile = (
        tl.program_id(0) // tl.cdiv(outputs, TILE),
        tl.program_id(0) % tl.cdiv(outputs, TILE),
    )
    each = tl.arange(0, MOST_EXPERTS)
    all_ends = tl.load(ends + each, mask=each < experts, other=0)
    all_starts = tl.load(ends + each - 1, mask=(each > 0) & (each < experts), other=0)
    tiles = tl.cdiv(all_ends - all_starts, TILE)
    is_before = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(is_before.to(tl.int32))

    if expert < experts:
        start, end = tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)
        row = start + (row_tile - tl.sum(tl.where(is_before, tiles, 0))) * TILE + tl.arange(0, TILE)
        column = column_tile * TILE + tl.arange(0, TILE)
        matrix = matrices + expert.to(tl.int64) * matrix_vectors * 8
        result = tl.zeros([TILE, TILE], tl.float32)
        for first in range(0, inputs, STEP):
            inner = first + tl.arange(0, STEP)
            left = load_tile(rows, row, end, inputs, inner, inputs)
            if IS_TRANSPOSED:
                right = tl.trans(load_tile(matrix, column, outputs, inputs, inner, inputs))
            else:
                right = load_tile(matrix, inner, inputs, outputs, column, outputs)
            result = tl.dot(left, right, result)
        store_tile(output, row, end, outputs, column, outputs, result)


@triton.jit
def grouped_outer_products(
    left: tl.tensor,
    right: tl.tensor,
    ends: tl.tensor,
    sums: tl.tensor,
    left_vectors: tl.tensor,
    right_vectors: tl.tensor,
    matrix_vectors: tl.tensor,
) -> None:
    """One program adds one tile of `left.T @ right`, over one expert's rows, to that expert's fp32 sum."""
    height, width, expert = left_vectors * 8, right_vectors * 8, tl.program_id(1)
    row = tl.program_id(0) // tl.cdiv(width, TILE) * TILE + tl.arange(0, TILE)
    column = tl.program_id(0) % tl.cdiv(width, TILE) * TILE + tl.arange(0, TILE)
    start, end = tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)

    if start < end:
        matrix = sums + expert.to(tl.int64) * matrix_vectors * 8
        result = tl.zeros([TILE, TILE], tl.float32)
        for first in range(start, end, STEP):
            inner = first + tl.arange(0, STEP)
            of_left = load_tile(left, inner, end, height, row, height)
            result = tl.dot(tl.trans(of_left), load_tile(right, inner, end, width, column, width), result)
        result += load_tile(matrix, row, height, width, column, width)
        store_tile(matrix, row, height, width, column, width, result)
