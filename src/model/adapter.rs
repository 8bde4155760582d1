//! A LoRA adapter (Hu et al., 2021): which layers it updates and how, under PEFT's tensor names.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::rc::Rc;

use serde_json::Value;

use super::peft::{self, ADAPTER_CONFIG, ADAPTER_WEIGHTS, PeftConfig};
use super::{ModelSpec, Param, ParamRole, TensorFile};
use crate::error::{Error, Result, bad_input};
use crate::hub::Repo;
use crate::ops::{LoraUpdate, ParamId};
use crate::recipe::LoraSettings;
use crate::reporter::Reporter;
use crate::storage::{fingerprint, fingerprint_file};

/// PEFT's names for the down and up projections of an update.
const LORA_A: &str = "lora_A";
const LORA_B: &str = "lora_B";

/// The structure of a LoRA adapter and the source of its values, without the values themselves.
#[derive(Clone)]
pub(crate) struct Adapter {
    pub(super) config: PeftConfig,
    /// The rank of each adapted weight's update, by the weight's index.
    ranks: BTreeMap<usize, usize>,
    /// The repository and weights file of a saved adapter, or `None` for a new one.
    pub(super) saved: Option<(Rc<Repo>, Rc<TensorFile>)>,
    /// The seed of a new adapter's initial values.
    pub(super) seed: u64,
}

impl Adapter {
    /// Makes a new adapter on the layers that `settings` target, in the stages from `first_stage` on.
    pub(super) fn new(
        base: &ModelSpec,
        settings: &LoraSettings,
        first_stage: usize,
        seed: u64,
    ) -> Result<Self> {
        let mut chosen = targets(base, settings)?;
        let rank = settings.rank.unwrap_or(LoraSettings::RANK);
        chosen.retain(|&index| base.params[index].stage >= first_stage);
        if chosen.is_empty() {
            bad_input!("no layer in lora.targets is among train.last_layers");
        }

        let config = PeftConfig::new(
            rank,
            settings.alpha.unwrap_or(LoraSettings::ALPHA),
            settings.dropout.unwrap_or(0.0),
            settings.rslora.unwrap_or(false),
            target_modules(base, &chosen),
            base.has_encoder(),
        );
        Ok(Self { config, ranks: chosen.into_iter().map(|index| (index, rank)).collect(), saved: None, seed })
    }

    /// Opens a saved adapter, and checks its tensors against `base`.
    pub(super) fn open(
        base: &ModelSpec,
        config: PeftConfig,
        repo: Repo,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let missing = || repo.lacks(&format!("{ADAPTER_WEIGHTS} (.bin weights are not read)"));
        let file = TensorFile::open(&repo.find(ADAPTER_WEIGHTS, report)?.ok_or_else(missing)?)?;
        let shapes =
            file.names().into_iter().map(|name| Ok((name.clone(), file.describe(&name)?.0.to_vec())));
        let ranks = ranks_of(base, &config, shapes.collect::<Result<_>>()?)
            .map_err(|reason| Error::Input(format!("the adapter {} {reason}", repo.name())))?;
        Ok(Self { config, ranks, saved: Some((Rc::new(repo), Rc::new(file))), seed: 0 })
    }

    /// Rebuilds the adapter whose tensor `names` a checkpoint lists. Its values are those of a new adapter.
    pub(super) fn from_tensor_names(
        base: &ModelSpec,
        folder: &Path,
        names: &[String],
        seed: u64,
    ) -> Result<Self> {
        let config = PeftConfig::read(&folder.join(ADAPTER_CONFIG))?;
        let adapted = linear_layers(base).filter(|(_, param)| names.contains(&tensor_name(param, LORA_A)));
        let ranks = adapted.map(|(index, param)| (index, config.rank_of(module(param)))).collect();
        Ok(Self { config, ranks, saved: None, seed })
    }

    /// Prepares a saved adapter for further training. Its structure is fixed, so `[lora]` may change its
    /// dropout and nothing else.
    pub(super) fn continued(
        mut self,
        base: &ModelSpec,
        settings: &LoraSettings,
        first_stage: usize,
    ) -> Result<Self> {
        let is_trained = |index: &&usize| base.params[**index].stage >= first_stage;
        let PeftConfig { r, lora_alpha, use_rslora, .. } = self.config;
        let targets_differ = settings.targets.is_some()
            && !targets(base, settings)?.iter().filter(is_trained).eq(self.ranks.keys().filter(is_trained));
        let differs = [
            ("rank", settings.rank.is_some_and(|rank| rank != r), Value::from(r)),
            ("alpha", settings.alpha.is_some_and(|alpha| alpha != lora_alpha), lora_alpha.into()),
            ("rslora", settings.rslora.is_some_and(|rslora| rslora != use_rslora), use_rslora.into()),
            ("targets", targets_differ, self.config.target_modules.clone()),
        ];
        if let Some((key, _, saved)) = differs.into_iter().find(|(_, differs, _)| *differs) {
            bad_input!(
                "lora.{key} differs from model.adapter's, which is {saved}. Leave it out to go on with that adapter, or \
                 merge it with `zrl export --merge` and train a new one on the result"
            );
        }

        self.config.lora_dropout = settings.dropout.unwrap_or(self.config.lora_dropout);
        Ok(self)
    }

