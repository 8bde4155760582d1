//! A LoRA adapter (Hu et al., 2021): which layers it updates and how, under PEFT's tensor names.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::rc::Rc;

use serde_json::{Value, json};

use super::adapter_file::AdapterFile;
use super::extras::{Extras, is_tied, saved_params, vocab_modules};
use super::peft::{self, ADAPTER_CONFIG, ADAPTER_WEIGHTS, PeftConfig};
use super::targets::Targets;
use super::weights::{
    adaptable, full_names, is_linear_module, target_modules, target_name, tensor_names, tensor_shapes,
};
use crate::error::{Error, Result, bad_input};
use crate::hub::Repo;
use crate::model::{ModelSpec, ParamRole};
use crate::ops::{LoraUpdate, ParamId};
use crate::recipe::LoraSettings;
use crate::reporter::Reporter;
use crate::storage::{fingerprint, fingerprint_file};

const HEAD_MODULE: &str = "lm_head";

/// The structure of a LoRA adapter and the source of its values, without the values themselves.
#[derive(Clone)]
pub(crate) struct Adapter {
    pub(in crate::model) config: PeftConfig,
    /// The rank of each adapted weight's update, by the weight's index.
    ranks: BTreeMap<usize, usize>,
    pub(in crate::model) extras: Extras,
    /// The repository and weights file of a saved adapter, or `None` for a new one.
    pub(in crate::model) saved: Option<(Rc<Repo>, Rc<AdapterFile>)>,
    /// The seed of a new adapter's initial values.
    pub(in crate::model) seed: u64,
}

impl Adapter {
    /// Makes a new adapter on the weights of `targets`, in the stages from `first_stage` on. It
    /// also trains the rows of `tokens` in the embedding and the head.
    pub(in crate::model) fn new(
        base: &ModelSpec,
        settings: &LoraSettings,
        targets: Targets,
        first_stage: usize,
        tokens: &BTreeSet<u32>,
        seed: u64,
    ) -> Result<Self> {
        let Targets { modules: mut chosen, parameters: mut experts, joins_gate_and_up } = targets;
        let rank = settings.rank.unwrap_or(LoraSettings::RANK);
        chosen.retain(|&index| base.params[index].stage >= first_stage);
        experts.retain(|&index| base.params[index].stage >= first_stage);
        if chosen.is_empty() && experts.is_empty() {
            bad_input!("no layer in lora.targets is among train.last_layers");
        }

        let mut config = PeftConfig::new(
            rank,
            settings.alpha.unwrap_or(LoraSettings::ALPHA),
            settings.dropout.unwrap_or(0.0),
            settings.rslora.unwrap_or(false),
            target_modules(base, &chosen),
            base.has_encoder(),
        );
        config.set_target_parameters(full_names(base, &experts));
        if joins_gate_and_up {
            config.join_gate_and_up(2.0);
        }
        config.check_dropout().map_err(|reason| Error::Input(format!("[lora]: {reason}")))?;
        set_extras(&mut config, base, settings.modules_to_save.clone().unwrap_or_default(), tokens)?;
        let extras = Extras::of(base, &config).map_err(|reason| Error::Input(format!("[lora]: {reason}")))?;
        let with_rank = |index: usize| (index, config.rank_of(&target_name(&base.params[index])));
        let ranks = chosen.into_iter().chain(experts).map(with_rank).collect();
        Ok(Self { config, ranks, extras, saved: None, seed })
    }

