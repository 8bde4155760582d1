//! A LoRA adapter (Hu et al., 2021): which layers it updates and how, under PEFT's names.

use std::collections::{BTreeMap, BTreeSet};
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

const HALVES: [(&str, ParamRole); 2] = [("lora_A", ParamRole::Down), ("lora_B", ParamRole::Up)];

#[derive(Clone)]
pub(crate) struct Adapter {
    pub(super) config: PeftConfig,
    /// The rank of each adapted weight's update, by the weight's index.
    ranks: BTreeMap<usize, usize>,
    /// Absent for a new adapter.
    pub(super) saved: Option<(Rc<Repo>, Rc<TensorFile>)>,
    /// Of a new adapter's values.
    pub(super) seed: u64,
}

impl Adapter {
    /// For the stages from `first_stage` on.
    pub(super) fn new(
        base: &ModelSpec,
        settings: &LoraSettings,
        first_stage: usize,
        seed: u64,
    ) -> Result<Self> {
        let (mut chosen, rank) = (targets(base, settings)?, settings.rank.unwrap_or(LoraSettings::RANK));
        chosen.retain(|&index| base.params[index].stage >= first_stage);
        if chosen.is_empty() {
            bad_input!("no layer in lora.targets is among train.last_layers");
        }
        // PEFT takes a layer's last word for all layers that end in it.
        let last_word = |param: &Param| module(param).rsplit('.').next().unwrap_or_default().to_owned();
        let mut modules: BTreeSet<_> = chosen.iter().map(|&index| last_word(&base.params[index])).collect();
        if base
            .params
            .iter()
            .filter(|param| param.is_matrix_of_a_block() && modules.contains(&last_word(param)))
            .count()
            > chosen.len()
        {
            modules = chosen.iter().map(|&index| module(&base.params[index]).into()).collect();
        }
        let config = PeftConfig::new(
            rank,
            settings.alpha.unwrap_or(LoraSettings::ALPHA),
            settings.dropout.unwrap_or(0.0),
            settings.rslora.unwrap_or(false),
            modules,
            base.has_encoder(),
        );
        Ok(Self { config, ranks: chosen.into_iter().map(|index| (index, rank)).collect(), saved: None, seed })
    }

    pub(super) fn open(
        base: &ModelSpec,
        config: PeftConfig,
        repo: Repo,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let lack = || repo.lacks(&format!("{ADAPTER_WEIGHTS} (.bin weights are not read)"));
        let file = TensorFile::open(&repo.find(ADAPTER_WEIGHTS, report)?.ok_or_else(lack)?)?;
        let shapes =
            file.names().into_iter().map(|name| Ok((name.clone(), file.describe(&name)?.0.to_vec())));
        let ranks = ranks_of(base, &config, shapes.collect::<Result<_>>()?)
            .map_err(|reason| Error::Input(format!("the adapter {} {reason}", repo.name())))?;
        Ok(Self { config, ranks, saved: Some((Rc::new(repo), Rc::new(file))), seed: 0 })
    }

    /// The adapter whose tensors a checkpoint lists, with the values of a new one.
    pub(super) fn of_names(base: &ModelSpec, folder: &Path, names: &[String], seed: u64) -> Result<Self> {
        let config = PeftConfig::read(&folder.join(ADAPTER_CONFIG))?;
        let adapted =
            linear_layers(base).filter(|(_, param)| names.contains(&tensor_name(param, HALVES[0].0)));
        let ranks = adapted.map(|(index, param)| (index, config.rank_of(module(param)))).collect();
        Ok(Self { config, ranks, saved: None, seed })
    }

