"""The gated delta rule over a trie, in chunks of 64 tokens. Mamba-2 is its case that erases nothing.

With `g` the log of the decay since a chunk's start, a chunk that begins with the state `S`

    writes    U = (I + A)^-1 beta (V - exp(g) K S), where A = beta tril(K K' exp(g - g'), -1)
    outputs   O = exp(g) Q S + tril(Q K' exp(g - g')) U
    ends with exp(g[-1]) S + (exp(g[-1] - g) K)' U

and Mamba-2 writes `U = beta V`. Only `chunk_states` and its backward go from chunk to chunk, each program
along one run of the trie. The other kernels take all chunks of a pack at once.

Queries, keys and values are column ranges of one matrix with `8 * row_vectors` columns. A key head has
`8 * key_vectors` elements, up to 128. `../delta_rule.rs` describes the tables of chunks and of runs.
"""

import triton
import triton.language as tl
from tiles import load_tile, store_tile

CHUNK = tl.constexpr(64)
KEY_COLUMNS = tl.constexpr(128)
# The kernels that go from chunk to chunk take few value columns each, so that one sequence fills a GPU.
RUN_COLUMNS = tl.constexpr(32)
VALUE_COLUMNS = tl.constexpr(64)
RUN_FIELDS = tl.constexpr(8)
EPSILON = tl.constexpr(1e-6)


