//! OLMo 2 and 3, which normalise the output of each part and not its input.

use serde_json::json;

use crate::model::arch::decoder::config::{DecoderConfig, NormPlacement};
use crate::model::arch::decoder::family::Family;
use crate::model::arch::decoder::layer_types::{SLIDING, windows_by_type};
use crate::model::arch::decoder::parts::{AttentionConfig, AttentionVariant, MixerConfig, MlpConfig};
use crate::model::arch::rope;
use crate::model::hf::config::{ConfigResult, HfConfig};

pub(super) const FAMILIES: &[Family] = &[
    Family {
        model_type: "olmo2",
        class: "Olmo2ForCausalLM",
        classifier: Some("Olmo2ForSequenceClassification"),
        defaults: || {
            json!({
                "rms_norm_eps": 1e-5, "pad_token_id": 1,
            })
        },
        configure: olmo2,
    },
    Family {
        model_type: "olmo3",
        class: "Olmo3ForCausalLM",
        classifier: Some("Olmo3ForSequenceClassification"),
        defaults: || {
            json!({
                "rms_norm_eps": 1e-5, "pad_token_id": 1, "sliding_window": 4096, "rope_theta": 5e5,
                "default_theta": 5e5,
            })
        },
        configure: olmo3,
    },
];

fn olmo2(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    let attention = AttentionConfig::read_with_bias(config, AttentionVariant::NormedProjections)?;
    olmo(config, |_| attention.with_window(None))
}

fn olmo3(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    let global = AttentionConfig::read_with_bias(config, AttentionVariant::NormedProjections)?;
    // transformers gives an older config's `rope_theta` to the global layers alone.
    let local =
        global.with_rope(rope::for_layer_type(config, SLIDING, "default_theta", global.heads.head_dim)?);
    let windows = windows_by_type(config, |layer| (layer + 1) % 4 != 0)?;
    olmo(config, |layer| if windows[layer].is_some() { &local } else { &global }.with_window(windows[layer]))
}

fn olmo(config: &HfConfig, mixer: impl Fn(usize) -> Box<dyn MixerConfig>) -> ConfigResult<DecoderConfig> {
    let mlp = MlpConfig::read(config)?;
    let decoder = DecoderConfig::new(config, mixer, |_| Box::new(mlp))?;
    Ok(DecoderConfig { norm_placement: NormPlacement::Output, ..decoder })
}
