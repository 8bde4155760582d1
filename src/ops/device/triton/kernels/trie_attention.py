"""Attention over a trie, forward and backward, as in FlashAttention-2. It reads shared prefixes in place.

A span is six numbers: a range of queries, a range of keys that they attend to, and for each of the two ranges
the number that turns a row into a position in its sequence. A block is four: the range of rows that one
program takes, and the range of the spans that those rows are part of. The backward pass is one kernel for the
queries and one for the keys, so no sum is atomic and every result is the same from run to run.

A head has `8 * head_vectors` elements, and `group` query heads share a key head. A `soft_cap` of 0 is none.
With a `selection_width`, each query has so many bytes of `selection`, with a bit for each `selection_step`
positions, and attends only to those whose bit is set.
"""

import triton
import triton.language as tl
from tiles import load_tile, store_tile

# The running maximum starts here and not at minus infinity, which a masked tile would turn into NaN.
LOWEST_SCORE = tl.constexpr(-1e30)


@triton.jit
def load_block(blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    block = blocks + 4 * tl.program_id(0)
    return tl.load(block), tl.load(block + 1), tl.load(block + 2), tl.load(block + 3)


@triton.jit
def keys_of_span(
    span: tl.tensor, first_query: tl.tensor, end_query: tl.tensor, window: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the range of the span's keys that any of these queries sees, and the span's two shifts."""
    query_shift, key_shift = tl.load(span + 4), tl.load(span + 5)
    start = tl.maximum(tl.load(span + 2), first_query + query_shift - key_shift - window + 1)
    return start, tl.minimum(tl.load(span + 3), end_query + query_shift - key_shift), query_shift, key_shift


@triton.jit
def masked_scores(
    products: tl.tensor,
    is_inside: tl.tensor,
    query_row: tl.tensor,
    query_position: tl.tensor,
    key_position: tl.tensor,
    selection: tl.tensor,
    selection_width: tl.tensor,
    selection_step: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the scores, and their derivatives with respect to `products`."""
    scores = products * scale
    slopes = tl.zeros_like(scores) + scale
    if soft_cap > 0:
        tanh = 2 * tl.sigmoid(scores * (2 / soft_cap)) - 1
        scores, slopes = soft_cap * tanh, scale * (1 - tanh * tanh)
    is_seen = is_inside & (key_position <= query_position) & (key_position > query_position - window)
    if selection_width > 0:
        bit = key_position // selection_step
        byte = tl.load(selection + query_row.to(tl.int64) * selection_width + bit // 8, mask=is_seen, other=0)
        is_seen = (byte.to(tl.int32) >> (bit & 7)) & 1 != 0
    return tl.where(is_seen, scores, float("-inf")), slopes


@triton.jit
def trie_attention(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    selection: tl.tensor,
    blocks: tl.tensor,
    spans: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    has_sinks: tl.tensor,
    group: tl.tensor,
    head_vectors: tl.tensor,
    window: tl.tensor,
    selection_width: tl.tensor,
    selection_step: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program takes one head of a block of up to `ROWS` queries, and `STEP` keys at a time."""
    head, heads, head_dim = tl.program_id(1), tl.num_programs(1), head_vectors * 8
    key_start, key_width = head // group * head_dim, heads // group * head_dim
    first_query, end_query, first_span, end_span = load_block(blocks)
    row, column = first_query + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    queries = load_tile(query + head * head_dim, row, end_query, heads * head_dim, column, head_dim)

    # A sink is a first key that has no value.
    largest = tl.zeros([ROWS], tl.float32) + tl.load(sinks + head, mask=has_sinks != 0, other=LOWEST_SCORE)
    total = tl.zeros([ROWS], tl.float32) + has_sinks
    result = tl.zeros([ROWS, COLUMNS], tl.float32)
    for span in range(first_span, end_span):
        start, end, query_shift, key_shift = keys_of_span(spans + 6 * span, first_query, end_query, window)
        for first in range(start, end, STEP):
            key = first + tl.arange(0, STEP)
            key_tile = load_tile(keys + key_start, key, end, key_width, column, head_dim)
            scores, _slopes = masked_scores(
                tl.dot(queries, tl.trans(key_tile)),
                (row < end_query)[:, None] & (key < end)[None, :],
                row[:, None],
                row[:, None] + query_shift,
                key[None, :] + key_shift,
                selection,
                selection_width,
                selection_step,
                window,
                scale,
                soft_cap,
            )
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            weights, shrink = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
            value_tile = load_tile(values + key_start, key, end, key_width, column, head_dim)
            result = tl.dot(weights.to(value_tile.dtype), value_tile, result * shrink[:, None])
            total, largest = total * shrink + tl.sum(weights, 1), new_largest

    total = tl.where(row < end_query, total, 1.0)
    result /= total[:, None]
    store_tile(output + head * head_dim, row, end_query, heads * head_dim, column, head_dim, result)
    tl.store(log_sums + row.to(tl.int64) * heads + head, largest + tl.log(total), mask=row < end_query)


@triton.jit
def query_gradients(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    selection: tl.tensor,
    blocks: tl.tensor,
    spans: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    grad_output: tl.tensor,
    grad_query: tl.tensor,
    projections: tl.tensor,
    group: tl.tensor,
    head_vectors: tl.tensor,
    window: tl.tensor,
    selection_width: tl.tensor,
    selection_step: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The programs are those of the forward pass. `projections` gets each `dot(output, grad_output)`."""
    head, heads, head_dim = tl.program_id(1), tl.num_programs(1), head_vectors * 8
    key_start, key_width, width = head // group * head_dim, heads // group * head_dim, heads * head_dim
    first_query, end_query, first_span, end_span = load_block(blocks)
    row, column = first_query + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    cell = row.to(tl.int64) * heads + head
    of_output = load_tile(grad_output + head * head_dim, row, end_query, width, column, head_dim)
    outputs = load_tile(output + head * head_dim, row, end_query, width, column, head_dim)
    projection = tl.sum(outputs.to(tl.float32) * of_output, 1)
    tl.store(projections + cell, projection, mask=row < end_query)
    log_sum = tl.load(log_sums + cell, mask=row < end_query, other=0.0)
    queries = load_tile(query + head * head_dim, row, end_query, width, column, head_dim)

    result = tl.zeros([ROWS, COLUMNS], tl.float32)
    for span in range(first_span, end_span):
        start, end, query_shift, key_shift = keys_of_span(spans + 6 * span, first_query, end_query, window)
        for first in range(start, end, STEP):
            key = first + tl.arange(0, STEP)
            key_tile = load_tile(keys + key_start, key, end, key_width, column, head_dim)
            value_tile = load_tile(values + key_start, key, end, key_width, column, head_dim)
            scores, slopes = masked_scores(
                tl.dot(queries, tl.trans(key_tile)),
                (row < end_query)[:, None] & (key < end)[None, :],
                row[:, None],
                row[:, None] + query_shift,
                key[None, :] + key_shift,
                selection,
                selection_width,
                selection_step,
                window,
                scale,
                soft_cap,
            )
            of_weights = tl.dot(of_output, tl.trans(value_tile)) - projection[:, None]
            of_products = tl.exp(scores - log_sum[:, None]) * of_weights * slopes
            result = tl.dot(of_products.to(key_tile.dtype), key_tile, result)
    store_tile(grad_query + head * head_dim, row, end_query, width, column, head_dim, result)


@triton.jit
def key_gradients(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    selection: tl.tensor,
    blocks: tl.tensor,
    spans: tl.tensor,
    projections: tl.tensor,
    log_sums: tl.tensor,
    grad_output: tl.tensor,
    grad_keys: tl.tensor,
    grad_values: tl.tensor,
    group: tl.tensor,
    head_vectors: tl.tensor,
    window: tl.tensor,
    selection_width: tl.tensor,
    selection_step: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program takes one key head of a block of up to `ROWS` keys, and `STEP` queries at a time."""
    key_head, heads, head_dim = tl.program_id(1), tl.num_programs(1) * group, head_vectors * 8
    key_start, key_width, width = key_head * head_dim, tl.num_programs(1) * head_dim, heads * head_dim
    first_key, end_key, first_span, end_span = load_block(blocks)
    key, column = first_key + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    key_tile = load_tile(keys + key_start, key, end_key, key_width, column, head_dim)
    value_tile = load_tile(values + key_start, key, end_key, key_width, column, head_dim)

    of_keys, of_values = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for index in range(first_span, end_span):
        span = spans + 6 * index
        # A branch sees only the keys before the token at which it leaves their segment.
        seen_start, seen_end = (
            tl.maximum(first_key, tl.load(span + 2)),
            tl.minimum(end_key, tl.load(span + 3)),
        )
        query_shift, key_shift = tl.load(span + 4), tl.load(span + 5)
        start = tl.maximum(tl.load(span), seen_start + key_shift - query_shift)
        end = tl.minimum(tl.load(span + 1), seen_end - 1 + key_shift - query_shift + window)
        steps = tl.where(seen_start < seen_end, tl.cdiv(tl.maximum(end - start, 0), STEP), 0)
        for step in range(steps * group):
            head, row = key_head * group + step % group, start + step // group * STEP + tl.arange(0, STEP)
            cell = row.to(tl.int64) * heads + head
            queries = load_tile(query + head * head_dim, row, end, width, column, head_dim)
            of_output = load_tile(grad_output + head * head_dim, row, end, width, column, head_dim)
            scores, slopes = masked_scores(
                tl.dot(key_tile, tl.trans(queries)),
                ((key >= seen_start) & (key < seen_end))[:, None] & (row < end)[None, :],
                row[None, :],
                row[None, :] + query_shift,
                key[:, None] + key_shift,
                selection,
                selection_width,
                selection_step,
                window,
                scale,
                soft_cap,
            )
            weights = tl.exp(scores - tl.load(log_sums + cell, mask=row < end, other=0.0)[None, :])
            of_values = tl.dot(weights.to(queries.dtype), of_output, of_values)
            projection = tl.load(projections + cell, mask=row < end, other=0.0)
            of_weights = tl.dot(value_tile, tl.trans(of_output)) - projection[None, :]
            of_keys = tl.dot((weights * of_weights * slopes).to(queries.dtype), queries, of_keys)
    store_tile(grad_keys + key_start, key, end_key, key_width, column, head_dim, of_keys)
    store_tile(grad_values + key_start, key, end_key, key_width, column, head_dim, of_values)
