//! The weights that can take a LoRA update, with the names and shapes that PEFT gives the update's two matrices.
//!
//! PEFT adapts a linear layer as a module, and a router, or all experts of a layer, as one parameter, through `target_parameters`.

use std::collections::BTreeSet;

use super::peft::{PREFIX, PeftConfig};
use crate::model::param::FusedExperts;
use crate::model::{ModelSpec, Param, ParamRole};

/// Mixtral's files have this name for the module that transformers and PEFT now call `mlp`.
pub(super) const MIXTRAL_MLP: &str = ".block_sparse_moe.";

/// Returns whether transformers has the weight in an `nn.Linear`. Of the routers, only Gemma 4's is one.
pub(super) fn is_linear_module(param: &Param) -> bool {
    param.role == ParamRole::Linear
        || (param.role == ParamRole::Router && param.name.ends_with(".proj.weight"))
}

/// Returns the linear layers' weights, each with its index.
pub(super) fn linear_layers(base: &ModelSpec) -> impl Iterator<Item = (usize, &Param)> {
    base.params.iter().enumerate().filter(|(_, param)| is_linear_module(param))
}

/// Returns each router, and the first matrix of each fused tensor of experts, which stands for the whole tensor.
pub(super) fn parameter_targets(base: &ModelSpec) -> impl Iterator<Item = (usize, &Param)> {
    base.params.iter().enumerate().filter(|(index, param)| {
        param.role == ParamRole::Router || fused(param).is_some_and(|fused| fused.first.0 == *index)
    })
}

/// Returns the weights that an adapter with this config may hold an update for.
pub(super) fn adaptable<'base>(base: &'base ModelSpec, config: &PeftConfig) -> Vec<(usize, &'base Param)> {
    let is_targeted = |param: &Param| match param.role {
        // An adapter from before transformers 5 lists its routers among its modules.
        ParamRole::Router => !is_linear_module(param),
        _ => config.targets_parameter(&target_name(param)),
    };
    linear_layers(base).chain(parameter_targets(base).filter(|(_, param)| is_targeted(param))).collect()
}

/// Returns the name by which PEFT's settings refer to a weight: that of its module, or else of the tensor that holds it.
pub(super) fn target_name(weight: &Param) -> String {
    match fused(weight) {
        Some(fused) => fused.name.clone(),
        None if is_linear_module(weight) => weight.name.trim_end_matches(".weight").into(),
        None => weight.name.replace(MIXTRAL_MLP, ".mlp."),
    }
}

/// Returns the names of `lora_A` and `lora_B` in an adapter's file.
pub(super) fn tensor_names(weight: &Param, config: &PeftConfig) -> [String; 2] {
    let name = target_name(weight);
    let module = match name.rsplit_once('.').filter(|_| !is_linear_module(weight)) {
        // PEFT wraps the experts' module once for each parameter, and the first wrapper ends up inside the second.
        Some((module, "gate_up_proj" | "up_proj"))
            if config.targets_parameter(&format!("{module}.down_proj")) =>
        {
            format!("{module}.base_layer")
        }
        Some((module, _)) => module.into(),
        None => name,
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
    let is_matched = |param: &&Param| {
        (param.is_matrix_of_a_block() || is_linear_module(param)) && short_names.contains(&short_name(param))
    };
    if base.is_multimodal() || base.params.iter().filter(is_matched).count() > chosen.len() {
        full_names(base, chosen)
    } else {
        short_names
    }
}

pub(super) fn full_names(base: &ModelSpec, chosen: &[usize]) -> BTreeSet<String> {
    chosen.iter().map(|&index| target_name(&base.params[index])).collect()
}

fn fused(weight: &Param) -> Option<&FusedExperts> {
    weight.slice.as_ref().map(|slice| &*slice.fused)
}
