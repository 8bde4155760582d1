//! Writes the Modelfile from which `ollama create` imports a model. Without one, Ollama guesses a chat template by its looks.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};

use super::gguf::{GGUF_FILE, HOW_TO_GET_IT};
use super::go_template::TurnMarkup;
use crate::data::{Renderer, Templates};
use crate::error::{Error, Result};
use crate::hub::Pins;
use crate::model::ModelSource;
use crate::recipe::DataSettings;
use crate::reporter::Reporter;
use crate::rollout::end_tokens;
use crate::storage::{read_json, write_json, write_text};

pub(super) const MODELFILE: &str = "Modelfile";
/// Ollama's converter knows a pre-tokenizer by the hash of its pattern. This is Qwen2's, which takes digits one by one.
const QWEN2_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Writes into `folder` the Modelfile for the Hugging Face folder `model`, which becomes a GGUF file or stays as it is.
pub(super) fn write_modelfile(
    model: &Path,
    folder: &Path,
    is_gguf: bool,
    report: &dyn Reporter,
) -> Result<()> {
    let source = ModelSource::open(&model.to_string_lossy())?;
    source.require_language_model()?;
    let (tokenizer, pins) = (&source.load_tokenizer(report)?, &Pins::default());
    let templates = Templates::chosen(tokenizer, &DataSettings::default(), pins, report)?;
    let template = if templates.sources.is_empty() {
        "{{ .Prompt }}".into()
    } else {
        let prefix = tokenizer.decode(&tokenizer.encode_from_start("").map_err(Error::Input)?);
        TurnMarkup::learn(&Renderer::new(tokenizer, &templates, pins)?, &prefix)?.to_go()
    };

    let from = if is_gguf { GGUF_FILE } else { "" };
    let mut text = format!("FROM ./{from}\nTEMPLATE \"\"\"{template}\"\"\"\n");
    let ends = end_tokens(&source, tokenizer, &templates.turn_format(tokenizer, pins), report)?;
    for end in BTreeSet::from_iter(ends).into_iter().map(|token| tokenizer.decode(&[token])) {
        // A Modelfile has no escapes.
        if !end.is_empty() && !end.contains(|letter: char| letter == '"' || letter.is_control()) {
            text += &format!("PARAMETER stop \"{end}\"\n");
        }
    }
    // Ollama's default of 1.1 would change even greedy answers.
    text += "PARAMETER repeat_penalty 1\n";
    write_text(&folder.join(MODELFILE), &text)
}

/// Prepares the folder `model` for the converter in `ollama create`. That splits text by a rule of its own unless tokenizer.json has
/// a pattern that it knows, so a tokenizer without a pattern gets the nearest one.
pub(super) fn prepare_for_own_converter(model: &Path, report: &dyn Reporter) -> Result<()> {
    let path = model.join("tokenizer.json");
    let mut tokenizer: Value = read_json(&path)?;
    let splitter = &tokenizer["pre_tokenizer"];
    let parts = splitter["pretokenizers"].as_array().map_or(std::slice::from_ref(splitter), Vec::as_slice);
    if !parts.iter().any(|part| part["type"] == "ByteLevel" && part["use_regex"] != false) {
        return Ok(());
    }
    tokenizer["pre_tokenizer"] = json!({
        "type": "Sequence",
        "pretokenizers": [
            { "type": "Split", "pattern": { "Regex": QWEN2_PATTERN }, "behavior": "Isolated", "invert": false },
            { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false },
        ],
    });
    report.warn(&format!(
        "Ollama's own converter lacks this tokenizer's rule for splitting text, and gets the nearest that it has. Blank lines, \
         indentation and perhaps numbers will have other tokens than in training. llama.cpp's converter has the exact rule. \
         {HOW_TO_GET_IT}"
    ));
    write_json(&path, &tokenizer)
}
