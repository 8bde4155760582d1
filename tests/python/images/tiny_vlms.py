"""Makes a tiny vision-language model of each family, with its processor and a published chat template."""

import re
from pathlib import Path

import numpy as np
import torch
import transformers
import trl
from PIL import Image
from support import MODEL, user
from tests.oracle import family_configs as parts
from tests.oracle.families import randomize

VOCABULARY = 800
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
SIGLIP = parts.TOWER | dict(image_size=12, patch_size=2)
# An image has more tokens than this window, and three pairs of a head belong to its height or width.
GEMMA = dict(sliding_window=7)
QWEN3_VL = dict(
    head_dim=16, rope_parameters=dict(rope_type="default", rope_theta=50.0, mrope_section=[5, 2, 1])
)
GEMMA4_TOWER = parts.TOWER | dict(
    num_key_value_heads=2, head_dim=8, patch_size=2, position_embedding_size=128
)
UNIFIED_TOWER = dict(patch_size=2, mm_embed_dim=8, mm_posemb_size=128, output_proj_dims=8)

# Each family has its decoder's type and keys, its tower's keys, its further keys and its template.
FAMILIES = {
    "idefics3": ("llama", {}, SIGLIP, dict(scale_factor=2), "smolvlm"),
    "qwen3_vl": (
        "qwen3_vl_text",
        QWEN3_VL,
        parts.QWEN_TOWER | dict(depth=3, deepstack_visual_indexes=[0, 2]),
        {},
        "qwen3_vl",
    ),
    "qwen3_5": ("qwen3_5_text", parts.QWEN3_5, parts.QWEN_TOWER, {}, "qwen3_vl"),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        parts.QWEN3_5 | parts.SHARED_EXPERT,
        parts.QWEN_TOWER,
        {},
        "qwen3_vl",
    ),
    "qwen4": ("qwen4_text", parts.QWEN4, parts.QWEN_TOWER, {}, "qwen3_vl"),
    "qwen4_moe": (
        "qwen4_moe_text",
        parts.QWEN4 | parts.SHARED_EXPERT | parts.NGRAMS | dict(ple_layer_ids=[1]),
        parts.QWEN_TOWER,
        {},
        "qwen3_vl",
    ),
    "gemma3": (
        "gemma3_text",
        parts.GEMMA | parts.LOCAL_AND_GLOBAL | GEMMA,
        SIGLIP,
        dict(mm_tokens_per_image=9),
        "gemma3",
    ),
    "gemma4": (
        "gemma4_text",
        parts.GEMMA4_SMALL
        | dict(use_bidirectional_attention="vision", vocab_size_per_layer_input=VOCABULARY),
        GEMMA4_TOWER,
        {},
        "gemma4",
    ),
    "gemma4_unified": ("gemma4_unified_text", parts.GEMMA4, UNIFIED_TOWER, {}, "gemma4"),
    "mistral3": (
        "mistral",
        dict(head_dim=8, sliding_window=None),
        SIGLIP | dict(model_type="pixtral", head_dim=8, image_size=24),
        dict(tie_word_embeddings=False),
        "mistral_medium_3_5",
    ),
}
GEMMA3_TOKENS = dict(
    boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
)
GEMMA4_TOKENS = dict(
    boi_token="<|image>",
    eoi_token="<image|>",
    image_token="<|image|>",
    audio_token="<|audio|>",
    boa_token="<|audio>",
    eoa_token="<audio|>",
)
FURTHER_TOKENS = {
    "smolvlm": [
        "<fake_token_around_image>",
        "<global-img>",
        *(f"<row_{row}_col_{column}>" for row in "12" for column in "12"),
    ],
    "mistral_medium_3_5": ["[IMG_BREAK]", "[IMG_END]", "[IMG]", "[INST]", "[/INST]"],
    "gemma4": ["<|video|>"],
}


def tokenizer_for(template):
    source = (TEMPLATES / f"{template}.jinja").read_text()
    named = {"gemma3": GEMMA3_TOKENS, "gemma4": GEMMA4_TOKENS}.get(template, {})
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, extra_special_tokens=named)
    printed = sorted(set(re.findall(r"<\|?[a-z_]+\|?>", source)) - {"<think>", "<tools>", "<tool_call>"})
    tokenizer.add_tokens(printed + FURTHER_TOKENS.get(template, []), special_tokens=True)
    tokenizer.chat_template = source
    return tokenizer


def processor_for(family, tokenizer):
    own = dict(tokenizer=tokenizer, chat_template=tokenizer.chat_template)
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 24}, max_image_size={"longest_edge": 12}
        )
        return transformers.Idefics3Processor(images, image_seq_len=9, **own)
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 12, "width": 12})
        return transformers.Gemma3Processor(images, image_seq_length=9, **own)
    if family == "mistral3":
        images = transformers.PixtralImageProcessor(size={"longest_edge": 24}, patch_size=2)
        return transformers.PixtralProcessor(images, patch_size=2, spatial_merge_size=2, **own)
    if family.startswith("gemma4"):
        name = "Gemma4Unified" if family == "gemma4_unified" else "Gemma4"
        audio, images, video, whole = (
            getattr(transformers, name + part)
            for part in ("AudioFeatureExtractor", "ImageProcessor", "VideoProcessor", "Processor")
        )
        return whole(audio(), images(patch_size=2, max_soft_tokens=70), video_processor=video(), **own)
    images = transformers.Qwen2VLImageProcessor(patch_size=2, size={"shortest_edge": 16, "longest_edge": 400})
    return transformers.Qwen3VLProcessor(images, video_processor=transformers.Qwen3VLVideoProcessor(), **own)


def write_model(folder, family, seed=0):
    text_type, text, vision, own, template = FAMILIES[family]
    tokenizer = tokenizer_for(template)
    processor = processor_for(family, tokenizer)
    placeholder = tokenizer.convert_tokens_to_ids(getattr(tokenizer, "image_token", processor.image_token))
    keys = parts.multimodal(text_type, text, dict(vision), **own)
    keys["text_config"]["vocab_size"] = VOCABULARY
    keys["image_token_index" if family in ("gemma3", "mistral3") else "image_token_id"] = placeholder
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(family, **keys)
    )
    randomize(model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def noise(seed, size=(20, 12)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


def asking(*parts):
    """Returns a prompt whose parts are texts, and `None` for each image."""
    return user([{"type": "text", "text": part} if part else {"type": "image"} for part in parts])


def load(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return model, transformers.AutoProcessor.from_pretrained(folder)


def encoded(processor, messages, images, add_generation_prompt=False):
    """Returns a model's inputs for a conversation."""
    typed = [
        {**own, "content": [{"type": "text", "text": own["content"]}]}
        if isinstance(own["content"], str)
        else own
        for own in messages
    ]
    text = processor.apply_chat_template(typed, add_generation_prompt=add_generation_prompt)
    return processor(
        text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt"
    )


def logprobs_of(model, processor, row, side):
    """Returns the log-prob of each token of one of a row's completions."""
    first = encoded(processor, row["prompt"], row["images"], True)["input_ids"].shape[1]
    inputs = encoded(processor, row["prompt"] + row[side], row["images"])
    tokens = inputs["input_ids"][0, first:]
    return model(**inputs).logits[0, first - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens]
