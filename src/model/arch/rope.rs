//! Computes the RoPE frequencies that a config.json asks for, with any RoPE scaling.

use std::f32::consts::TAU;

use serde_json::Value;

use crate::model::hf::config::{ConfigResult, HfConfig};
use crate::ops::Rope;

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
const PARTIAL_FACTOR: &str = "partial_rotary_factor";
const QUERY_SCALING: &str = "llama_4_scaling_beta";
const AXES: &str = "mrope_section";
const KEYS_OF_ANY_TYPE: [&str; 9] = [
    "rope_type",
    "type",
    "rope_theta",
    PARTIAL_FACTOR,
    ORIGINAL_CONTEXT,
    "max_position_embeddings",
    QUERY_SCALING,
    AXES,
    "mrope_interleaved",
];

/// Returns the RoPE of the layers of one `layer_type`. `older_theta` is the key that holds their base frequency
/// in files from before transformers 5.
pub(super) fn for_layer_type(
    config: &HfConfig,
    layer_type: &str,
    older_theta: &str,
    head_dim: i64,
) -> ConfigResult<Rope> {
    let section = RopeSection::of(config, layer_type);
    let theta = match section.optional("rope_theta")? {
        Some(theta) => theta,
        None => config.number(older_theta)? as f32,
    };
    let fraction =
        section.keys[PARTIAL_FACTOR].as_f64().or(config.get(PARTIAL_FACTOR).as_f64()).unwrap_or(1.0);
    // Proportional RoPE pairs the elements of the whole head, and gives the pairs beyond the fraction no frequency.
    let is_proportional = section.rope_type() == "proportional";
    let width = if is_proportional { head_dim } else { (head_dim as f64 * fraction) as i64 };
    // In transformers, the other families ignore the factor.
    if fraction != 1.0 && !is_proportional && !config.has_default(PARTIAL_FACTOR) {
        return Err(format!("{PARTIAL_FACTOR} = {fraction} is not implemented"));
    }
    if theta <= 0.0 {
        return Err(format!("{older_theta} must be a positive number"));
    }
    // As in transformers, an odd width is rounded up to whole pairs.
    if width < 2 || width + width % 2 > head_dim {
        return Err(format!(
            "head_dim and {PARTIAL_FACTOR} leave {width} elements of a head to rotate, which \
             must be from 2 to head_dim, in whole pairs"
        ));
    }

    let mut plain: Vec<_> =
        (0..width).step_by(2).map(|index| theta.powf(index as f32 / width as f32).recip()).collect();
    if is_proportional {
        let rotated_pairs = ((head_dim as f64 * fraction / 2.0) as usize).min(plain.len());
        plain[rotated_pairs..].fill(0.0);
    }
    let axes = if config.has_default(AXES) { section.axes(plain.len())? } else { Vec::new() };
    Ok(Rope { axes, ..section.scaled(plain, theta)? })
}

/// Returns the factor by which DeepSeek multiplies all attention scores under YaRN.
pub(super) fn score_factor(config: &HfConfig) -> ConfigResult<f64> {
    let section = RopeSection::of(config, "full_attention");
    Ok(match section.yarn_weight("mscale_all_dim").filter(|_| section.rope_type() != "default") {
        Some(weight) => f64::from(yarn_amplitude(section.scaling_factor()?, weight)).powi(2),
        None => 1.0,
    })
}

/// Returns the `beta` and the period of Ministral 3's scaling of queries by their position.
pub(super) fn query_scaling(config: &HfConfig) -> ConfigResult<(f64, u32)> {
    let section = RopeSection::of(config, "full_attention");
    let beta = section.keys[QUERY_SCALING].as_f64();
    Ok((
        beta.ok_or_else(|| format!("{}.{QUERY_SCALING} must be a number", section.name))?,
        section.context()? as u32,
    ))
}

/// The object in config.json that holds the RoPE settings. `name` is its key, for error messages.
struct RopeSection<'config> {
    config: &'config HfConfig,
    name: &'static str,
    keys: &'config Value,
}

