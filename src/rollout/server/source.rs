//! The source of rollouts that has a server sample, and sends it each version of the policy as an export on disk.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::check::{PROBE_TEXT, Probe};
use super::client::{Client, ExportedWeights, LoadedServer, ServedModel};
use super::pool::RequestPool;
use super::protocol::CompletionRequest;
use crate::engine::{Engine, Model, Sampling};
use crate::error::{AtPath, Error, Result, bad_input};
use crate::model::{GenerationSize, ModelSpec, ParamRole};
use crate::recipe::{Dtype, Recipe};
use crate::reporter::Reporter;
use crate::rollout::Generator;
use crate::rollout::source::{Queue, RolloutSource};
use crate::storage::{StagedDir, write_text};

pub(crate) struct SamplingServer<'run> {
    client: Arc<Client>,
    output_dir: PathBuf,
    probe_prompt: Vec<u32>,
    version: Option<Version>,
    report: &'run dyn Reporter,
}

/// A version of the policy on the server. Dropping it removes its files and its adapter.
struct Version {
    updates: u64,
    server: Arc<LoadedServer>,
    /// Only rank 0 has the folder. It is never committed, so the next start removes one that a killed run has left.
    folder: Option<StagedDir>,
}

impl Drop for Version {
    fn drop(&mut self) {
        if self.folder.is_some() {
            self.server.client.unload(&self.server.weights);
        }
    }
}

impl<'run> SamplingServer<'run> {
    pub fn new(
        url: &str,
        recipe: &Recipe,
        generator: &Generator,
        report: &'run dyn Reporter,
    ) -> Result<Self> {
        let output_dir = recipe.output.dir.as_deref().unwrap_or(Path::new("."));
        Ok(Self {
            client: Arc::new(Client::new(url, recipe.train.timeout.0)),
            // The server has its own working directory.
            output_dir: std::path::absolute(output_dir).writing(output_dir)?,
            probe_prompt: generator.tokenizer.encode_from_start(PROBE_TEXT).map_err(Error::Failure)?,
            version: None,
            report,
        })
    }

    /// Collective. Exports the policy, and has the server load it.
    fn send(&self, engine: &mut Engine, policy: &Model) -> Result<Version> {
        let gives_up = || self.report.wants_stop();
        let mut folder = None;
        let (base_model, name, path): (ServedModel, String, String) = engine.world.on_first_rank(|| {
            let base_model = self.client.base_model(&gives_up)?;
            let path =
                folder.insert(StagedDir::new(&self.output_dir.join("weights"))?).path().join("weights");
            let unique =
                getrandom::u64().map_err(|error| Error::Failure(format!("no random number: {error}")))?;
            let name = format!("zrl-{}-{unique:016x}", policy.updates());
            write_text(&name_file_of(&path), &name)?;
            Ok((base_model, name, path.to_string_lossy().into_owned()))
        })?;
        if !base_model.is_on_zrl() {
            require_loadable(&policy.spec)?;
        }
        engine.export(policy, Path::new(&path), Dtype::Auto)?;

        let spec = &policy.spec;
        let adapts_experts = spec.lora.keys().any(|id| spec.params[id.0].role == ParamRole::Expert);
        let is_named = spec.has_adapter() || base_model.is_on_zrl();
        let weights = ExportedWeights { name, folder: path, is_named, adapts_experts };
        let server = LoadedServer {
            client: self.client.clone(),
            base_model,
            weights,
            vocabulary: policy.spec.vocabulary,
        };
        let version = Version { updates: policy.updates(), server: Arc::new(server), folder };
        engine.world.enter("the sending of weights to the server");
        engine.world.on_first_rank(|| self.client.load(&version.server.weights, &gives_up))?;
        self.client.note_load();
        Ok(version)
    }

    fn send_and_check(
        &self,
        engine: &mut Engine,
        policy: &mut Model,
        sampling: &Sampling,
        is_first: bool,
    ) -> Result<Version> {
        let version = self.send(engine, policy)?;
        let probe = Probe {
            server: &version.server,
            prompt: &self.probe_prompt,
            sampler: sampling.sampler,
            report: self.report,
        };
        if is_first && !version.server.base_model.is_on_zrl() {
            engine.world.on_first_rank(|| probe.require_processed_logprobs())?;
        }
        // A new adapter changes nothing yet, so only a later version can show that the server ignores a part of it.
        probe.require_same_policy(engine, policy, sampling.micro_tokens)?;
        Ok(version)
    }
}

/// Returns the file beside an export that holds the name under which it is to be served. A client that has written this file has
/// shown `zrl serve` that the export is its own.
pub(crate) fn name_file_of(export: &Path) -> PathBuf {
    export.with_added_extension("served-as")
}

/// Refuses the parts of an adapter that vLLM cannot load.
fn require_loadable(spec: &ModelSpec) -> Result<()> {
    let advice = "or unset generation.server";
    if !spec.token_rows.is_empty() {
        bad_input!(
            "vLLM cannot load an adapter that trains rows of the embedding matrix, as this one does for lora.train_tokens. \
             Teach the model those tokens with zrl sft and merge that adapter first, {advice}"
        );
    }
    if spec.has_adapter() && spec.params.iter().any(|param| param.copy_of.is_some()) {
        bad_input!("vLLM cannot load an adapter with lora.modules_to_save. Remove that key, {advice}");
    }
    Ok(())
}

impl<'run> RolloutSource<'run> for SamplingServer<'run> {
    fn open(
        &mut self,
        generator: &Generator<'run>,
        engine: &mut Engine,
        policy: &mut Model,
        _: GenerationSize,
    ) -> Result<Result<Queue<'run>>> {
        let sampling = &generator.sampling;
        let is_first = self.version.is_none();
        // An old export goes first, so that the file system needs room for one only.
        let version = match self.version.take().filter(|version| version.updates == policy.updates()) {
            Some(version) => version,
            None => self.send_and_check(engine, policy, sampling, is_first)?,
        };
        let server = self.version.insert(version).server.clone();
        let template = CompletionRequest {
            stop_tokens: generator.stops.tokens.clone(),
            stop_strings: generator.stops.strings.clone(),
            ..CompletionRequest::new(sampling.sampler, sampling.max_tokens, server.vocabulary)
        };
        Ok(Ok(Box::new(RequestPool::new(
            server,
            template,
            generator.stop_check(),
            sampling.batch_size,
            self.report,
        ))))
    }
}
