//! Estimates the memory and the FLOPs of a vision tower from config.json. Every tower is taken for a plain ViT.

use serde_json::Value;
use tch::Kind;

/// No tower lets more patches than this attend to each other, except for very large images.
const MOST_ATTENDED_PATCHES: f64 = 4096.0;

#[derive(Clone, Copy)]
pub(crate) struct TowerSize {
    layers: f64,
    width: f64,
    mlp_width: f64,
    /// The number of patches that become one token of the language model.
    patches_per_token: f64,
}

impl TowerSize {
    /// A key that the config leaves out is taken from SigLIP-400M, which most towers are.
    pub(in crate::model) fn of(config: &Value) -> Self {
        let own = &config["vision_config"];
        let first = |keys: &[&str]| keys.iter().find_map(|key| own[key].as_f64().or(config[key].as_f64()));
        let merged_side = first(&["scale_factor", "spatial_merge_size", "pooling_kernel_size"]);
        let pooled_side = || {
            Some(first(&["image_size"])? / first(&["patch_size"])? / first(&["mm_tokens_per_image"])?.sqrt())
        };
        Self {
            layers: own["depth"].as_f64().or(own["num_hidden_layers"].as_f64()).unwrap_or(27.0),
            width: own["hidden_size"].as_f64().unwrap_or(1152.0),
            mlp_width: own["intermediate_size"].as_f64().unwrap_or(4304.0),
            patches_per_token: merged_side.or_else(pooled_side).unwrap_or(4.0).powi(2),
        }
    }

    fn parameters(self) -> f64 {
        self.layers * self.width * (4.0 * self.width + 2.0 * self.mlp_width)
    }

    /// Returns the bytes of the weights, and of the activations for an image of so many `tokens`.
    pub(super) fn bytes(self, kind: Kind, tokens: usize) -> u64 {
        // Gated MLPs and the projector add up to half as many parameters again.
        let activations = tokens as f64 * self.patches_per_token * (12.0 * self.width + 3.0 * self.mlp_width);
        ((1.5 * self.parameters() + activations) * kind.elt_size_in_bytes() as f64) as u64
    }

    /// Returns the FLOPs of the forward pass for an image of so many `tokens`.
    pub fn flops(self, tokens: f64) -> f64 {
        let patches = tokens * self.patches_per_token;
        patches
            * (2.0 * self.parameters() + 4.0 * self.layers * self.width * patches.min(MOST_ATTENDED_PATCHES))
    }
}
