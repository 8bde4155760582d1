"""The Triton kernels' own source, in Triton's interpreter. The build compiles it for each architecture."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from support import REPOSITORY

KERNELS = REPOSITORY / "src/ops/device/triton/kernels"
PAGE_TOKENS = 16
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:triton")


@pytest.fixture
def kernels(monkeypatch):
    import triton
    import triton.language.standard as standard

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    # Another test may have imported Triton already, whose own functions are then not interpreted.
    for name, function in vars(standard).copy().items():
        if isinstance(function, triton.JITFunction):
            for module in (standard, triton.language):
                monkeypatch.setattr(module, name, triton.jit(function.fn), raising=False)
    monkeypatch.syspath_prepend(KERNELS)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    modules = map(
        importlib.import_module, ["paged_attention", "trie_attention", "delta_rule", "grouped_matmul"]
    )
    return SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


def ints(rows):
    return torch.tensor(rows, dtype=torch.int32)


def unwritten(*shape):
    """Any element that a kernel reads before one has written it spoils the result."""
    return torch.full(shape, torch.nan)


class Trie:
    """Each piece is its number of tokens and the token that it continues. Parents come before children."""

    def __init__(self, pieces):
        self.ranges, self.parents, self.paths = [], [parent for _, parent in pieces], []
        for length, parent in pieces:
            self.ranges.append(range(len(self.paths), len(self.paths) + length))
            for token in self.ranges[-1]:
                self.paths.append(([] if parent is None else self.paths[parent]) + [token])
                parent = token
        self.tokens = len(self.paths)


@pytest.mark.parametrize(
    ("key_heads", "group", "head_dim", "columns", "tokens", "splits", "soft_cap", "has_sinks"),
    [
        (2, 4, 128, 128, 64, 32, 0.0, False),
        (1, 20, 40, 64, 64, 1, 0.0, True),
        (3, 1, 256, 256, 32, 2, 2.0, False),
        (1, 2, 512, 512, 16, 3, 30.0, True),
    ],
)
def test_paged_attention_is_attention_over_the_pages_in_use(
    kernels, key_heads, group, head_dim, columns, tokens, splits, soft_cap, has_sinks
):
    torch.manual_seed(0)
    # These are a row of padding, a window that begins within a page, and a sequence of several splits.
    starts, ends = torch.tensor([[1, 5, 0], [2, 48, 301]], dtype=torch.int32).clone().unbind()
    sequences, heads, table_width, scale = 3, key_heads * group, 20, head_dim**-0.5
    pages = torch.randperm(sequences * table_width, dtype=torch.int32).view(sequences, table_width)
    query, sinks = torch.randn(sequences, heads, head_dim), torch.randn(heads)
    # Any read of a row that no sequence attends to would spoil the result.
    keys, values = torch.full((2, pages.numel() * PAGE_TOKENS, key_heads, head_dim), torch.nan)

    expected = []
    for table, start, end, own_query in zip(pages, starts, ends, query, strict=True):
        positions = torch.arange(start, end)
        rows = table[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        keys[rows], values[rows] = torch.randn(2, len(rows), key_heads, head_dim)
        scores = torch.einsum("hd,thd->ht", own_query, keys[rows].repeat_interleave(group, 1)) * scale
        if soft_cap:
            scores = soft_cap * torch.tanh(scores / soft_cap)
        sink = sinks if has_sinks else torch.full_like(sinks, -torch.inf)
        probabilities = torch.cat([scores, sink[:, None]], 1).softmax(1)[:, :-1]
        expected.append(torch.einsum("ht,thd->hd", probabilities, values[rows].repeat_interleave(group, 1)))

    of_splits = [torch.full((sequences, heads, splits, *last), torch.nan) for last in ([head_dim], [])]
    output = torch.full_like(query, torch.nan)
    settings = (table_width, key_heads, group, head_dim // 8, scale, soft_cap, columns, tokens)
    blocks = sequences * key_heads * -(-group // 16)
    kernels.paged_attention[blocks, splits](query, keys, values, pages, starts, ends, *of_splits, *settings)
    kernels.merge_splits[sequences * heads, -(-head_dim // 128)](
        *of_splits, sinks, output, splits, head_dim // 8, heads * has_sinks
    )
    torch.testing.assert_close(output, torch.stack(expected), atol=2e-5, rtol=0)


# The first has branches from the middle and from the end of a segment, and a branch of a branch.
SEGMENTS = [[(75, None), (37, 40), (1, 74), (18, 80), (5, None)], []]


@pytest.mark.parametrize("pieces", SEGMENTS, ids=["branching", "empty"])
@pytest.mark.parametrize(
    ("key_heads", "group", "head_dim", "columns", "rows", "window", "soft_cap", "has_sinks", "selects"),
    [
        (2, 2, 40, 128, 64, 1000, 2.0, False, False),
        (1, 3, 256, 256, 32, 21, 0.0, True, False),
        (1, 1, 512, 512, 16, 1000, 0.0, False, True),
    ],
)
def test_trie_attention_and_its_gradients_are_those_of_each_sequence_alone(
    kernels, pieces, key_heads, group, head_dim, columns, rows, window, soft_cap, has_sinks, selects
):
    torch.manual_seed(0)
    trie, heads, scale, step = Trie(pieces), key_heads * group, head_dim**-0.5, 4
    inputs = [torch.randn(trie.tokens, count, head_dim) for count in (heads, key_heads, key_heads)]
    grad_output, sinks = torch.randn_like(inputs[0]), torch.randn(heads)
    selection = torch.randint(256, (trie.tokens, 3), dtype=torch.uint8)
    is_seen = torch.zeros(trie.tokens, trie.tokens, dtype=torch.bool)
    for token, path in enumerate(trie.paths):
        own_byte, own_bit = divmod((len(path) - 1) // step, 8)
        selection[token, own_byte] |= 1 << own_bit
        for position, key in list(enumerate(path))[-window:]:
            byte, bit = divmod(position // step, 8)
            is_seen[token, key] = not selects or bool(selection[token, byte] >> bit & 1)

    query, keys, values = leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    scores = torch.einsum("qhd,khd->hqk", query, keys.repeat_interleave(group, 1)) * scale
    scores = (soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores).masked_fill(
        ~is_seen, -torch.inf
    )
    sink = (sinks if has_sinks else sinks - torch.inf)[:, None, None].expand(-1, trie.tokens, 1)
    weights = torch.cat([scores, sink], 2).softmax(2)[..., :-1]
    expected = torch.einsum("hqk,khd->qhd", weights, values.repeat_interleave(group, 1))
    expected.backward(grad_output)

    def shift(segment):
        return len(trie.paths[segment.start]) - 1 - segment.start

    spans = [
        (own, other, [own.start, own.stop, seen[0], seen[-1] + 1, shift(own), shift(other)])
        for own in trie.ranges
        for other in trie.ranges
        if (seen := [key for key in trie.paths[own[-1]] if key in other])
    ]

    def tables(side):
        blocks, listed = [], []
        for segment in trie.ranges:
            first = len(listed)
            listed += [span[2] for span in spans if span[side] == segment]
            blocks += [[row, min(row + rows, segment.stop), first, len(listed)] for row in segment[::rows]]
        return len(blocks), (*inputs, selection, ints(blocks), ints(listed))

    output, *gradients = [unwritten(*tensor.shape) for tensor in [grad_output, *inputs]]
    log_sums, projections = unwritten(2, trie.tokens, heads)
    settings = (group, head_dim // 8, window, 3 * selects, step, scale, soft_cap, columns, rows, 32)
    blocks, first = tables(0)
    kernels.trie_attention[blocks, heads](*first, sinks, output, log_sums, int(has_sinks), *settings)
    kernels.query_gradients[blocks, heads](
        *first, output, log_sums, grad_output, gradients[0], projections, *settings
    )
    blocks, first = tables(1)
    kernels.key_gradients[blocks, key_heads](
        *first, projections, log_sums, grad_output, *gradients[1:], *settings
    )
    torch.testing.assert_close(
        [output, *gradients], [expected, *(leaf.grad for leaf in leaves)], atol=3e-5, rtol=0
    )


# Here a piece is a run, which continues the last token of another. They are ordered by depth and by parent.
RUNS = [[(131, None), (7, None), (64, 130), (1, 130), (70, 201), (3, 201)], []]


@pytest.mark.parametrize("pieces", RUNS, ids=["branching", "empty"])
@pytest.mark.parametrize(
    ("erases", "key_heads", "group", "key_dim", "value_dim", "rate", "key_spread"),
    [
        (1, 1, 2, 128, 128, 0.02, 1.0),
        # Keys that are nearly equal, with no decay, make the worst triangular system.
        (1, 2, 1, 24, 40, 0.0, 0.01),
        (1, 1, 1, 16, 8, 20.0, 1.0),
        (0, 2, 2, 32, 80, 0.05, 1.0),
    ],
)
def test_the_chunked_rule_and_its_gradients_are_those_of_the_recurrence(
    kernels, pieces, erases, key_heads, group, key_dim, value_dim, rate, key_spread
):
    torch.manual_seed(0)
    trie, heads = Trie(pieces), key_heads * group
    tokens, widths = trie.tokens, [key_heads * key_dim] * 2 + [heads * value_dim]
    projected = torch.randn(tokens, sum(widths))
    query, key, value = projected.split(widths, 1)
    key.mul_(key_spread).add_(1 - key_spread)
    log_decays, betas = -rate * torch.rand(tokens, heads), torch.rand(tokens, heads)
    grad_output = torch.randn(tokens, heads, value_dim)
    # The second run continues from the state of an earlier pack, which is in slot 0.
    run_states = unwritten(1 + len(pieces), heads, key_dim, value_dim)
    run_states[0].normal_()

    leaves = [tensor.double().requires_grad_() for tensor in (projected, log_decays, betas)]
    queries, keys, values = [
        part.unflatten(1, (count, -1)).repeat_interleave(heads // count, 1)
        for part, count in zip(leaves[0].split(widths, 1), (key_heads, key_heads, heads), strict=True)
    ]
    if erases:
        queries, keys = [part * (part.square().sum(2, True) + 1e-6).rsqrt() for part in (queries, keys)]
        queries = queries * key_dim**-0.5
    after, expected = [], [values[:0]]
    for token, path in enumerate(trie.paths):
        state = after[path[-2]] if len(path) > 1 else run_states[0].double() * (token > 0)
        state = state * leaves[1][token, :, None, None].exp()
        new = values[token] - erases * torch.einsum("hk,hkv->hv", keys[token], state)
        after.append(state + torch.einsum("hk,h,hv->hkv", keys[token], leaves[2][token], new))
        expected.append(torch.einsum("hk,hkv->hv", queries[token], after[-1])[None])
    expected = torch.cat(expected)
    wanted = torch.autograd.grad(expected, leaves, grad_output.double(), materialize_grads=True)

    chunks, runs, ends = [], [], [run[-1] for run in trie.ranges]
    for index, (run, parent) in enumerate(zip(trie.ranges, trie.parents, strict=True)):
        children = [child for child, own in enumerate(trie.parents) if own == run[-1]] or [0, -1]
        initial, slot = (index - 1, -1) if parent is None else (1 + ends.index(parent), index)
        runs.append(
            [run.start, run.stop, len(chunks), initial, 1 + index, slot, children[0], children[-1] + 1]
        )
        chunks += [[start, min(start + 64, run.stop)] for start in run[::64]]
    count, chunks, runs, levels = len(chunks), ints(chunks), ints(runs), range(0, len(pieces), 2)
    factors, inverses, products = (unwritten(tokens, heads, width) for width in (4, 64, 128))
    written, output, grad_written, solved = unwritten(4, tokens, heads, value_dim)
    states, grad_states = unwritten(2, count, heads, key_dim, value_dim)
    grad_run_states, gradients = unwritten(*run_states.shape), [unwritten(*leaf.shape) for leaf in leaves]
    grad_query, grad_key, grad_value = gradients[0].split(widths, 1)
    sizes, along_runs = (
        (sum(widths) // 8, key_dim // 8, value_dim // 8, group),
        (2, heads * -(-value_dim // 32)),
    )

    kernels.chunk_factors[count, heads](
        query, key, log_decays, betas, chunks, factors, inverses, *sizes[:2], group, erases
    )
    for first in levels:
        kernels.chunk_states[along_runs](
            key, value, factors, inverses, runs, written, states, run_states, first, *sizes, erases
        )
    kernels.chunk_outputs[count, heads](query, key, written, factors, states, chunks, output, *sizes, 0)
    kernels.chunk_outputs[count, heads](
        query, key, grad_output, factors, states, chunks, grad_written, *sizes, 1
    )
    for first in reversed(levels):
        inputs = (query, key, factors, inverses, grad_output, grad_written, runs)
        kernels.chunk_states_backward[along_runs](
            *inputs, solved, grad_states, grad_run_states, first, *sizes, erases
        )
    saved = (factors, written, states, grad_output, solved, grad_states)
    kernels.chunk_value_gradients[count, heads](
        query, key, value, *saved, chunks, grad_value, products, *gradients[1:], *sizes, erases
    )
    kernels.chunk_key_gradients[count, key_heads](
        query, key, *saved, products, chunks, grad_query, grad_key, *sizes, erases
    )

    actual = [output, *gradients, *run_states[1:]]
    for ours, theirs in zip(actual, [expected, *wanted, *(after[end] for end in ends)], strict=True):
        largest = theirs.abs().max().item() if tokens else 0
        torch.testing.assert_close(ours, theirs.float(), atol=5e-5 * largest, rtol=0)


@pytest.mark.parametrize("sizes", [[0, 131, 1, 0, 128, 30], [0, 0]], ids=["uneven", "empty"])
def test_grouped_matmuls_multiply_each_experts_rows_by_its_own_matrix(kernels, sizes):
    torch.manual_seed(0)
    experts, inputs, outputs, ends = len(sizes), 40, 136, ints(sizes).cumsum(0).int()
    rows, grad_output = torch.randn(sum(sizes), inputs), torch.randn(sum(sizes), outputs)
    # Other parameters lie between one expert's matrix and the next's.
    flat = torch.randn(2, experts, outputs * inputs + 24)
    matrices, sums = flat[..., :-24].unflatten(2, (outputs, inputs))
    stride, before = flat.stride(1) // 8, flat.clone()
    groups = list(zip(rows.split(sizes), grad_output.split(sizes), matrices, strict=True))

    output, grad_rows = unwritten(*grad_output.shape), unwritten(*rows.shape)
    tiles = sum(sizes) // 128 + experts
    kernels.grouped_matmul[2 * tiles,](
        rows, matrices, ends, output, experts, inputs // 8, outputs // 8, stride, 1
    )
    kernels.grouped_matmul[tiles,](
        grad_output, matrices, ends, grad_rows, experts, outputs // 8, inputs // 8, stride, 0
    )
    kernels.grouped_outer_products[2, experts](
        grad_output, rows, ends, sums, outputs // 8, inputs // 8, stride
    )
    before[1, :, :-24] += torch.stack([gradient.T @ own for own, gradient, _ in groups]).flatten(1)
    expected = [
        torch.cat([own @ matrix.T for own, _, matrix in groups]),
        torch.cat([gradient @ matrix for _, gradient, matrix in groups]),
    ]
    torch.testing.assert_close([output, grad_rows, flat], [*expected, before], atol=5e-5, rtol=0)
