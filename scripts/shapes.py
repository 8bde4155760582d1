"""The shapes of published models, for plans and for runs with `model.init = "random"`.

Each config has the keys of a config.json that decide a model's shape and arithmetic. It has no token ids,
so that any tokenizer with a smaller vocabulary can stand in for the model's own.
"""

import copy
import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]

SLIDING, LINEAR, FULL = "sliding_attention", "linear_attention", "full_attention"


def decoder(
    model_type: str,
    vocabulary: int,
    hidden: int,
    mlp: int,
    layers: int,
    heads: int,
    kv_heads: int,
    **keys: Any,
) -> Config:
    return dict(
        model_type=model_type,
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        **keys,
    )


def layer_types(kind: str, period: int, layers: int) -> list[str]:
    """Returns layers of this kind, with full attention in the last of every `period`."""
    return [kind if number % period else FULL for number in range(1, layers + 1)]


def multimodal(model_type: str, text: Config) -> Config:
    """Returns a config with a language model inside it. Its towers keep transformers' default sizes."""
    return dict(model_type=model_type, text_config=text, tie_word_embeddings=text["tie_word_embeddings"])


def llama3(hidden: int, mlp: int, layers: int, heads: int, rope_factor: float, tied: bool) -> Config:
    rope = dict(
        rope_type="llama3",
        rope_theta=5e5,
        factor=rope_factor,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=8192,
    )
    return decoder("llama", 128256, hidden, mlp, layers, heads, 8) | dict(
        rope_parameters=rope, rms_norm_eps=1e-5, max_position_embeddings=131072, tie_word_embeddings=tied
    )


def smollm2(hidden: int, mlp: int, layers: int, heads: int) -> Config:
    return decoder("llama", 49152, hidden, mlp, layers, heads, heads // 3) | dict(
        rope_theta=1e5, rms_norm_eps=1e-5, max_position_embeddings=8192, tie_word_embeddings=True
    )


def gpt_oss(layers: int, experts: int) -> Config:
    return decoder("gpt_oss", 201088, 2880, 2880, layers, 64, 8) | dict(
        head_dim=64,
        layer_types=layer_types(SLIDING, 2, layers),
        sliding_window=128,
        num_local_experts=experts,
        num_experts_per_tok=4,
        max_position_embeddings=131072,
        tie_word_embeddings=False,
    )


def qwen3_5(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, **keys: Any) -> Config:
    usual = dict(
        head_dim=256,
        layer_types=layer_types(LINEAR, 4, layers),
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        max_position_embeddings=262144,
        tie_word_embeddings=False,
    )
    return decoder("qwen3_5_text", 248320, hidden, mlp, layers, heads, kv_heads) | usual | keys


def gemma4(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, **keys: Any) -> Config:
    usual = dict(
        head_dim=256,
        global_head_dim=512,
        final_logit_softcapping=30.0,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
    )
    return decoder("gemma4_text", 262144, hidden, mlp, layers, heads, kv_heads) | usual | keys