impl<'config> RopeSection<'config> {
    fn of(config: &'config HfConfig, layer_type: &str) -> Self {
        // transformers 5 writes `rope_parameters`, nested by layer type if the types differ. Earlier versions wrote
        // `rope_scaling`, which applies to layers without a sliding window.
        let is_older = !config.get("rope_scaling").is_null() && layer_type == "full_attention";
        let name = if is_older { "rope_scaling" } else { "rope_parameters" };
        let all = config.get(name);
        let is_nested = all.get("full_attention").is_some();
        let keys = if is_nested || layer_type != "full_attention" { &all[layer_type] } else { all };
        Self { config, name, keys }
    }

    /// Returns the axis of each pair under interleaved M-RoPE. Time, height and width take turns, and once an axis has its number
    /// of pairs, time takes its turns.
    fn axes(&self, pairs: usize) -> ConfigResult<Vec<u32>> {
        let given = self.keys.get(AXES).unwrap_or(self.config.get(AXES));
        let counts: [usize; 3] = serde_json::from_value(given.clone())
            .map_err(|_| format!("{}.{AXES} must be three numbers", self.name))?;
        Ok((0..pairs).map(|pair| if pair / 3 < counts[pair % 3] { pair as u32 % 3 } else { 0 }).collect())
    }

    fn rope_type(&self) -> &str {
        self.keys["rope_type"].as_str().or(self.keys["type"].as_str()).unwrap_or("default")
    }

    /// Applies the section's `rope_type` to the `plain` frequencies, and rejects keys that the type does not
    /// use.
    fn scaled(&self, plain: Vec<f32>, theta: f32) -> ConfigResult<Rope> {
        let has_lists = self.keys.get("long_factor").is_some();
        let (rope, used): (_, &[&str]) = match self.rope_type() {
            "default" => (Rope::plain(plain), &[]),
            "linear" => {
                let factor = self.number("factor")?;
                (Rope::plain(plain.iter().map(|frequency| frequency / factor).collect()), &["factor"])
            }
            "proportional" => {
                let factor = self.optional("factor")?.unwrap_or(1.0);
                (Rope::plain(plain.iter().map(|frequency| frequency / factor).collect()), &["factor"])
            }
            "llama3" => (self.llama3(plain)?, &["factor", "low_freq_factor", "high_freq_factor"]),
            // Phi's first configs call LongRoPE "su" or "yarn".
            "longrope" | "su" | "yarn" if has_lists => {
                (self.long_rope(&plain)?, &["factor", "attention_factor", "short_factor", "long_factor"])
            }
            "yarn" => (
                self.yarn(plain, theta)?,
                &[
                    "factor",
                    "attention_factor",
                    "beta_fast",
                    "beta_slow",
                    "truncate",
                    "mscale",
                    "mscale_all_dim",
                ],
            ),
            other => {
                return Err(format!("{} has the rope_type \"{other}\", which is not implemented", self.name));
            }
        };

        let is_known = |key: &str| used.contains(&key) || KEYS_OF_ANY_TYPE.contains(&key);
        let mut entries = self.keys.as_object().into_iter().flatten();
        match entries.find(|(key, value)| !is_known(key) && !value.is_null()) {
            Some((key, value)) => Err(format!("{}.{key} = {value} is not implemented", self.name)),
            None => Ok(rope),
        }
    }

