//! `zrl export --for`: what vLLM, Ollama or llama.cpp loads, with the chat template and the end tokens of the training.
//!
//! Each begins with an ordinary export. vllm.rs decides whether an adapter must be merged, gguf.rs runs llama.cpp's converter, and
//! ollama.rs writes a Modelfile, whose Go template comes from go_template.rs.

mod gguf;
mod go_template;
mod ollama;
mod shell;
mod vllm;

use std::fs;
use std::path::Path;

use serde::Deserialize;

use super::export::{ExportRequest, StoredWeights};
use crate::error::{AtPath, Result, bad_input};
use crate::model::check_export_target;
use crate::reporter::Reporter;
use crate::storage::{StagedDir, names_in};
use gguf::{Converter, GGUF_FILE};
use shell::quoted;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Runtime {
    Vllm,
    Ollama,
    #[serde(rename = "llama.cpp")]
    LlamaCpp,
}

/// Writes the export, which appears whole or not at all, and returns the command that loads it. `converter` is llama.cpp's script.
pub(crate) fn export_for(
    runtime: Runtime,
    request: &ExportRequest,
    converter: Option<&Path>,
    report: &dyn Reporter,
) -> Result<String> {
    let weights = StoredWeights::find(request.from, report)?;
    if runtime == Runtime::Vllm {
        if converter.is_some() {
            bad_input!("--converter is for ollama and llama.cpp");
        }
        return vllm::export(&weights, request, report);
    }
    let converter = Converter::find(converter)?;
    if runtime == Runtime::LlamaCpp && converter.is_none() {
        bad_input!("llama.cpp loads GGUF, which its own converter writes. {}", gguf::HOW_TO_GET_IT);
    }

    // The folder gets its name by a rename, which follows no link.
    let target = &request.target.canonicalize().unwrap_or(request.target.into());
    check_export_target(target)?;
    let (staged, scratch) = (StagedDir::new(target)?, StagedDir::new(target)?);
    let model = &scratch.path().join("model");
    weights.write(
        &ExportRequest { target: model, merge: request.merge || weights.is_adapter(), ..*request },
        report,
    )?;
    if runtime == Runtime::Ollama {
        ollama::write_modelfile(model, staged.path(), converter.is_some(), report)?;
    }
    match converter {
        Some(converter) => converter.convert(model, &staged.path().join(GGUF_FILE), report)?,
        None => {
            ollama::prepare_for_own_converter(model, report)?;
            for name in names_in(model)? {
                fs::rename(model.join(&name), staged.path().join(&name)).writing(target)?;
            }
        }
    }
    staged.commit()?;

    Ok(match runtime {
        Runtime::Ollama => {
            format!("ollama create tuned --file {}", quoted(&request.target.join(ollama::MODELFILE)))
        }
        _ => format!("llama-server --jinja --model {}", quoted(&request.target.join(GGUF_FILE))),
    })
}