# Qwen3.5-9B and Gemma 4 E2B are given without their towers, so that `AutoModelForCausalLM` builds just what
# zrl trains.
PUBLISHED: dict[str, Config] = {
    "smollm2-135m": smollm2(576, 1536, 30, 9),
    "smollm2-360m": smollm2(960, 2560, 32, 15),
    "smolvlm-256m": multimodal(
        "idefics3", smollm2(576, 1536, 30, 9) | dict(vocab_size=49280, tie_word_embeddings=False)
    ),
    "llama-3.2-1b": llama3(2048, 8192, 16, 32, rope_factor=32.0, tied=True),
    "llama-3.1-8b": llama3(4096, 14336, 32, 32, rope_factor=8.0, tied=False),
    "llama-3.1-70b": llama3(8192, 28672, 80, 64, rope_factor=8.0, tied=False),
    "qwen2.5-0.5b": decoder("qwen2", 151936, 896, 4864, 24, 14, 2)
    | dict(rope_theta=1e6, max_position_embeddings=32768, tie_word_embeddings=True),
    "qwen3-0.6b": decoder("qwen3", 151936, 1024, 3072, 28, 16, 8)
    | dict(head_dim=128, rope_theta=1e6, max_position_embeddings=40960, tie_word_embeddings=True),
    "qwen3-30b-a3b": decoder("qwen3_moe", 151936, 2048, 6144, 48, 32, 4)
    | dict(
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        rope_theta=1e6,
        max_position_embeddings=40960,
        tie_word_embeddings=False,
    ),
    "qwen3.5-0.8b": multimodal(
        "qwen3_5", qwen3_5(1024, 3584, 24, 8, 2, linear_num_value_heads=16, tie_word_embeddings=True)
    ),
    "qwen3.5-9b": qwen3_5(4096, 12288, 32, 16, 4),
    "qwen3.5-35b-a3b": multimodal(
        "qwen3_5_moe",
        qwen3_5(2048, 512, 40, 16, 2)
        | dict(
            model_type="qwen3_5_moe_text",
            num_experts=256,
            num_experts_per_tok=8,
            moe_intermediate_size=512,
            shared_expert_intermediate_size=512,
        ),
    ),
    "mixtral-8x7b": decoder("mixtral", 32000, 4096, 14336, 32, 32, 8)
    | dict(
        num_local_experts=8, num_experts_per_tok=2, max_position_embeddings=32768, tie_word_embeddings=False
    ),
    "mistral-small-3.1-24b": multimodal(
        "mistral3",
        decoder("mistral", 131072, 5120, 32768, 40, 32, 8)
        | dict(
            head_dim=128,
            sliding_window=None,
            rope_theta=1e9,
            rms_norm_eps=1e-5,
            max_position_embeddings=131072,
            tie_word_embeddings=False,
        ),
    ),
    "deepseek-v3": decoder("deepseek_v3", 129280, 7168, 18432, 61, 128, 128)
    | dict(
        first_k_dense_replace=3,
        n_routed_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=2048,
        max_position_embeddings=163840,
        tie_word_embeddings=False,
        quantization_config=dict(quant_method="fp8", weight_block_size=[128, 128]),
    ),
    "gpt-oss-20b": gpt_oss(24, 32),
    "gpt-oss-120b": gpt_oss(36, 128),
    "gemma2-9b": decoder("gemma2", 256000, 3584, 14336, 42, 16, 8)
    | dict(
        head_dim=256,
        layer_types=layer_types(SLIDING, 2, 42),
        sliding_window=4096,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ),
    "gemma3-4b": multimodal(
        "gemma3",
        decoder("gemma3_text", 262208, 2560, 10240, 34, 8, 4)
        | dict(
            head_dim=256,
            layer_types=layer_types(SLIDING, 6, 34),
            sliding_window=1024,
            rope_scaling=dict(rope_type="linear", factor=8.0),
            max_position_embeddings=131072,
            tie_word_embeddings=True,
        ),
    ),
    "gemma4-e2b": gemma4(1536, 6144, 35, 8, 1)
    | dict(
        layer_types=layer_types(SLIDING, 5, 35),
        sliding_window=512,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=256,
        vocab_size_per_layer_input=262144,
    ),
    "gemma4-31b": multimodal(
        "gemma4",
        gemma4(5376, 21504, 60, 32, 16)
        | dict(
            layer_types=layer_types(SLIDING, 6, 60),
            sliding_window=1024,
            attention_k_eq_v=True,
            num_global_key_value_heads=4,
            hidden_size_per_layer_input=0,
            max_position_embeddings=262144,
        ),
    ),
    "t5-11b": dict(
        model_type="t5",
        vocab_size=32128,
        d_model=1024,
        d_ff=65536,
        d_kv=128,
        num_heads=128,
        num_layers=24,
        decoder_start_token_id=0,
    ),
}

# The names on the Hub that the recipes use.
HUB_NAMES = {
    "HuggingFaceTB/SmolLM2-135M": "smollm2-135m",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "smollm2-135m",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "smollm2-360m",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "smolvlm-256m",
    "meta-llama/Llama-3.1-8B-Instruct": "llama-3.1-8b",
    "meta-llama/Llama-3.1-70B-Instruct": "llama-3.1-70b",
    "Qwen/Qwen2.5-0.5B-Instruct": "qwen2.5-0.5b",
    "Qwen/Qwen3.5-0.8B": "qwen3.5-0.8b",
    "Qwen/Qwen3.5-35B-A3B": "qwen3.5-35b-a3b",
    "mistralai/Mixtral-8x7B-Instruct-v0.1": "mixtral-8x7b",
    "mistralai/Mistral-Small-3.1-24B-Instruct-2503": "mistral-small-3.1-24b",
    "deepseek-ai/DeepSeek-V3": "deepseek-v3",
    "openai/gpt-oss-20b": "gpt-oss-20b",
    "openai/gpt-oss-120b": "gpt-oss-120b",
    "google/gemma-3-4b-it": "gemma3-4b",
    "google/gemma-4-E2B-it": "gemma4-e2b",
    "google/gemma-4-31B-it": "gemma4-31b",
    "google-t5/t5-11b": "t5-11b",
}

