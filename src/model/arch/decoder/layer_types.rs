//! Reads from a config.json which layers have a sliding window, or are of another special type.

use crate::model::hf::config::{ConfigResult, HfConfig, MAX_COUNT};

pub(super) const FULL: &str = "full_attention";
pub(super) const SLIDING: &str = "sliding_attention";

/// The sliding window of each layer: the most tokens that a query attends to, itself included.
pub(super) type Windows = Vec<Option<usize>>;

pub(super) fn layer_count(config: &HfConfig) -> ConfigResult<usize> {
    Ok(config.size("num_hidden_layers", MAX_COUNT)? as usize)
}

/// Returns for each layer whether `layer_types` calls it `special`. A config without that key follows the family's rule,
/// `otherwise`.
pub(super) fn layers_of_type(
    config: &HfConfig,
    special: &str,
    otherwise: impl Fn(usize) -> bool,
) -> ConfigResult<Vec<bool>> {
    let count = layer_count(config)?;
    let Some(kinds) = config.get("layer_types").as_array() else {
        return Ok((0..count).map(otherwise).collect());
    };
    if let Some(kind) = kinds.iter().find(|kind| *kind != FULL && *kind != special) {
        return Err(format!("layer_types has {kind}, which is not implemented"));
    }
    if kinds.len() != count {
        return Err("layer_types does not have one entry for each of num_hidden_layers".into());
    }
    Ok(kinds.iter().map(|kind| kind == special).collect())
}

/// Gives the config's `sliding_window`, if it has one, to the layers for which `slides` is true.
pub(super) fn windows(config: &HfConfig, slides: impl Fn(usize) -> bool) -> ConfigResult<Windows> {
    let window = || config.optional_size("sliding_window", i64::from(i32::MAX));
    let of_layer = |layer| Ok(if slides(layer) { window()?.map(|window| window as usize) } else { None });
    (0..layer_count(config)?).map(of_layer).collect()
}

/// Gives the sliding window to the layers that `layer_types` names, or else to those for which `otherwise` is true.
pub(super) fn windows_by_type(config: &HfConfig, otherwise: impl Fn(usize) -> bool) -> ConfigResult<Windows> {
    let special = if config.get("sliding_window").is_null() { FULL } else { SLIDING };
    let slides = layers_of_type(config, special, otherwise)?;
    windows(config, |layer| slides[layer])
}
