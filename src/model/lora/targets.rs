//! Chooses the weights that a new adapter updates, from `lora.targets` and `lora.target_parameters`.
//!
//! Before version 5, transformers had a linear layer for each expert of Mixtral, Qwen-MoE, DeepSeek and GLM, and one for the
//! router. PEFT still takes those layers' names, and "all-linear", to mean the fused tensors that have replaced them. So does zrl.

use super::extras::saved_params;
use super::weights::{is_linear_module, linear_layers, parameter_targets, target_name};
use crate::error::{Result, bad_input};
use crate::model::{ModelSpec, Param, ParamRole};
use crate::recipe::{LoraSettings, Patterns};

/// The chosen weights, by their indices in the base.
pub(in crate::model) struct Targets {
    /// The linear layers, which are PEFT's `target_modules`.
    pub modules: Vec<usize>,
    /// The routers and the fused tensors of experts, which are PEFT's `target_parameters`.
    pub parameters: Vec<usize>,
    /// Whether the experts' `gate_up_proj` was chosen as two layers, and so has twice the rank.
    pub joins_gate_and_up: bool,
}

impl Targets {
    /// With `follows_peft` false, `lora.targets` chooses only among the blocks' linear layers, as it did in version 0.1.
    pub fn choose(base: &ModelSpec, settings: &LoraSettings, follows_peft: bool) -> Result<Self> {
        let by_old_name = match (&settings.targets, &settings.target_parameters) {
            (Some(patterns), None) if follows_peft => Some(patterns),
            _ => None,
        };
        let mut targets = Self {
            modules: chosen_modules(base, settings, by_old_name.is_some())?,
            parameters: chosen_parameters(base, settings.target_parameters.as_ref())?,
            joins_gate_and_up: false,
        };
        if let Some(patterns) = by_old_name {
            targets.add_former_layers(base, patterns)?;
        }
        Ok(targets)
    }

    fn add_former_layers(&mut self, base: &ModelSpec, patterns: &Patterns) -> Result<()> {
        let is_chosen = |param: &Param| {
            patterns.is_just(LoraSettings::ALL_LINEAR) || patterns.matches_end(module_name(param))
        };
        for (index, param) in former_layers(base) {
            // The first expert's matrices stand for those of all.
            let is_gate = param.slice.as_ref().is_some_and(|slice| slice.fused.shape[1] > param.shape[0]);
            match &param.slice {
                Some(slice) if slice.first_row > 0 => continue,
                Some(_) if is_gate && is_chosen(param) != is_chosen(&base.params[index + 1]) => bad_input!(
                    "lora.targets names only one of the experts' gate and up projections, which share one tensor. Name both, or \
                     set lora.target_parameters = [] to leave the experts as they are"
                ),
                _ if is_chosen(param) => {
                    self.parameters.push(index);
                    self.joins_gate_and_up |= is_gate;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn module_name(param: &Param) -> &str {
    param.name.trim_end_matches(".weight")
}

/// Returns each layer's router and the matrices of its first expert, if PEFT knows them as former linear layers.
fn former_layers(base: &ModelSpec) -> impl Iterator<Item = (usize, &Param)> {
    let has_former_layers = base
        .params
        .iter()
        .any(|param| param.slice.as_ref().is_some_and(|slice| slice.fused.has_former_layers));
    base.params.iter().enumerate().filter(move |(_, param)| {
        has_former_layers
            && (param.role == ParamRole::Router
                || param.slice.as_ref().is_some_and(|slice| slice.expert == 0))
    })
}

/// As in PEFT, a saved module takes no LoRA update.
fn chosen_modules(base: &ModelSpec, settings: &LoraSettings, follows_peft: bool) -> Result<Vec<usize>> {
    let candidates =
        || linear_layers(base).filter(|(_, param)| follows_peft || param.role == ParamRole::Linear);
    let patterns = settings.targets.as_ref().filter(|targets| !targets.is_just(LoraSettings::ALL_LINEAR));
    if let Some(patterns) = patterns {
        let former = former_layers(base).filter(|_| follows_peft);
        let names: Vec<_> = candidates().chain(former).map(|(_, param)| module_name(param)).collect();
        patterns.require_used("lora.targets", "linear layer of a block", &names)?;
    }
    let is_refused =
        |param: &Param| base.layer_without_lora.is_some_and(|name| module_name(param).ends_with(name));
    let is_named = |param: &Param| patterns.is_some_and(|patterns| patterns.matches_end(module_name(param)));
    if let Some((_, param)) = candidates().find(|(_, param)| is_refused(param) && is_named(param)) {
        bad_input!(
            "lora.targets names {}, and PEFT would refuse to load an adapter on that layer",
            module_name(param)
        );
    }
    let is_chosen = |param: &Param| match patterns {
        _ if is_refused(param) => false,
        Some(patterns) if param.role == ParamRole::Router => patterns.matches_end(module_name(param)),
        Some(patterns) => patterns.matches(module_name(param)),
        None => true,
    };
    let saved = saved_params(base, settings.modules_to_save.as_deref().unwrap_or_default());
    let unsaved = candidates().filter(|(index, _)| saved.iter().all(|param| param.id.0 != *index));
    Ok(unsaved.filter(|(_, param)| is_chosen(param)).map(|(index, _)| index).collect())
}

fn chosen_parameters(base: &ModelSpec, patterns: Option<&Patterns>) -> Result<Vec<usize>> {
    let Some(patterns) = patterns.filter(|patterns| !patterns.is_empty()) else { return Ok(Vec::new()) };
    let candidates = || parameter_targets(base).filter(|(_, param)| !is_linear_module(param));
    let names: Vec<_> = candidates().map(|(_, param)| target_name(param)).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    if names.is_empty() {
        bad_input!("lora.target_parameters adapts experts and routers, and this model has none");
    }
    patterns.require_used("lora.target_parameters", "router or tensor of experts", &names)?;
    // A pattern such as "mlp" or "layers.3" has always meant the experts alone, so a router must be named.
    let is_chosen = |param: &Param| match &target_name(param) {
        name if param.role == ParamRole::Router => {
            patterns.matches_end(name) || patterns.matches_end(name.trim_end_matches(".weight"))
        }
        name => patterns.matches(name),
    };
    Ok(candidates().filter(|(_, param)| is_chosen(param)).map(|(index, _)| index).collect())
}