    /// Opens a saved adapter, and checks its tensors against `base`.
    pub(in crate::model) fn open(
        base: &ModelSpec,
        mut config: PeftConfig,
        repo: Repo,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let missing = || repo.lacks(&format!("{ADAPTER_WEIGHTS} (.bin weights are not read)"));
        let path = repo.find(ADAPTER_WEIGHTS, report)?.ok_or_else(missing)?;
        let file = AdapterFile::open(&path, base, &mut config, repo.name())?;
        let mut found = file.shapes()?;
        // A language model's adapter can start a reward model, which has no use for what it trained of the LM head.
        if base.classifier.is_some() && !config.classifies() {
            config.forget_module(HEAD_MODULE);
            found.retain(|name, _| !name.starts_with(&format!("{}{HEAD_MODULE}.", peft::PREFIX)));
        }

        let invalid = |reason: String| Error::Input(format!("the adapter {} {reason}", repo.name()));
        let extras =
            Extras::of(base, &config).map_err(|reason| invalid(format!("cannot be used: {reason}")))?;
        let ranks = ranks_of(base, &config, &extras, found).map_err(invalid)?;
        Ok(Self { config, ranks, extras, saved: Some((Rc::new(repo), Rc::new(file))), seed: 0 })
    }

    /// Rebuilds the adapter whose tensor `names` a checkpoint lists. Its values are those of a new adapter.
    pub(in crate::model) fn from_tensor_names(
        base: &ModelSpec,
        folder: &Path,
        names: &[String],
        seed: u64,
    ) -> Result<Self> {
        let config = PeftConfig::read(&folder.join(ADAPTER_CONFIG))?;
        let adapted = adaptable(base, &config)
            .into_iter()
            .filter(|(_, param)| names.contains(&tensor_names(param, &config)[0]));
        let ranks = adapted.map(|(index, param)| (index, config.rank_of(&target_name(param)))).collect();
        let extras = Extras::of(base, &config).map_err(Error::Input)?;
        Ok(Self { config, ranks, extras, saved: None, seed })
    }

    /// Prepares a saved adapter for further training. Its structure is fixed, so `[lora]` may change its
    /// dropout and nothing else. `listed_tokens` are those that `lora.train_tokens` lists.
    pub(in crate::model) fn continued(
        mut self,
        base: &ModelSpec,
        settings: &LoraSettings,
        first_stage: usize,
        listed_tokens: &BTreeSet<u32>,
    ) -> Result<Self> {
        let is_trained = |index: &&usize| base.params[**index].stage >= first_stage;
        let PeftConfig { r, lora_alpha, use_rslora, .. } = self.config;
        let differs_from = |wanted: &[usize], are_modules: bool| {
            let saved =
                self.ranks.keys().filter(|&&index| is_linear_module(&base.params[index]) == are_modules);
            !wanted.iter().filter(is_trained).eq(saved.filter(is_trained))
        };
        // An adapter of version 0.1 has only linear layers for the same `lora.targets`.
        let choices = [true, false].map(|follows_peft| Targets::choose(base, settings, follows_peft));
        let [with_experts, without_experts] = &choices;
        let wanted = without_experts.as_ref().or(with_experts.as_ref()).map_err(Clone::clone)?;
        let targets_differ = settings.targets.is_some()
            && choices.iter().flatten().all(|wanted| differs_from(&wanted.modules, true));
        let experts_differ = settings.target_parameters.is_some() && differs_from(&wanted.parameters, false);
        let wanted = saved_params(base, settings.modules_to_save.as_deref().unwrap_or_default());
        let saves_less = !wanted.iter().all(|param| self.extras.saves(param.id));
        let model = self.attached_to(base);
        let differs = [
            ("rank", settings.rank.is_some_and(|rank| rank != r), Value::from(r)),
            ("alpha", settings.alpha.is_some_and(|alpha| alpha != lora_alpha), lora_alpha.into()),
            ("rslora", settings.rslora.is_some_and(|rslora| rslora != use_rslora), use_rslora.into()),
            ("targets", targets_differ, self.config.target_modules.clone()),
            ("target_parameters", experts_differ, json!(self.config.target_parameters())),
            ("modules_to_save", saves_less, json!(self.config.modules_to_save())),
            (
                "train_tokens",
                !listed_tokens.iter().all(|&token| model.trains_token(token)),
                json!(self.config.trained_tokens()),
            ),
        ];
        if let Some((key, _, saved)) = differs.into_iter().find(|(_, differs, _)| *differs) {
            bad_input!(
                "lora.{key} differs from model.adapter's, which is {saved}. Leave it out to go on with that adapter, or \
                 merge it with `zrl export --merge` and train a new one on the result"
            );
        }

        self.config.lora_dropout = settings.dropout.unwrap_or(self.config.lora_dropout);
        self.config.check_dropout().map_err(|reason| Error::Input(format!("[lora]: {reason}")))?;
        Ok(self)
    }

