"""Runs a Llama-like model in llama.cpp's server, with fp32 weights and an fp32 KV cache."""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..running import MODEL

STARTUP_SECONDS = 120


def write_gguf(path: Path) -> None:
    import gguf
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring elements of a head, where transformers pairs its two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def serving(program: str, folder: Path, slots: int, slot_tokens: int) -> Iterator[Callable[..., list[int]]]:
    """Starts the server, and yields a function that returns the greedy completion of a prompt's tokens."""
    import torch

    write_gguf(folder / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {
        "model": folder / "model.gguf",
        "host": "127.0.0.1",
        "port": port,
        "threads": torch.get_num_threads(),
        "parallel": slots,
        "ctx-size": slots * slot_tokens,
        "cache-type-k": "f32",
        "cache-type-v": "f32",
        # Its flash attention would round keys and values to fp16.
        "flash-attn": "off",
    }
    command = [program, *(str(part) for name, value in options.items() for part in (f"--{name}", value))]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(prompt: list[int], tokens: int) -> list[int]:
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "top_k": 1, "return_tokens": True}
        with opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as response:
            return json.load(response)["tokens"]

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + STARTUP_SECONDS
            while True:
                try:
                    complete([1], 2)
                    break
                except OSError:
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise SystemExit(f"this did not start: {' '.join(command)}") from None
                    time.sleep(0.2)
            yield complete
        finally:
            server.kill()
