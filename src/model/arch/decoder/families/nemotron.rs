//! Nemotron-H, each of whose layers has one part: Mamba-2, attention without positions, an MLP or experts.

use serde_json::json;

use super::deepseek::grouped_choice;
use crate::model::arch::decoder::config::{DecoderConfig, LayerConfig, NormPlacement};
use crate::model::arch::decoder::family::Family;
use crate::model::arch::decoder::parts::{
    AttentionConfig, AttentionVariant, ExpertFiles, ExpertsConfig, MambaConfig, MlpConfig, MoeConfig,
    RouterKind, SharedExpert,
};
use crate::model::hf::config::{ConfigResult, HfConfig, MAX_COUNT, MAX_SIZE};
use crate::ops::Activation;

pub(super) const FAMILIES: &[Family] = &[Family {
    model_type: "nemotron_h",
    class: "NemotronHForCausalLM",
    classifier: None,
    defaults: || {
        json!({
            "layer_norm_epsilon": 1e-5, "num_key_value_heads": 8, "head_dim": 128, "mlp_hidden_act": "relu2",
            "ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "conv_kernel": 4,
            "use_conv_bias": true, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688,
            "moe_shared_expert_intermediate_size": 7688, "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1,
            "norm_topk_prob": true, "hybrid_override_pattern": "ME*-",
        })
    },
    configure: nemotron_h,
}];

/// Each kind of layer has a letter in `hybrid_override_pattern`, and a name and an older name in `layers_block_type`.
const KINDS: [(char, [&str; 2]); 4] = [
    ('M', ["linear_attention", "mamba"]),
    ('*', ["full_attention", "attention"]),
    ('-', ["mlp"; 2]),
    ('E', ["moe"; 2]),
];

fn nemotron_h(config: &HfConfig) -> ConfigResult<DecoderConfig> {
    let letters = letters_of_layers(config)?;
    let config = &config.overridden_by(
        &json!({ "num_hidden_layers": letters.len(), "rms_norm_eps": config.number("layer_norm_epsilon")? }),
    );
    config.require("mlp_hidden_act", json!("relu2"))?;
    let has_bias = config.flag("mlp_bias")?;
    let mlp = |key| -> ConfigResult<_> {
        Ok(MlpConfig {
            is_squared: true,
            has_bias,
            ..MlpConfig::new(config.size(key, MAX_SIZE)?, Activation::Relu)
        })
    };

    let mut layers = Vec::new();
    for letter in letters {
        let mut layer = LayerConfig::default();
        match letter {
            'M' => layer.mixer = Some(Box::new(MambaConfig::read(config)?)),
            '*' => {
                layer.mixer =
                    Some(Box::new(AttentionConfig::read(config, AttentionVariant::Plain)?.without_rope()))
            }
            '-' => layer.feed_forward = Some(Box::new(mlp("intermediate_size")?)),
            _ => {
                layer.feed_forward = Some(Box::new(moe(config, mlp("moe_shared_expert_intermediate_size")?)?))
            }
        }
        layers.push(layer);
    }
    let mut decoder = DecoderConfig::of_layers(config, layers)?;
    decoder.norm_placement = NormPlacement::OnlyPart;
    // transformers gives this embedding no padding row.
    decoder.padding_token = None;
    decoder.renamed = vec![
        ("embed_tokens.weight", "embeddings.weight"),
        ("norm", "norm_f"),
        ("input_layernorm", "norm"),
        ("gated_norm", "norm"),
        ("self_attn", "mixer"),
        ("mlp", "mixer"),
    ];
    // This module is for multi-token prediction.
    decoder.carried_modules.push("mtp".into());
    // PEFT refuses it, since Mamba's fused kernel reads its weight directly.
    decoder.layer_without_lora = Some("out_proj");
    Ok(decoder)
}

fn moe(config: &HfConfig, shared: MlpConfig) -> ConfigResult<MoeConfig> {
    let keys = ["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"];
    let mut experts = ExpertsConfig::read(config, keys, Activation::Relu, ExpertFiles::Ungated)?;
    experts.mlp.is_squared = true;
    experts.latent_size = config.optional_size("moe_latent_size", MAX_SIZE)?;
    Ok(MoeConfig {
        router: RouterKind::GroupedSigmoid(grouped_choice(config, experts)?),
        experts,
        shared: Some(SharedExpert::Plain(shared)),
    })
}

/// Returns the letter of each layer's kind. As in transformers, `num_hidden_layers` has no say.
fn letters_of_layers(config: &HfConfig) -> ConfigResult<Vec<char>> {
    let listed = ["layer_types", "layers_block_type"].into_iter().find_map(|key| config.get(key).as_array());
    let letters: Option<Vec<_>> = match listed {
        Some(names) => names
            .iter()
            .map(|name| {
                KINDS.iter().find(|(_, known)| known.iter().any(|known| name == known)).map(|kind| kind.0)
            })
            .collect(),
        None => config.get("hybrid_override_pattern").as_str().map(|pattern| pattern.chars().collect()),
    };
    let is_valid = |letters: &Vec<char>| {
        (1..=MAX_COUNT as usize).contains(&letters.len())
            && letters.iter().all(|letter| KINDS.iter().any(|kind| kind.0 == *letter))
    };
    letters.filter(is_valid).ok_or_else(|| {
        "layers_block_type or hybrid_override_pattern must list layers of Mamba-2 (M), attention (*), MLPs (-) and experts (E)".into()
    })
}
