//! Runs llama.cpp's own converter, which knows each architecture's tensors and each tokenizer's rules in GGUF.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::error::{Error, Result, bad_input};
use crate::python::interpreter;
use crate::reporter::Reporter;
use crate::storage::read_json;

pub(super) const GGUF_FILE: &str = "model.gguf";
pub(super) const HOW_TO_GET_IT: &str = "Clone https://github.com/ggml-org/llama.cpp, install what its convert_hf_to_gguf.py \
    imports, and name that script with --converter or put it on PATH";
const SCRIPT: &str = "convert_hf_to_gguf.py";
/// llama.cpp's Python package installs the script under this name.
const INSTALLED_SCRIPT: &str = "llama-convert-hf-to-gguf";
const QUOTED_LINES: usize = 8;

pub(super) struct Converter(PathBuf);

impl Converter {
    /// `named` is the script, or a checkout of llama.cpp. Without it, the script is looked for on `PATH`.
    pub fn find(named: Option<&Path>) -> Result<Option<Self>> {
        if let Some(named) = named {
            let Some(script) = [named.join(SCRIPT), named.into()].into_iter().find(|path| path.is_file())
            else {
                bad_input!("--converter {} is neither {SCRIPT} nor a folder that has it", named.display());
            };
            return Ok(Some(Self(Path::new(".").join(script))));
        }
        let path = std::env::var_os("PATH").unwrap_or_default();
        let mut candidates = std::env::split_paths(&path)
            .flat_map(|folder| [folder.join(SCRIPT), folder.join(INSTALLED_SCRIPT)]);
        Ok(candidates.find(|script| script.is_absolute() && script.is_file()).map(Self))
    }

    /// Converts the Hugging Face folder `model`, in the dtype that its weights have.
    pub fn convert(&self, model: &Path, output: &Path, report: &dyn Reporter) -> Result<()> {
        let dtype = match read_json::<Value>(&model.join("config.json"))?["dtype"].as_str() {
            Some("bfloat16") => "bf16",
            Some("float16") => "f16",
            _ => "f32",
        };
        let script = self.0.display();
        report.note(&format!("converting to GGUF in {dtype} with {script}"));
        let mut command = Command::new(&self.0);
        // A checkout's script need not be executable.
        if self.0.extension().is_some_and(|extension| extension == "py") {
            command = Command::new(interpreter());
            command.arg(&self.0);
        }
        command.arg(model).arg("--outfile").arg(output).args(["--outtype", dtype]).stdin(Stdio::null());
        let ended =
            command.output().map_err(|error| Error::Input(format!("{script} cannot be started: {error}")))?;
        if ended.status.success() && output.is_file() {
            return Ok(());
        }
        let printed = String::from_utf8_lossy(&ended.stderr);
        let lines: Vec<_> = printed.lines().collect();
        let last_lines = lines[lines.len().saturating_sub(QUOTED_LINES)..].join("\n  ");
        Err(Error::Failure(format!(
            "{script} wrote no model, and ended with {}:\n  {last_lines}",
            ended.status
        )))
    }
}