    /// Training goes on in the adapter's own shape, so `[lora]` may change its dropout and nothing else.
    pub(super) fn continued(
        mut self,
        base: &ModelSpec,
        settings: &LoraSettings,
        first_stage: usize,
    ) -> Result<Self> {
        let is_trained = |index: &&usize| base.params[**index].stage >= first_stage;
        let PeftConfig { r, lora_alpha, use_rslora, .. } = self.config;
        let differs = [
            ("rank", settings.rank.is_some_and(|rank| rank != r), Value::from(r)),
            ("alpha", settings.alpha.is_some_and(|alpha| alpha != lora_alpha), lora_alpha.into()),
            ("rslora", settings.rslora.is_some_and(|rslora| rslora != use_rslora), use_rslora.into()),
            (
                "targets",
                settings.targets.is_some()
                    && !targets(base, settings)?
                        .iter()
                        .filter(is_trained)
                        .eq(self.ranks.keys().filter(is_trained)),
                self.config.target_modules.clone(),
            ),
        ];
        if let Some((key, _, own)) = differs.into_iter().find(|(_, differs, _)| *differs) {
            bad_input!(
                "lora.{key} differs from model.adapter's, which is {own}. Leave it out to go on with that adapter, or \
                 merge it with `zrl export --merge` and train a new one on the result"
            );
        }
        self.config.lora_dropout = settings.dropout.unwrap_or(self.config.lora_dropout);
        Ok(self)
    }

    /// `base`, frozen, with this adapter's parameters.
    pub(super) fn attached_to(&self, base: &ModelSpec) -> ModelSpec {
        let mut model = base.clone();
        for param in &mut model.params {
            param.frozen = param.role != ParamRole::Score;
            if !param.frozen {
                param.name.insert_str(0, peft::PREFIX);
            }
        }
        let updates = self.ranks.iter().map(|(&index, &rank)| {
            let weight = &base.params[index];
            let [down, up] = [0, 1].map(|half| {
                let (word, role) = HALVES[half];
                model.attach(tensor_name(weight, word), &shapes(weight, rank)[half], role, weight.stage)
            });
            let (scale, dropout) = (self.config.scale_of(module(weight)), self.config.lora_dropout);
            (ParamId(index), LoraUpdate { down, up, scale, dropout })
        });
        let updates = Rc::new(updates.collect());
        model.lora = updates;
        model
    }

    /// `None` for a new adapter, which changes nothing yet.
    pub(super) fn fingerprint(&self, base: &ModelSpec, cache_dir: &Path) -> Result<Option<String>> {
        let scale = |&index: &usize| self.config.scale_of(module(&base.params[index]));
        let scales: Vec<_> = self.ranks.keys().map(scale).collect();
        let of_file = |(_, file): &(_, Rc<TensorFile>)| fingerprint_file(file.path(), cache_dir);
        Ok(self.saved.as_ref().map(of_file).transpose()?.map(|content| fingerprint(&(content, scales))))
    }

    pub fn dropout(&self) -> f64 {
        self.config.lora_dropout
    }

    /// Its settings, as `[lora]` would give them.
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

    pub fn repo(&self) -> Option<&Repo> {
        self.saved.as_ref().map(|(repo, _)| &**repo)
    }
}

fn linear_layers(base: &ModelSpec) -> impl Iterator<Item = (usize, &Param)> {
    base.params.iter().enumerate().filter(|(_, param)| param.role == ParamRole::Linear)
}

fn targets(base: &ModelSpec, settings: &LoraSettings) -> Result<Vec<usize>> {
    let patterns = settings.targets.as_ref().filter(|targets| !targets.is_just(LoraSettings::ALL_LINEAR));
    if let Some(patterns) = patterns {
        let names: Vec<_> = linear_layers(base).map(|(_, param)| module(param)).collect();
        patterns.require_used("lora.targets", "linear layer of a block", &names)?;
    }
    let is_chosen = |param: &Param| patterns.is_none_or(|patterns| patterns.matches(module(param)));
    Ok(linear_layers(base).filter(|(_, param)| is_chosen(param)).map(|(index, _)| index).collect())
}

/// The file's tensors decide which layers are adapted. Each must fit, and none may be left over.
fn ranks_of(
    base: &ModelSpec,
    config: &PeftConfig,
    mut found: BTreeMap<String, Vec<usize>>,
) -> Result<BTreeMap<usize, usize>, String> {
    let mut ranks = BTreeMap::new();
    for (index, weight) in linear_layers(base) {
        let names = HALVES.map(|(word, _)| tensor_name(weight, word));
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

fn module(weight: &Param) -> &str {
    weight.name.trim_end_matches(".weight")
}

fn tensor_name(weight: &Param, half: &str) -> String {
    format!("{}{}.{half}.weight", peft::PREFIX, module(weight))
}

fn shapes(weight: &Param, rank: usize) -> [[i64; 2]; 2] {
    [[rank as i64, weight.shape[1]], [weight.shape[0], rank as i64]]
}