    /// Returns `base` with this adapter's parameters added. All of the base is frozen, except a reward model's
    /// head.
    pub(super) fn attached_to(&self, base: &ModelSpec) -> ModelSpec {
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
            let [down_shape, up_shape] = shapes(weight, rank);
            let down = model.attach(tensor_name(weight, LORA_A), &down_shape, ParamRole::Down, weight.stage);
            let up = model.attach(tensor_name(weight, LORA_B), &up_shape, ParamRole::Up, weight.stage);
            let scale = self.config.scale_of(module(weight));
            updates.insert(ParamId(index), LoraUpdate { down, up, scale, dropout: self.config.lora_dropout });
        }
        model.lora = Rc::new(updates);
        model
    }

    /// Returns a hash of the adapter's weights and scales, or `None` for a new adapter, which does not change
    /// the base yet.
    pub(super) fn fingerprint(&self, base: &ModelSpec, cache_dir: &Path) -> Result<Option<String>> {
        let Some((_, file)) = &self.saved else { return Ok(None) };
        let scale = |&index: &usize| self.config.scale_of(module(&base.params[index]));
        let scales: Vec<_> = self.ranks.keys().map(scale).collect();
        let content = fingerprint_file(file.path(), cache_dir)?;
        Ok(Some(fingerprint(&(content, scales))))
    }

    pub fn dropout(&self) -> f64 {
        self.config.lora_dropout
    }

    /// Returns the adapter's settings under the keys of the recipe's `[lora]` section.
    pub fn describe(&self) -> [(&'static str, Value); 5] {
        let PeftConfig { r, lora_alpha, lora_dropout, use_rslora, target_modules, .. } = &self.config;
        [
            ("rank", (*r).into()),
            ("alpha", (*lora_alpha).into()),
            ("dropout", (*lora_dropout).into()),
            ("rslora", (*use_rslora).into()),
            ("targets", target_modules.clone()),
        ]
    }

    /// Returns the repository of a saved adapter.
    pub fn repo(&self) -> Option<&Repo> {
        self.saved.as_ref().map(|(repo, _)| &**repo)
    }
}

/// Returns PEFT's `target_modules` for the `chosen` weights. PEFT applies a short name such as `q_proj` to every layer
/// that ends in it, so full names are used if short ones would match too many.
fn target_modules(base: &ModelSpec, chosen: &[usize]) -> BTreeSet<String> {
    let short_name = |param: &Param| module(param).rsplit('.').next().unwrap_or_default().to_owned();
    let short_names: BTreeSet<_> = chosen.iter().map(|&index| short_name(&base.params[index])).collect();
    let is_matched =
        |param: &&Param| param.is_matrix_of_a_block() && short_names.contains(&short_name(param));
    if base.params.iter().filter(is_matched).count() > chosen.len() {
        chosen.iter().map(|&index| module(&base.params[index]).into()).collect()
    } else {
        short_names
    }
}

/// Returns the weights that can take an adapter, each with its index.
fn linear_layers(base: &ModelSpec) -> impl Iterator<Item = (usize, &Param)> {
    base.params.iter().enumerate().filter(|(_, param)| param.role == ParamRole::Linear)
}

/// Returns the indices of the weights that `lora.targets` selects.
fn targets(base: &ModelSpec, settings: &LoraSettings) -> Result<Vec<usize>> {
    let patterns = settings.targets.as_ref().filter(|targets| !targets.is_just(LoraSettings::ALL_LINEAR));
    if let Some(patterns) = patterns {
        let names: Vec<_> = linear_layers(base).map(|(_, param)| module(param)).collect();
        patterns.require_used("lora.targets", "linear layer of a block", &names)?;
    }
    let is_chosen = |param: &Param| patterns.is_none_or(|patterns| patterns.matches(module(param)));
    Ok(linear_layers(base).filter(|(_, param)| is_chosen(param)).map(|(index, _)| index).collect())
}

/// Returns the rank of each weight that a file adapts, given the shapes `found` in it. Every tensor must fit
/// the model, and none may be left over.
fn ranks_of(
    base: &ModelSpec,
    config: &PeftConfig,
    mut found: BTreeMap<String, Vec<usize>>,
) -> Result<BTreeMap<usize, usize>, String> {
    let mut ranks = BTreeMap::new();
    for (index, weight) in linear_layers(base) {
        let names = [LORA_A, LORA_B].map(|matrix| tensor_name(weight, matrix));
        if !names.iter().any(|name| found.contains_key(name)) {
            continue;
        }
        let rank = config.rank_of(module(weight));
        for (name, wanted) in names.iter().zip(shapes(weight, rank)) {
            let shape = found.remove(name).ok_or_else(|| format!("lacks {name}"))?;
            if !shape.iter().map(|&size| size as i64).eq(wanted) {
                return Err(format!(
                    "has {name} as {shape:?}, where this model needs {wanted:?}. Is it another model's?"
                ));
            }
        }
        ranks.insert(index, rank);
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

/// Returns the name of the module that owns `weight`.
fn module(weight: &Param) -> &str {
    weight.name.trim_end_matches(".weight")
}

fn tensor_name(weight: &Param, matrix: &str) -> String {
    format!("{}{}.{matrix}.weight", peft::PREFIX, module(weight))
}

/// Returns the shapes of `lora_A` and `lora_B` for `weight`.
fn shapes(weight: &Param, rank: usize) -> [[i64; 2]; 2] {
    [[rank as i64, weight.shape[1]], [weight.shape[0], rank as i64]]
}