    /// Returns `base` with this adapter's parameters added. All of the base is frozen, except a reward model's
    /// head.
    pub(in crate::model) fn attached_to(&self, base: &ModelSpec) -> ModelSpec {
        let mut model = base.clone();
        for param in &mut model.params {
            param.frozen = param.role != ParamRole::Score;
            if !param.frozen {
                param.name.insert_str(0, peft::PREFIX);
            }
        }

        let mut updates = HashMap::new();
        for (&index, &rank) in &self.ranks {
            let weight = &base.params[index];
            let [down_shape, up_shape] = tensor_shapes(weight, rank);
            let [down_name, up_name] = tensor_names(weight, &self.config);
            let down = model.attach(down_name, &down_shape, ParamRole::Down, weight.stage);
            let up = model.attach(up_name, &up_shape, ParamRole::Up, weight.stage);
            // PEFT also adapts weights that no gradient reaches. Their tensors need no optimizer state, and must not decay.
            for id in [down, up] {
                model.params[id.0].frozen = weight.frozen;
            }
            let scale = self.config.scale_of(&target_name(weight));
            updates.insert(ParamId(index), LoraUpdate { down, up, scale, dropout: self.config.lora_dropout });
        }
        model.lora = Rc::new(updates);
        self.extras.attach_to(&mut model);

        // A saved module that no gradient reaches stays frozen too.
        for param in &mut model.params {
            param.frozen |= param.copy_of.is_some_and(|original| base.params[original.0].frozen);
        }
        model
    }

    /// Returns a hash of the adapter's weights and scales, or `None` for a new adapter, which does not change
    /// the base yet.
    pub(in crate::model) fn fingerprint(&self, base: &ModelSpec, cache_dir: &Path) -> Result<Option<String>> {
        let Some((_, file)) = &self.saved else { return Ok(None) };
        let scale = |&index: &usize| self.config.scale_of(&target_name(&base.params[index]));
        let scales: Vec<_> = self.ranks.keys().map(scale).collect();
        let content = fingerprint_file(file.path(), cache_dir)?;
        Ok(Some(fingerprint(&(content, scales))))
    }

    /// Returns this new adapter without the token rows that it would train.
    pub(in crate::model) fn without_token_rows(mut self, base: &ModelSpec) -> Result<Self> {
        self.config.remove_trainable_token_indices();
        self.extras = Extras::of(base, &self.config).map_err(Error::Input)?;
        Ok(self)
    }

    pub fn largest_rank(&self) -> usize {
        self.ranks.values().copied().max().unwrap_or(0)
    }

    pub fn dropout(&self) -> f64 {
        self.config.lora_dropout
    }

    /// Returns the adapter's settings under the keys of the recipe's `[lora]` section.
    pub fn describe(&self) -> Vec<(&'static str, Value)> {
        let PeftConfig { r, lora_alpha, lora_dropout, use_rslora, target_modules, .. } = &self.config;
        let extras = [
            ("target_parameters", json!(self.config.target_parameters())),
            ("modules_to_save", json!(self.config.modules_to_save())),
            ("train_tokens", json!(self.config.trained_tokens())),
        ];
        let mut settings = vec![
            ("rank", (*r).into()),
            ("alpha", (*lora_alpha).into()),
            ("dropout", (*lora_dropout).into()),
            ("rslora", (*use_rslora).into()),
            ("targets", target_modules.clone()),
        ];
        settings.extend(extras.into_iter().filter(|(_, listed)| listed.get(0).is_some()));
        if self.saved.is_none() && self.config.has_patterns() {
            settings.push(("gate_up_rank", (2 * r).into()));
        }
        settings
    }

    /// Returns the repository of a saved adapter.
    pub fn repo(&self) -> Option<&Repo> {
        self.saved.as_ref().map(|(repo, _)| &**repo)
    }
}