@triton.jit
def load_factors(
    factors: tl.tensor, token: tl.tensor, end: tl.tensor, heads: tl.tensor, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns what `chunk_factors` has stored for a chunk's tokens, and then the last token's `g`."""
    place = factors + (token.to(tl.int64) * heads + head) * 4
    return (
        tl.load(place, mask=token < end, other=0.0),
        tl.load(place + 1, mask=token < end, other=0.0),
        tl.load(place + 2, mask=token < end, other=0.0),
        tl.load(place + 3, mask=token < end, other=0.0),
        tl.load(factors + ((end - 1).to(tl.int64) * heads + head) * 4),
    )


@triton.jit
def decay_between(log_decay: tl.tensor) -> tl.tensor:
    """Returns `tril(exp(g - g'))`. The minimum keeps the rows of padding finite."""
    index = tl.arange(0, CHUNK)
    decay = tl.exp(tl.minimum(log_decay[:, None] - log_decay[None, :], 0.0))
    return tl.where(index[:, None] >= index[None, :], decay, 0.0)


@triton.jit
def inverse_norms(rows: tl.tensor) -> tl.tensor:
    wide = rows.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1) + EPSILON)


@triton.jit
def chunk_factors(
    query: tl.tensor,
    key: tl.tensor,
    log_decays: tl.tensor,
    betas: tl.tensor,
    chunks: tl.tensor,
    factors: tl.tensor,
    inverses: tl.tensor,
    row_vectors: tl.tensor,
    key_vectors: tl.tensor,
    group: tl.tensor,
    erases: tl.tensor,
) -> None:
    """One program takes one value head of one chunk, and `group` value heads share a key head.

    `factors` gets four numbers for each token and head: `g`, beta, and the factors that normalise the query
    and the key. If the rule erases, `inverses` gets each token's row of `(I + A)^-1`.
    """
    head, heads, key_dim = tl.program_id(1), tl.num_programs(1), key_vectors * 8
    index, key_column = tl.arange(0, CHUNK), tl.arange(0, KEY_COLUMNS)
    token, end = tl.load(chunks + 2 * tl.program_id(0)) + index, tl.load(chunks + 2 * tl.program_id(0) + 1)
    cell = token.to(tl.int64) * heads + head
    log_decay = tl.cumsum(tl.load(log_decays + cell, mask=token < end, other=0.0), 0)
    beta = tl.load(betas + cell, mask=token < end, other=0.0)
    query_scale, key_scale = tl.full([CHUNK], 1.0, tl.float32), tl.full([CHUNK], 1.0, tl.float32)

    if erases != 0:
        queries = load_tile(query + head // group * key_dim, token, end, row_vectors * 8, key_column, key_dim)
        keys = load_tile(key + head // group * key_dim, token, end, row_vectors * 8, key_column, key_dim)
        query_scale = inverse_norms(queries) * tl.rsqrt(key_dim * 1.0)
        key_scale = inverse_norms(keys)
        system = tl.dot(keys, tl.trans(keys)) * (beta * key_scale)[:, None] * key_scale[None, :]
        system *= decay_between(log_decay)

        # Each round joins the inverses of two diagonal blocks into that of a block of twice their size.
        # A power series would need fewer matmuls, but it overflows where a chunk's keys are alike.
        differing = index[:, None] ^ index[None, :]
        inverse = tl.where(differing == 0, 1.0, tl.where(differing == 1, -system, 0.0))
        for level in range(1, 6):
            below = tl.where(differing >> level == 1, system, 0.0)
            inverse -= tl.dot(inverse, tl.dot(below, inverse))
        store_tile(inverses + head * CHUNK, token, end, heads * CHUNK, index, CHUNK, inverse)

    tl.store(factors + cell * 4, log_decay, mask=token < end)
    tl.store(factors + cell * 4 + 1, beta, mask=token < end)
    tl.store(factors + cell * 4 + 2, query_scale, mask=token < end)
    tl.store(factors + cell * 4 + 3, key_scale, mask=token < end)


@triton.jit
def chunk_states(
    key: tl.tensor,
    value: tl.tensor,
    factors: tl.tensor,
    inverses: tl.tensor,
    runs: tl.tensor,
    written: tl.tensor,
    states: tl.tensor,
    run_states: tl.tensor,
    first_run: tl.tensor,
    row_vectors: tl.tensor,
    key_vectors: tl.tensor,
    value_vectors: tl.tensor,
    group: tl.tensor,
    ERASES: tl.constexpr,
) -> None:
    """One program takes 32 value columns of one head along one run.

    `written` gets `U`, and `states` each chunk's initial state. `run_states` has the fp32 states that runs
    begin and end with.
    """
    key_dim, value_dim, stride = key_vectors * 8, value_vectors * 8, row_vectors * 8
    parts = tl.cdiv(value_dim, RUN_COLUMNS)
    head, heads = tl.program_id(1) // parts, tl.num_programs(1) // parts
    column = tl.program_id(1) % parts * RUN_COLUMNS + tl.arange(0, RUN_COLUMNS)
    index, key_column = tl.arange(0, CHUNK), tl.arange(0, KEY_COLUMNS)
    run = runs + (first_run + tl.program_id(0)) * RUN_FIELDS
    run_start, run_end, first_chunk = tl.load(run), tl.load(run + 1), tl.load(run + 2).to(tl.int64)
    initial, final = tl.load(run + 3).to(tl.int64), tl.load(run + 4).to(tl.int64)
    state_len = key_dim * value_dim

    state = tl.zeros([KEY_COLUMNS, RUN_COLUMNS], tl.float32)
    if initial >= 0:
        before = run_states + (initial * heads + head) * state_len
        state = load_tile(before, key_column, key_dim, value_dim, column, value_dim)

    for chunk in range(tl.cdiv(run_end - run_start, CHUNK)):
        token, end = run_start + chunk * CHUNK + index, tl.minimum(run_end, run_start + (chunk + 1) * CHUNK)
        log_decay, beta, _query_scale, key_scale, last = load_factors(factors, token, end, heads, head)
        keys = load_tile(key + head // group * key_dim, token, end, stride, key_column, key_dim)
        new = load_tile(value + head * value_dim, token, end, stride, column, value_dim).to(tl.float32)
        rounded = state.to(keys.dtype)
        own_state = states + ((first_chunk + chunk) * heads + head) * state_len
        store_tile(own_state, key_column, key_dim, value_dim, column, value_dim, rounded)

        if ERASES:
            new -= tl.dot(keys, rounded) * (key_scale * tl.exp(log_decay))[:, None]
            inverse = load_tile(inverses + head * CHUNK, token, end, heads * CHUNK, index, CHUNK)
            new = tl.dot(inverse, (new * beta[:, None]).to(keys.dtype))
        else:
            new *= beta[:, None]
        store_tile(written + head * value_dim, token, end, heads * value_dim, column, value_dim, new)
        remaining = (new * (key_scale * tl.exp(last - log_decay))[:, None]).to(keys.dtype)
        state = tl.dot(tl.trans(keys), remaining, state * tl.exp(last))

    if final >= 0:
        after = run_states + (final * heads + head) * state_len
        store_tile(after, key_column, key_dim, value_dim, column, value_dim, state)


@triton.jit
def chunk_outputs(
    query: tl.tensor,
    key: tl.tensor,
    rows: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    chunks: tl.tensor,
    output: tl.tensor,
    row_vectors: tl.tensor,
    key_vectors: tl.tensor,
    value_vectors: tl.tensor,
    group: tl.tensor,
    IS_BACKWARD: tl.constexpr,
) -> None:
    """One program takes one value head of one chunk, and computes `O` from the `rows` of `U`.

    In the backward pass it reads no states, and turns the gradient of `O` into its share of that of `U`.
    """
    key_dim, value_dim, stride = key_vectors * 8, value_vectors * 8, row_vectors * 8
    chunk, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    token, end = tl.load(chunks + 2 * chunk) + tl.arange(0, CHUNK), tl.load(chunks + 2 * chunk + 1)
    key_column = tl.arange(0, KEY_COLUMNS)
    log_decay, _beta, query_scale, key_scale, _last = load_factors(factors, token, end, heads, head)
    queries = load_tile(query + head // group * key_dim, token, end, stride, key_column, key_dim)
    keys = load_tile(key + head // group * key_dim, token, end, stride, key_column, key_dim)
    scores = tl.dot(queries, tl.trans(keys)) * query_scale[:, None] * key_scale[None, :]
    scores = (scores * decay_between(log_decay)).to(keys.dtype)

    for first in range(0, value_dim, VALUE_COLUMNS):
        column = first + tl.arange(0, VALUE_COLUMNS)
        tile = load_tile(rows + head * value_dim, token, end, heads * value_dim, column, value_dim)
        if IS_BACKWARD:
            result = tl.dot(tl.trans(scores), tile)
        else:
            own_state = states + (chunk * heads + head) * key_dim * value_dim
            state = load_tile(own_state, key_column, key_dim, value_dim, column, value_dim)
            result = tl.dot(scores, tile, tl.dot(queries, state) * (query_scale * tl.exp(log_decay))[:, None])
        store_tile(output + head * value_dim, token, end, heads * value_dim, column, value_dim, result)


@triton.jit
def chunk_states_backward(
    query: tl.tensor,
    key: tl.tensor,
    factors: tl.tensor,
    inverses: tl.tensor,
    grad_output: tl.tensor,
    grad_written: tl.tensor,
    runs: tl.tensor,
    grad_solved: tl.tensor,
    grad_states: tl.tensor,
    grad_run_states: tl.tensor,
    first_run: tl.tensor,
    row_vectors: tl.tensor,
    key_vectors: tl.tensor,
    value_vectors: tl.tensor,
    group: tl.tensor,
    ERASES: tl.constexpr,
) -> None:
    """One program goes back along one run, from the sum of its children's `grad_run_states` to its own.

    `grad_states` gets the gradient of each chunk's final state, and `grad_solved` that of `(I + A) U`.
    """
    key_dim, value_dim, stride = key_vectors * 8, value_vectors * 8, row_vectors * 8
    parts = tl.cdiv(value_dim, RUN_COLUMNS)
    head, heads = tl.program_id(1) // parts, tl.num_programs(1) // parts
    column = tl.program_id(1) % parts * RUN_COLUMNS + tl.arange(0, RUN_COLUMNS)
    index, key_column = tl.arange(0, CHUNK), tl.arange(0, KEY_COLUMNS)
    run = runs + (first_run + tl.program_id(0)) * RUN_FIELDS
    run_start, run_end, first_chunk = tl.load(run), tl.load(run + 1), tl.load(run + 2).to(tl.int64)
    state_len, width = key_dim * value_dim, heads * value_dim

    gradient = tl.zeros([KEY_COLUMNS, RUN_COLUMNS], tl.float32)
    for child in range(tl.load(run + 6), tl.load(run + 7)):
        of_child = grad_run_states + (child * heads.to(tl.int64) + head) * state_len
        gradient += load_tile(of_child, key_column, key_dim, value_dim, column, value_dim)

    count = tl.cdiv(run_end - run_start, CHUNK)
    for done in range(count):
        chunk = count - 1 - done
        token, end = run_start + chunk * CHUNK + index, tl.minimum(run_end, run_start + (chunk + 1) * CHUNK)
        log_decay, beta, query_scale, key_scale, last = load_factors(factors, token, end, heads, head)
        queries = load_tile(query + head // group * key_dim, token, end, stride, key_column, key_dim)
        keys = load_tile(key + head // group * key_dim, token, end, stride, key_column, key_dim)
        rounded = gradient.to(keys.dtype)
        own_state = grad_states + ((first_chunk + chunk) * heads + head) * state_len
        store_tile(own_state, key_column, key_dim, value_dim, column, value_dim, rounded)

        solved = tl.dot(keys, rounded) * (key_scale * tl.exp(last - log_decay))[:, None]
        solved += load_tile(grad_written + head * value_dim, token, end, width, column, value_dim)
        read = load_tile(grad_output + head * value_dim, token, end, width, column, value_dim)
        read = (read * (query_scale * tl.exp(log_decay))[:, None]).to(keys.dtype)
        gradient = tl.dot(tl.trans(queries), read, gradient * tl.exp(last))
        if ERASES:
            inverse = load_tile(inverses + head * CHUNK, token, end, heads * CHUNK, index, CHUNK)
            solved = tl.dot(tl.trans(inverse), solved.to(keys.dtype))
            erased = (solved * (-beta * key_scale * tl.exp(log_decay))[:, None]).to(keys.dtype)
            gradient = tl.dot(tl.trans(keys), erased, gradient)
        store_tile(grad_solved + head * value_dim, token, end, width, column, value_dim, solved)

    slot = tl.load(run + 5).to(tl.int64)
    if slot >= 0:
        own = grad_run_states + (slot * heads + head) * state_len
        store_tile(own, key_column, key_dim, value_dim, column, value_dim, gradient)


@triton.jit
def chunk_value_gradients(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    factors: tl.tensor,
    written: tl.tensor,
    states: tl.tensor,
    grad_output: tl.tensor,
    grad_solved: tl.tensor,
    grad_states: tl.tensor,
    chunks: tl.tensor,
    grad_value: tl.tensor,
    grad_products: tl.tensor,
    grad_log_decays: tl.tensor,
    grad_betas: tl.tensor,
    row_vectors: tl.tensor,
    key_vectors: tl.tensor,
    value_vectors: tl.tensor,
    group: tl.tensor,
    ERASES: tl.constexpr,
) -> None:
    """One program takes one value head of one chunk.

    `grad_products` gets each token's rows of the gradients of `Q K'` and of `K K'`, side by side, for the
    queries and keys as they were before their normalisation.
    """
    key_dim, value_dim, stride = key_vectors * 8, value_vectors * 8, row_vectors * 8
    chunk, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    index, key_column = tl.arange(0, CHUNK), tl.arange(0, KEY_COLUMNS)
    token, end = tl.load(chunks + 2 * chunk) + index, tl.load(chunks + 2 * chunk + 1)
    start, width, own_state = (
        head * value_dim,
        heads * value_dim,
        (chunk * heads + head) * key_dim * value_dim,
    )
    queries = load_tile(query + head // group * key_dim, token, end, stride, key_column, key_dim)
    keys = load_tile(key + head // group * key_dim, token, end, stride, key_column, key_dim)
    log_decay, beta, query_scale, key_scale, last = load_factors(factors, token, end, heads, head)

    of_decay, of_beta = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    of_last = tl.zeros([1], tl.float32)
    for first in range(0, value_dim, RUN_COLUMNS):
        column = first + tl.arange(0, RUN_COLUMNS)
        state = load_tile(states + own_state, key_column, key_dim, value_dim, column, value_dim)
        of_state = load_tile(grad_states + own_state, key_column, key_dim, value_dim, column, value_dim)
        new = load_tile(written + start, token, end, width, column, value_dim)
        of_output = load_tile(grad_output + start, token, end, width, column, value_dim)
        solved = load_tile(grad_solved + start, token, end, width, column, value_dim)
        values = load_tile(value + start, token, end, stride, column, value_dim)
        store_tile(grad_value + start, token, end, stride, column, value_dim, solved * beta[:, None])

        remaining = tl.sum(tl.dot(keys, of_state) * new, 1) * key_scale * tl.exp(last - log_decay)
        of_decay += (
            tl.sum(tl.dot(queries, state) * of_output, 1) * query_scale * tl.exp(log_decay) - remaining
        )
        of_last += tl.sum(remaining) + tl.exp(last) * tl.sum(state.to(tl.float32) * of_state)
        of_beta += tl.sum(values.to(tl.float32) * solved, 1)
        if ERASES:
            erased = tl.sum(tl.dot(keys, state) * solved, 1) * key_scale * tl.exp(log_decay)
            of_beta -= erased
            of_decay -= beta * erased

    # The two products take turns, since both at once would spill registers.
    for is_system in tl.static_range(1 + ERASES):
        gradient = tl.zeros([CHUNK, CHUNK], tl.float32)
        for first in range(0, value_dim, VALUE_COLUMNS):
            wide = first + tl.arange(0, VALUE_COLUMNS)
            left = load_tile(
                (grad_solved if is_system else grad_output) + start, token, end, width, wide, value_dim
            )
            right = load_tile(written + start, token, end, width, wide, value_dim)
            gradient = tl.dot(left, tl.trans(right), gradient)
        gradient *= decay_between(log_decay) * key_scale[None, :]
        if is_system:
            gradient *= tl.where(index[:, None] > index[None, :], -key_scale[:, None], 0.0)
            of_between = gradient * tl.dot(keys, tl.trans(keys))
            of_beta += tl.sum(of_between, 1)
            gradient, of_between = gradient * beta[:, None], of_between * beta[:, None]
        else:
            gradient *= query_scale[:, None]
            of_between = gradient * tl.dot(queries, tl.trans(keys))
        place = grad_products + (head * 2 + is_system) * CHUNK
        store_tile(place, token, end, heads * 2 * CHUNK, index, CHUNK, gradient)
        of_decay += tl.sum(of_between, 1) - tl.sum(of_between, 0)

    # A token's decay enters `g` of all later tokens, and that of the last.
    cell = token.to(tl.int64) * heads + head
    tl.store(grad_log_decays + cell, tl.cumsum(of_decay, 0, reverse=True) + of_last, mask=token < end)
    tl.store(grad_betas + cell, of_beta, mask=token < end)


@triton.jit
def chunk_key_gradients(
    query: tl.tensor,
    key: tl.tensor,
    factors: tl.tensor,
    written: tl.tensor,
    states: tl.tensor,
    grad_output: tl.tensor,
    grad_solved: tl.tensor,
    grad_states: tl.tensor,
    grad_products: tl.tensor,
    chunks: tl.tensor,
    grad_query: tl.tensor,
    grad_key: tl.tensor,
    row_vectors: tl.tensor,
    key_vectors: tl.tensor,
    value_vectors: tl.tensor,
    group: tl.tensor,
    ERASES: tl.constexpr,
) -> None:
    """One program takes one key head of one chunk, and adds up what its value heads give it.

    The queries and the keys take turns, since the registers hold only one of the two sums.
    """
    key_dim, value_dim, stride = key_vectors * 8, value_vectors * 8, row_vectors * 8
    chunk, key_head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1) * group
    index, key_column = tl.arange(0, CHUNK), tl.arange(0, KEY_COLUMNS)
    token, end = tl.load(chunks + 2 * chunk) + index, tl.load(chunks + 2 * chunk + 1)
    width, parts = heads * value_dim, tl.cdiv(value_dim, RUN_COLUMNS)

    of_scores, of_system = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for head in range(key_head * group, (key_head + 1) * group):
        products = grad_products + head * 2 * CHUNK
        of_scores += load_tile(products, token, end, heads * 2 * CHUNK, index, CHUNK)
        if ERASES:
            of_system += load_tile(products + CHUNK, token, end, heads * 2 * CHUNK, index, CHUNK)
    queries = load_tile(query + key_head * key_dim, token, end, stride, key_column, key_dim)
    keys = load_tile(key + key_head * key_dim, token, end, stride, key_column, key_dim)
    of_scores, of_system = of_scores.to(keys.dtype), (of_system + tl.trans(of_system)).to(keys.dtype)

    for of_keys in tl.static_range(2):
        gradient = tl.dot(tl.trans(of_scores), queries) if of_keys else tl.dot(of_scores, keys)
        if of_keys and ERASES:
            gradient = tl.dot(of_system, keys, gradient)
        for step in range(group * parts):
            head = key_head * group + step // parts
            column, start = step % parts * RUN_COLUMNS + tl.arange(0, RUN_COLUMNS), head * value_dim
            log_decay, beta, query_scale, key_scale, last = load_factors(factors, token, end, heads, head)
            own_state = (chunk * heads + head) * key_dim * value_dim
            if of_keys:
                rows = load_tile(written + start, token, end, width, column, value_dim)
                rows = (rows * (key_scale * tl.exp(last - log_decay))[:, None]).to(keys.dtype)
                state = load_tile(grad_states + own_state, key_column, key_dim, value_dim, column, value_dim)
                gradient = tl.dot(rows, tl.trans(state), gradient)
            if ERASES or not of_keys:
                rows = load_tile(
                    (grad_solved if of_keys else grad_output) + start, token, end, width, column, value_dim
                )
                rows = (
                    rows * ((-beta * key_scale if of_keys else query_scale) * tl.exp(log_decay))[:, None]
                ).to(keys.dtype)
                state = load_tile(states + own_state, key_column, key_dim, value_dim, column, value_dim)
                gradient = tl.dot(rows, tl.trans(state), gradient)

        if ERASES:
            # Scaling a row does not change its unit vector, so the gradient's component along it is removed.
            own = load_tile(
                (key if of_keys else query) + key_head * key_dim, token, end, stride, key_column, key_dim
            )
            scale = inverse_norms(own)
            gradient -= own * (scale * scale * tl.sum(gradient * own, 1))[:, None]
        place = (grad_key if of_keys else grad_query) + key_head * key_dim
        store_tile(place, token, end, stride, key_column, key_dim, gradient)