VOCABULARY_KEYS = ("vocab_size", "vocab_size_per_layer_input")
MLP_WIDTH_KEYS = (
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "d_ff",
)
EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
# Each of these keys counts the first layers of a mixture of experts, which have a plain MLP.
DENSE_LAYER_KEYS = {"first_k_dense_replace", "num_dense_layers"}
# Each of these keys has a list with an entry for every layer.
LAYER_LIST_KEYS = ("layer_types", "mlp_layer_types", "no_rope_layers", "layer_rope_theta")


def language_model(config: Config) -> Config:
    """Returns the part of a config that describes the language model, to read or to change."""
    return config.get("text_config", config)


def keep_layers(text: Config, layers: list[int]) -> None:
    """Changes a decoder's config so that it has only the layers with these indices."""
    first_shared = text["num_hidden_layers"] - text.get("num_kv_shared_layers", 0)
    text["num_hidden_layers"] = len(layers)
    for key in LAYER_LIST_KEYS:
        if text.get(key):
            text[key] = [text[key][layer] for layer in layers]
    if "num_kv_shared_layers" in text:
        text["num_kv_shared_layers"] = sum(layer >= first_shared for layer in layers)
    for key in DENSE_LAYER_KEYS & text.keys():
        text[key] = sum(layer < text[key] for layer in layers)
    if text.get("per_layer_config"):
        overrides = {int(layer): keys for layer, keys in text["per_layer_config"].items()}
        text["per_layer_config"] = {
            str(index): overrides[layer] for index, layer in enumerate(layers) if layer in overrides
        }


def first_layer_of_each_kind(text: Config) -> list[int]:
    count = text["num_hidden_layers"]
    first: dict[tuple[object, ...], int] = {}
    for layer in range(count):
        listed = [text[key][layer] for key in LAYER_LIST_KEYS if text.get(key)]
        shares_keys = layer >= count - text.get("num_kv_shared_layers", 0)
        is_dense = any(layer < text.get(key, 0) for key in DENSE_LAYER_KEYS)
        first.setdefault((*listed, shares_keys, is_dense), layer)
    return list(first.values())


def cut_down(config: Config, vocabulary: int = 1024, mlp_width: int = 128) -> Config:
    """Returns a config that a CPU can train, with the hidden size, heads and head dimensions of `config`.

    It has one layer of each kind, twice as many experts as a token chooses, and at most this vocabulary and
    MLP width. A special token beyond that vocabulary becomes its last.
    """
    config = copy.deepcopy(config)
    text = language_model(config)
    if text["model_type"] == "t5":
        text.update(num_layers=1, num_decoder_layers=1)
    elif "layers_block_type" in text:
        text["layers_block_type"] = list(dict.fromkeys(text["layers_block_type"]))
    else:
        keep_layers(text, first_layer_of_each_kind(text))

    experts = 2 * (text.get("num_experts_per_tok") or text.get("top_k_experts") or 1)
    for keys, limit in (
        (VOCABULARY_KEYS, vocabulary),
        (MLP_WIDTH_KEYS, mlp_width),
        (EXPERT_COUNT_KEYS, experts),
    ):
        text.update({key: min(text[key], limit) for key in keys if text.get(key)})
    for key in "bos_token_id", "eos_token_id", "pad_token_id":
        if isinstance(text.get(key), int):
            text[key] = min(text[key], text["vocab_size"] - 1)
    return config


def save_config(config: Config, folder: Path, **changes: object) -> Path:
    """Writes a model that has no weights, and returns its folder. `changes` go to the language model.

    A smaller `num_hidden_layers` keeps the first layers.
    """
    config = copy.deepcopy(config)
    text = language_model(config)
    layers = changes.get("num_hidden_layers")
    if isinstance(layers, int) and layers < text["num_hidden_layers"]:
        keep_layers(text, list(range(layers)))
    text.update(changes)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    return folder


def write_config(name: str, folder: Path, **changes: object) -> Path:
    """Does what `save_config` does, for one of `PUBLISHED`."""
    return save_config(PUBLISHED[name], folder, **changes)
