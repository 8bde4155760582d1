"""Times continuous batching in zrl, transformers and llama.cpp, in turn and in fp32.

All sides write the greedy completions of the same prompts, with the same number of slots. The prompts are
those whose completions have at least 16 tokens, and a completion is cut at 512.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..running import MODEL, ZRL
from . import llama_cpp
from .online import as_chat, read_rows
from .sides import ALLOCATORS

SHORTEST, LONGEST = 16, 512
# A slot holds the longest prompt and its completion.
SLOT_TOKENS = 768
Timing = tuple[float, list[list[int]]]


def with_zrl(prompts: list[str], slots: int, folder: Path) -> Timing:
    (folder / "prompts.jsonl").write_text("".join(f"{json.dumps({'prompt': text})}\n" for text in prompts))
    files = [f"--input={folder / 'prompts.jsonl'}", f"--output={folder / 'out.jsonl'}", "--overwrite"]
    options = ["--temperature=0", "--precision=fp32", f"--max-tokens={LONGEST}", f"--batch-size={slots}"]
    ended = subprocess.run(
        [ZRL, "generate", MODEL, *files, *options], capture_output=True, text=True, check=True
    )
    [(summary, seconds)] = re.findall(r"(\d+ tokens in (\S+) s.*)", ended.stderr)
    print(f"zrl says: {summary}")
    lines = (folder / "out.jsonl").read_text().splitlines()
    return float(seconds), [json.loads(line)["completion_ids"] for line in lines]


def with_transformers(prompts: list[list[int]], slots: int, end: int) -> Timing:
    import torch
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    generation = GenerationConfig(max_new_tokens=LONGEST, do_sample=False, eos_token_id=end, pad_token_id=end)
    batching = ContinuousBatchingConfig(
        max_requests_per_batch=slots,
        page_size=256,
        num_blocks=2 * slots * SLOT_TOKENS // 256,
        max_batch_tokens=512,
    )
    began = time.perf_counter()
    outputs = model.generate_batch(prompts, generation, batching, warmup=False)
    seconds = time.perf_counter() - began
    by_prompt = {tuple(output.prompt_ids): output.generated_tokens for output in outputs.values()}
    return seconds, [by_prompt[tuple(prompt)] for prompt in prompts]


def with_llama_cpp(prompts: list[list[int]], slots: int, program: str, folder: Path) -> Timing:
    # Twice as many requests as slots are open, so that one always waits in the server.
    with (
        llama_cpp.serving(program, folder, slots, SLOT_TOKENS) as complete,
        ThreadPoolExecutor(2 * slots) as pool,
    ):
        began = time.perf_counter()
        completions = list(pool.map(lambda prompt: complete(prompt, LONGEST), prompts))
        return time.perf_counter() - began, completions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", default="data/preferences.csv", help="a CSV file of them")
    parser.add_argument("--rows", type=int, default=96, help="the number of rows to take the prompts from")
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--llama-server", default="llama-server", help="the path of llama.cpp's server")
    args = parser.parse_args()
    # glibc reads its settings when a process starts.
    if not ALLOCATORS["glibc"].items() <= os.environ.items():
        command = [sys.executable, "-u", "-m", "scripts.bench.batching", *sys.argv[1:]]
        os.execve(sys.executable, command, os.environ | ALLOCATORS["glibc"])
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        texts = [row["prompt"] for row in read_rows(args.prompts)[: args.rows]]
        _, completions = with_zrl(texts, 64, folder)
        texts = [text for text, tokens in zip(texts, completions, strict=True) if len(tokens) >= SHORTEST]
        prompts = tokenizer.apply_chat_template(list(map(as_chat, texts)), add_generation_prompt=True)[
            "input_ids"
        ]

        ours, expected = with_zrl(texts, args.slots, folder)
        lengths = sorted(map(len, expected))
        print(f"{len(texts)} completions of {lengths[0]} to {lengths[-1]} tokens, {sum(lengths)} in all")

        def show(side: str, seconds: float, completions: list[list[int]]) -> None:
            speed = sum(map(len, completions)) / seconds
            same = sum(own == other for own, other in zip(completions, expected, strict=True))
            print(f"{side:13}{seconds:8.1f} s{speed:7.0f} tokens/s, {same} completions equal to zrl's")

        show("zrl", ours, expected)
        show("llama.cpp", *with_llama_cpp(prompts, args.slots, args.llama_server, folder))
        show("transformers", *with_transformers(prompts, args.slots, tokenizer.eos_token_id))


if __name__ == "__main__":
    main()
