//! The names of the files in a Hugging Face model folder, other than the weights.

use crate::data::{CHAT_TEMPLATE, PROCESSOR_TEMPLATE};

pub(crate) const CARD: &str = "README.md";
pub(in crate::model) const CONFIG: &str = "config.json";
pub(in crate::model) const GENERATION_CONFIG: &str = "generation_config.json";
/// The tokenizer files that an export copies. The first is the one that zrl itself needs.
pub(in crate::model) const TOKENIZER_FILES: [&str; 9] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    CHAT_TEMPLATE,
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "merges.txt",
];
/// The files that say how an image is processed.
pub(in crate::model) const IMAGE_PROCESSOR_FILES: [&str; 2] =
    ["processor_config.json", "preprocessor_config.json"];
/// The files of a multimodal model's processor, which an export copies too.
pub(in crate::model) const PROCESSOR_FILES: [&str; 5] = [
    PROCESSOR_TEMPLATE,
    IMAGE_PROCESSOR_FILES[0],
    IMAGE_PROCESSOR_FILES[1],
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
];
