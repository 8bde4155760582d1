//! Recognises a plain prompt that has already been through some chat template.

use super::Tokenizer;

/// A prompt that begins with one of these has already been through some chat template.
const MARKUP_PREFIXES: [&str; 10] = [
    "[INST]",
    "<s>[INST]",
    "<s> [INST]",
    "<|im_start|>",
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|user|>",
    "<|system|>",
    "<start_of_turn>",
    "<bos>",
];
/// A prompt that ends with one of these has already been through some chat template.
const MARKUP_SUFFIXES: [&str; 8] = [
    "[/INST]",
    "<|im_start|>assistant",
    "<|end_header_id|>",
    "<|assistant|>",
    "<start_of_turn>model",
    "<｜Assistant｜>",
    "\nAssistant:",
    "### Response:",
];

/// Returns whether the prompt has already been through a chat template.
pub(super) fn has_markup(prompt: &str, tokenizer: &Tokenizer) -> bool {
    let prompt = prompt.trim();
    let special = tokenizer.special_tokens.iter().map(String::as_str);
    MARKUP_PREFIXES.into_iter().chain(special).any(|opening| prompt.starts_with(opening))
        || MARKUP_SUFFIXES.iter().any(|ending| prompt.ends_with(ending))
        || prompt.split_once("[INST]").is_some_and(|(_, rest)| rest.contains("[/INST]"))
}

/// Returns an implicit prompt without the words with which its two completions happen to begin, as far as that can be
/// told.
pub(super) fn question_in(prompt: &str) -> &str {
    let turn = MARKUP_SUFFIXES.iter().filter_map(|ending| prompt.rfind(ending)).max();
    let end = turn.or_else(|| {
        ['\n', '?', ':', '.'].into_iter().find_map(|mark| prompt.rfind(mark).filter(|&end| end > 0))
    });
    &prompt[..end.unwrap_or(prompt.len())]
}
