"""Compiles every variant of the Triton kernels for every architecture, with no GPU.

    compile.py FOLDER

writes the cubins into FOLDER, with `cubins.rs`, which describes them to `../mod.rs`. build.rs runs it.
"""

import json
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import delta_rule
import grouped_matmul
import trie_attention
import triton
from paged_attention import merge_splits, paged_attention
from triton.backends.compiler import GPUTarget

# These are the bytes of shared memory that a block may have. A cubin also runs on the later GPUs of its
# major version, so sm_80's must fit those of sm_86 and sm_89.
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
# A multiprocessor of sm_100 has this many columns of tensor memory.
TENSOR_MEMORY = 512
WARP = 32
# For each width of a head, these are the (rows, step, warps, stages) of attention's three kernels.
ATTENTION_TILES = {
    128: [(128, 32, 8, 2), (64, 32, 4, 2), (64, 32, 8, 2)],
    256: [(64, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 2)],
    512: [(32, 16, 8, 2), (16, 16, 8, 2), (16, 16, 8, 2)],
}
# These take their place where a block has more shared memory.
LARGE_ATTENTION_TILES = {
    128: [(128, 64, 8, 2), (128, 32, 8, 2), (64, 32, 8, 2)],
    256: [(64, 64, 8, 2), (64, 32, 8, 2), (64, 32, 8, 2)],
    512: [(32, 32, 8, 2), (32, 32, 8, 2), (16, 32, 8, 2)],
}


@dataclass
class Variant:
    name: str
    kernel: Any
    # The types of the kernel's parameters, without its constants.
    types: list[str]
    constants: dict[str, int] = field(default_factory=dict)
    warps: int = 4
    stages: int = 3
    # With Hopper's wgmma, Triton 3.4 to 3.7.0 is known to miscompile chains of 64 x 64 matmuls in which a
    # result is transposed. Such kernels use Ampere's instructions there.
    chains_matmuls: bool = False


def variants(architecture: int) -> list[Variant]:
    """Training's kernels exist only in bf16, since fp32 has no tensor cores."""
    return [*of_decoding(), *of_attention(architecture), *of_the_delta_rule(), *of_experts()]


def of_decoding() -> Iterator[Variant]:
    for dtype in ("bf16", "fp32"):
        types = [f"*{dtype}"] * 3 + ["*i32"] * 3 + ["*fp32"] * 2 + ["i32"] * 4 + ["fp32"] * 2
        # fp32 has no tensor cores and is for checking results, so it has fewer and smaller variants.
        tokens_by_columns = {64: 64, 128: 64, 256: 32, 512: 16} if dtype == "bf16" else {128: 16, 512: 16}
        for columns, tokens in tokens_by_columns.items():
            yield Variant(
                f"paged_attention_{columns}_{dtype}",
                paged_attention,
                types,
                {"COLUMNS": columns, "TOKENS": tokens},
                warps=8 if columns == 512 else 4,
                stages=3 if dtype == "bf16" else 1,
            )
        yield Variant(f"merge_splits_{dtype}", merge_splits, ["*fp32"] * 3 + [f"*{dtype}"] + ["i32"] * 3)


def of_attention(architecture: int) -> Iterator[Variant]:
    inputs, settings = ["*bf16"] * 3 + ["*u8", "*i32", "*i32"], ["i32"] * 5 + ["fp32"] * 2
    kernels = [
        (trie_attention.trie_attention, ["*fp32", "*bf16", "*fp32", "i32"]),
        (trie_attention.query_gradients, ["*bf16", "*fp32", "*bf16", "*bf16", "*fp32"]),
        (trie_attention.key_gradients, ["*fp32"] * 2 + ["*bf16"] * 3),
    ]
    is_large = SHARED_MEMORY[architecture] > SHARED_MEMORY[80]
    for columns, tiles in (LARGE_ATTENTION_TILES if is_large else ATTENTION_TILES).items():
        for (kernel, types), (rows, step, warps, stages) in zip(kernels, tiles, strict=True):
            constants = {"COLUMNS": columns, "ROWS": rows, "STEP": step}
            name = f"{kernel.__name__}_{columns}_bf16"
            yield Variant(name, kernel, inputs + types + settings, constants, warps, stages)


