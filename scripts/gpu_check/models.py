"""Writes a published model's config and a tokenizer, for zrl and its peers to fill with random weights."""

import json
from pathlib import Path

from ..shapes import PUBLISHED, Config, cut_down, language_model, save_config

SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Every published model has a larger vocabulary than the tokenizer's.
VOCABULARY, SMALL_VOCABULARY = 32000, 512
# A stand-in has at most these sizes.
SMALL_SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 16,
    "hidden_size_per_layer_input": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def words(is_small: bool) -> list[str]:
    """Returns the tokenizer's words. Each is one token, so a row has exactly as many tokens as words."""
    size = SMALL_VOCABULARY if is_small else VOCABULARY
    return [f"w{index}" for index in range(len(SPECIAL_TOKENS), size)]


def stand_in(config: Config) -> Config:
    """Returns a small model of the same family, with one layer of each kind."""
    config = cut_down(config, SMALL_VOCABULARY)
    text = language_model(config)
    text.update({key: min(text[key], size) for key, size in SMALL_SIZES.items() if text.get(key)})
    return config


def write_model(name: str, folder: Path, is_small: bool, **changes: object) -> Path:
    """Writes one of `PUBLISHED`, or its stand-in, into `folder`/model."""
    config = stand_in(PUBLISHED[name]) if is_small else PUBLISHED[name]
    model = save_config(config, folder / "model", **TOKEN_IDS, **changes)

    special = list(SPECIAL_TOKENS.values())
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=True)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": token, **flags} for index, token in enumerate(special)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {token: index for index, token in enumerate(special + words(is_small))},
            "unk_token": SPECIAL_TOKENS["unk_token"],
        },
    }
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    (model / "tokenizer_config.json").write_text(json.dumps(SPECIAL_TOKENS))
    return model