    /// Applies Llama 3's scaling. High frequencies stay, low ones are divided by the factor, and those between
    /// are interpolated.
    fn llama3(&self, plain: Vec<f32>) -> ConfigResult<Rope> {
        let factor = self.number("factor")?;
        let context = self.context()?;
        let low = self.number("low_freq_factor")?;
        let high = self.number("high_freq_factor")?;
        if high <= low {
            return Err(format!("{}.high_freq_factor must exceed low_freq_factor", self.name));
        }
        let scale = |frequency: f32| {
            blend(frequency, factor, ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0))
        };
        Ok(Rope::plain(plain.into_iter().map(scale).collect()))
    }

    /// Applies YaRN (Peng et al., 2023). It interpolates as Llama 3's scaling does, but along a ramp over the
    /// frequencies' indices, and it also enlarges the attention scores.
    fn yarn(&self, plain: Vec<f32>, theta: f32) -> ConfigResult<Rope> {
        let factor = self.scaling_factor()?;
        let context = self.context()?;
        let pairs = plain.len() as f32;
        let correction_dim = |rotations: f32| pairs * (context / (rotations * TAU)).ln() / theta.ln();
        let mut low = correction_dim(self.optional("beta_fast")?.unwrap_or(32.0));
        let mut high = correction_dim(self.optional("beta_slow")?.unwrap_or(1.0));
        if self.keys["truncate"] != false {
            low = low.floor();
            high = high.ceil();
        }

        let low = low.max(0.0);
        let high = high.min(2.0 * pairs - 1.0);
        let kept = |index: usize| {
            1.0 - ((index as f32 - low) / if high == low { 1e-3 } else { high - low }).clamp(0.0, 1.0)
        };
        let amplitude = match self.yarn_weight("mscale").zip(self.yarn_weight("mscale_all_dim")) {
            Some((of_rotated, of_all)) => yarn_amplitude(factor, of_rotated) / yarn_amplitude(factor, of_all),
            None => yarn_amplitude(factor, 1.0),
        };
        Ok(Rope {
            frequencies: plain
                .into_iter()
                .enumerate()
                .map(|(index, frequency)| blend(frequency, factor, kept(index)))
                .collect(),
            long: None,
            axes: Vec::new(),
            amplitude: self.optional("attention_factor")?.unwrap_or(amplitude),
        })
    }

    /// Applies LongRoPE (Ding et al., 2024). Each frequency has one factor for short sequences, and another for
    /// those beyond the original context.
    fn long_rope(&self, plain: &[f32]) -> ConfigResult<Rope> {
        let divided = |key: &str| {
            let factors: Vec<f32> = serde_json::from_value(self.keys[key].clone()).unwrap_or_default();
            if factors.len() == plain.len() && factors.iter().all(|factor| *factor > 0.0) {
                Ok(plain.iter().zip(factors).map(|(frequency, factor)| frequency / factor).collect())
            } else {
                Err(format!("{}.{key} must be a list of {} positive numbers", self.name, plain.len()))
            }
        };
        let factor = self.scaling_factor()?;
        let context = self.context()?;
        Ok(Rope {
            frequencies: divided("short_factor")?,
            axes: Vec::new(),
            long: Some((context as usize, divided("long_factor")?)),
            amplitude: self
                .optional("attention_factor")?
                .unwrap_or((1.0 + factor.max(1.0).ln() / context.ln()).sqrt()),
        })
    }

    /// Returns the context length before scaling. A top-level key takes precedence over the section's.
    fn context(&self) -> ConfigResult<f32> {
        let named = [
            self.config.get(ORIGINAL_CONTEXT),
            &self.keys[ORIGINAL_CONTEXT],
            self.config.get("max_position_embeddings"),
        ];
        let context = named.into_iter().find_map(Value::as_f64).filter(|context| *context > 1.0);
        context
            .map(|context| context as f32)
            .ok_or_else(|| format!("{}.{ORIGINAL_CONTEXT} must be more than 1", self.name))
    }

    /// Returns the section's `factor`, or else the ratio of the context length to the original one.
    fn scaling_factor(&self) -> ConfigResult<f32> {
        let implied = || Ok(self.config.number("max_position_embeddings")? as f32 / self.context()?);
        self.optional("factor")?.map_or_else(implied, Ok)
    }

    /// Reads `mscale` or `mscale_all_dim`, for which 0 means the same as no value.
    fn yarn_weight(&self, key: &str) -> Option<f32> {
        self.keys[key].as_f64().filter(|weight| *weight != 0.0).map(|weight| weight as f32)
    }

    fn optional(&self, key: &str) -> ConfigResult<Option<f32>> {
        (!self.keys[key].is_null()).then(|| self.number(key)).transpose()
    }

    fn number(&self, key: &str) -> ConfigResult<f32> {
        let number = self.keys[key].as_f64().filter(|number| *number > 0.0);
        number
            .map(|number| number as f32)
            .ok_or_else(|| format!("{}.{key} must be a positive number", self.name))
    }
}

fn yarn_amplitude(factor: f32, weight: f32) -> f32 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

/// Interpolates between `frequency / factor` and `frequency`, giving the latter the weight `kept`.
fn blend(frequency: f32, factor: f32, kept: f32) -> f32 {
    (1.0 - kept) * frequency / factor + kept * frequency
}