def of_the_delta_rule() -> Iterator[Variant]:
    half, full, table = ["*bf16"], ["*fp32"], ["*i32"]
    types = half * 2 + full * 2 + table + full + half + ["i32"] * 4
    yield Variant("chunk_factors_bf16", delta_rule.chunk_factors, types, stages=1, chains_matmuls=True)
    for direction, is_backward in (("forward", 0), ("backward", 1)):
        types = half * 3 + full + half + table + half + ["i32"] * 4
        name = f"chunk_outputs_{direction}_bf16"
        yield Variant(
            name,
            delta_rule.chunk_outputs,
            types,
            {"IS_BACKWARD": is_backward},
            stages=2,
            chains_matmuls=bool(is_backward),
        )

    kernels = [
        (delta_rule.chunk_states, half * 2 + full + half + table + half * 2 + full + ["i32"] * 5),
        (
            delta_rule.chunk_states_backward,
            half * 2 + full + half * 3 + table + half * 2 + full + ["i32"] * 5,
        ),
        (
            delta_rule.chunk_value_gradients,
            half * 3 + full + half * 5 + table + half * 2 + full * 2 + ["i32"] * 4,
        ),
        (delta_rule.chunk_key_gradients, half * 2 + full + half * 6 + table + half * 2 + ["i32"] * 4),
    ]
    for kernel, types in kernels:
        chains = kernel.__name__.endswith("gradients")
        warps, stages = (8, 1) if chains else (4, 2)
        for rule, erases in (("delta", 1), ("mamba", 0)):
            yield Variant(
                f"{kernel.__name__}_{rule}_bf16", kernel, types, {"ERASES": erases}, warps, stages, chains
            )


def of_experts() -> Iterator[Variant]:
    types = ["*bf16", "*bf16", "*i32", "*bf16"] + ["i32"] * 4
    for layout, is_transposed in (("plain", 0), ("transposed", 1)):
        name, constants = f"grouped_matmul_{layout}_bf16", {"IS_TRANSPOSED": is_transposed}
        yield Variant(name, grouped_matmul.grouped_matmul, types, constants, warps=8, stages=4)
    types = ["*bf16", "*bf16", "*i32", "*fp32"] + ["i32"] * 3
    yield Variant(
        "grouped_outer_products_bf16", grouped_matmul.grouped_outer_products, types, warps=8, stages=4
    )


def compile_variant(index: int, architecture: int, folder: Path) -> str:
    """Writes one cubin, and returns its entry in `cubins.rs`."""
    variant = variants(architecture)[index]
    os.environ["DISABLE_MMA_V3"] = str(int(variant.chains_matmuls))
    kernel = triton.jit(variant.kernel.fn, repr=lambda _: variant.name)
    parameters = list(zip(kernel.arg_names, variant.types, strict=False))
    signature = dict(parameters) | dict.fromkeys(variant.constants, "constexpr")
    aligned = {(at,): [["tt.divisibility", 16]] for at, own in enumerate(variant.types) if own[0] == "*"}
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature, variant.constants, aligned),
        GPUTarget("cuda", architecture, WARP),
        {"num_warps": variant.warps, "num_stages": variant.stages},
    )
    needs = compiled.metadata
    if needs.shared > SHARED_MEMORY[architecture] or needs.global_scratch_size:
        raise SystemExit(f"{variant.name} needs more shared memory than sm_{architecture} has, or scratch")
    if (needs.tmem_size or 0) > TENSOR_MEMORY:
        raise SystemExit(f"{variant.name} needs more tensor memory than sm_{architecture} has")

    path = folder / f"{variant.name}.sm_{architecture}.cubin"
    path.write_bytes(compiled.asm["cubin"])
    listed = ", ".join(f'("{name}", "{own}")' for name, own in parameters)
    return (
        f'Cubin {{ name: "{variant.name}", capability: {list(divmod(architecture, 10))}, '
        f"threads: {WARP * needs.num_warps}, shared_bytes: {needs.shared}, parameters: &[{listed}], "
        f"rows: {variant.constants.get('ROWS', 0)}, image: include_bytes!({json.dumps(path.name)}) }},\n"
    )


def main() -> None:
    folder = Path(sys.argv[1])
    # Line information would put the build's paths into the program.
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "cache"))
    jobs = [(index, target, folder) for target in SHARED_MEMORY for index in range(len(variants(target)))]
    with ProcessPoolExecutor(int(os.environ.get("NUM_JOBS", "1"))) as pool:
        entries = list(pool.map(compile_variant, *zip(*jobs, strict=True)))
    (folder / "cubins.rs").write_text(f"[\n{''.join(entries)}]\n")


if __name__ == "__main__":
    main()