/// Writes the saved modules and the trained tokens into `config`, in a form that PEFT loads.
fn set_extras(
    config: &mut PeftConfig,
    base: &ModelSpec,
    mut modules: Vec<String>,
    tokens: &BTreeSet<u32>,
) -> Result<()> {
    let is_score_head = |module: &String| base.classifier.is_some() && module == "score";
    let matches_nothing = |module: &&String| saved_params(base, std::slice::from_ref(module)).is_empty();
    if let Some(module) = modules.iter().filter(|module| !is_score_head(module)).find(matches_nothing) {
        bad_input!(
            "`{module}` in lora.modules_to_save names no module. They have names such as lm_head and embed_tokens"
        );
    }

    let vocab_matrices = vocab_modules(base);
    let unsaved =
        vocab_matrices.iter().filter(|vocab_matrix| !modules.iter().any(|module| vocab_matrix.is_in(module)));
    let unsaved: Vec<String> = unsaved.map(|vocab_matrix| vocab_matrix.short_module_name().into()).collect();
    if !tokens.is_empty() && !unsaved.is_empty() {
        if !is_tied(base) {
            config.set_trainable_token_indices(
                unsaved.into_iter().map(|module| (module, json!(tokens))).collect(),
            );
        } else if unsaved.len() == vocab_matrices.len() {
            config.set_trainable_token_indices(json!(tokens));
        } else {
            // PEFT cannot train rows of one tied module while it saves the other, so both are saved.
            modules.extend(unsaved);
        }
    }
    if base.is_multimodal() {
        // PEFT would apply a short name to the towers too.
        let saved = saved_params(base, &modules);
        let in_full =
            saved.iter().filter_map(|param| modules.iter().find_map(|module| param.full_name_of(module)));
        modules = BTreeSet::from_iter(in_full).into_iter().collect();
    }
    config.set_modules_to_save(&modules);
    Ok(())
}

/// Returns the rank of each weight that a file adapts, given the shapes `found` in it. Every tensor must fit
/// the model, and none may be left over.
fn ranks_of(
    base: &ModelSpec,
    config: &PeftConfig,
    extras: &Extras,
    mut found: BTreeMap<String, Vec<usize>>,
) -> Result<BTreeMap<usize, usize>, String> {
    let mut ranks = BTreeMap::new();
    for (index, weight) in adaptable(base, config) {
        let names = tensor_names(weight, config);
        if !names.iter().any(|name| found.contains_key(name)) {
            continue;
        }
        let rank = config.rank_of(&target_name(weight));
        for (name, wanted) in names.iter().zip(tensor_shapes(weight, rank)) {
            take_tensor(&mut found, name, &wanted)?;
        }
        ranks.insert(index, rank);
    }
    for (name, wanted) in extras.tensors(base) {
        take_tensor(&mut found, &name, &wanted)
            .map_err(|reason| format!("{reason} (modules_to_save or trainable tokens)"))?;
    }

    if let Some(head) = base.params.iter().find(|param| param.role == ParamRole::Score && config.classifies())
    {
        let shape = found.remove(&format!("{}{}", peft::PREFIX, head.name));
        if shape != Some(vec![1, head.len()]) {
            return Err("holds no head of one score for this model".into());
        }
    }

    match found.keys().next() {
        Some(name) => {
            Err(format!("holds {name}, which is not part of an update of one of this model's linear layers"))
        }
        None if ranks.is_empty() => Err("holds no tensor".into()),
        None => Ok(ranks),
    }
}

/// Removes a tensor from those `found` in an adapter's file. It must be there, with the wanted shape.
fn take_tensor(found: &mut BTreeMap<String, Vec<usize>>, name: &str, wanted: &[i64]) -> Result<(), String> {
    let shape = found.remove(name).ok_or_else(|| format!("lacks {name}"))?;
    if !shape.iter().map(|&size| size as i64).eq(wanted.iter().copied()) {
        return Err(format!(
            "has {name} as {shape:?}, where this model needs {wanted:?}. Is it another model's?"
        ));
    }
    Ok(())
}
