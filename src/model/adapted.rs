//! The weights that can take a LoRA update, with the names and shapes that PEFT gives the update's two matrices.
//!
//! PEFT adapts a linear layer as a module, and all experts of a layer as one parameter, through `target_parameters`.

use std::collections::BTreeSet;

use super::param::FusedExperts;
use super::peft::{PREFIX, PeftConfig};
use super::spec::MULTIMODAL_PREFIX;
use super::{ModelSpec, Param, ParamRole};

/// Returns the linear layers' weights, each with its index.
pub(super) fn linear_layers(base: &ModelSpec) -> impl Iterator<Item = (usize, &Param)> {
    base.params.iter().enumerate().filter(|(_, param)| param.role == ParamRole::Linear)
}

/// Returns the first matrix of each fused tensor of experts, which stands for the whole tensor, with its index.
pub(super) fn fused_experts(base: &ModelSpec) -> impl Iterator<Item = (usize, &Param)> {
    base.params
        .iter()
        .enumerate()
        .filter(|(index, param)| fused(param).is_some_and(|fused| fused.first.0 == *index))
}

/// Returns the weights that an adapter with this config may hold an update for.
pub(super) fn adaptable<'base>(base: &'base ModelSpec, config: &PeftConfig) -> Vec<(usize, &'base Param)> {
    let experts = fused_experts(base).filter(|(_, param)| config.targets_parameter(target_name(param)));
    linear_layers(base).chain(experts).collect()
}

/// Returns the name by which PEFT's settings refer to a weight: that of its module, or of its experts' fused tensor.
pub(super) fn target_name(weight: &Param) -> &str {
    fused(weight).map_or(weight.name.trim_end_matches(".weight"), |fused| &fused.name)
}

/// Returns the names of `lora_A` and `lora_B` in an adapter's file.
pub(super) fn tensor_names(weight: &Param, config: &PeftConfig) -> [String; 2] {
    let name = target_name(weight);
    let module = match name.rsplit_once('.').filter(|_| weight.slice.is_some()) {
        // PEFT wraps the experts' module once for each parameter, and the first wrapper ends up inside the second.
        Some((module, "gate_up_proj")) if config.targets_parameter(&format!("{module}.down_proj")) => {
            format!("{module}.base_layer")
        }
        Some((module, _)) => module.into(),
        None => name.into(),
    };
    ["lora_A", "lora_B"].map(|matrix| format!("{PREFIX}{module}.{matrix}.weight"))
}

/// Returns the shapes of `lora_A` and `lora_B`.
pub(super) fn tensor_shapes(weight: &Param, rank: usize) -> [[i64; 2]; 2] {
    let [experts, outputs, inputs] =
        fused(weight).map_or([1, weight.shape[0], weight.shape[1]], |fused| fused.shape);
    [[experts * rank as i64, inputs], [outputs, experts * rank as i64]]
}

/// Returns PEFT's `target_modules` for the `chosen` linear layers. PEFT applies a short name such as `q_proj` to every layer
/// that ends in it, a vision tower's too, so full names are used if short ones would match too many.
pub(super) fn target_modules(base: &ModelSpec, chosen: &[usize]) -> BTreeSet<String> {
    let short_name = |param: &Param| param.name.rsplit('.').nth(1).unwrap_or_default().to_owned();
    let short_names: BTreeSet<_> = chosen.iter().map(|&index| short_name(&base.params[index])).collect();
    let is_matched =
        |param: &&Param| param.is_matrix_of_a_block() && short_names.contains(&short_name(param));
    if base.prefix == MULTIMODAL_PREFIX || base.params.iter().filter(is_matched).count() > chosen.len() {
        full_names(base, chosen)
    } else {
        short_names
    }
}

pub(super) fn full_names(base: &ModelSpec, chosen: &[usize]) -> BTreeSet<String> {
    chosen.iter().map(|&index| target_name(&base.params[index]).into()).collect()
}

fn fused(weight: &Param) -> Option<&FusedExperts> {
    weight.slice.as_ref().map(|slice| &*slice.fused)
}
