//! The rotary frequencies that a config asks for.

use std::f32::consts::TAU;

use serde_json::Value;

use super::config::{Config, ConfigResult};
use crate::ops::Rope;

const CONTEXT: &str = "original_max_position_embeddings";
const SHARE: &str = "partial_rotary_factor";

/// For the layers of one kind. `older_theta` is the key that has their base in older files.
pub(super) fn of_layers(
    config: &Config,
    kind: &str,
    older_theta: &str,
    head_width: i64,
) -> ConfigResult<Rope> {
    // transformers 5 writes `rope_parameters`, by kind of layer if those differ. Earlier versions wrote
    // `rope_scaling`, which is for layers without a window.
    let is_older = !config.get("rope_scaling").is_null() && kind == "full_attention";
    let name = if is_older { "rope_scaling" } else { "rope_parameters" };
    let (all, is_nested) = (config.get(name), config.get(name).get("full_attention").is_some());
    let section =
        Section { config, name, keys: if is_nested || kind != "full_attention" { &all[kind] } else { all } };
    let theta = section
        .optional("rope_theta")?
        .map_or_else(|| config.number(older_theta).map(|theta| theta as f32), Ok)?;
    let share = section.keys[SHARE].as_f64().or(config.get(SHARE).as_f64()).unwrap_or(1.0);
    let width = (head_width as f64 * share) as i64;
    // In transformers, the other families pass over it.
    if share != 1.0 && config.get("model_type") != "phi3" {
        return Err(format!("{SHARE} = {share} is not implemented"));
    }
    if theta <= 0.0 {
        return Err(format!("{older_theta} must be a positive number"));
    }
    if width % 2 != 0 || !(2..=head_width).contains(&width) {
        return Err(format!(
            "head_dim and {SHARE} leave {width} elements of a head to rotate, which is no number of pairs"
        ));
    }
    let plain: Vec<_> =
        (0..width).step_by(2).map(|index| theta.powf(index as f32 / width as f32).recip()).collect();
    section.scaled(plain, theta)
}

struct Section<'config> {
    config: &'config Config,
    name: &'static str,
    keys: &'config Value,
}

impl Section<'_> {
    fn scaled(&self, plain: Vec<f32>, theta: f32) -> ConfigResult<Rope> {
        let kind = self.keys["rope_type"].as_str().or(self.keys["type"].as_str()).unwrap_or("default");
        let has_lists = self.keys.get("long_factor").is_some();
        let (rope, used): (_, &[&str]) = match kind {
            "default" => (Rope::plain(plain), &[]),
            "linear" => (
                self.number("factor")
                    .map(|factor| Rope::plain(plain.iter().map(|own| own / factor).collect()))?,
                &["factor"],
            ),
            "llama3" => (self.llama3(plain)?, &["factor", "low_freq_factor", "high_freq_factor"]),
            // Phi's first configs have two other names for it.
            "longrope" | "su" | "yarn" if has_lists => {
                (self.long_rope(&plain)?, &["factor", "attention_factor", "short_factor", "long_factor"])
            }
            "yarn" => (
                self.yarn(plain, theta)?,
                &["factor", "attention_factor", "beta_fast", "beta_slow", "truncate"],
            ),
            other => {
                return Err(format!("{} has the rope_type \"{other}\", which is not implemented", self.name));
            }
        };
        let is_known = |key: &str| {
            used.contains(&key) || ["rope_type", "type", "rope_theta", SHARE, CONTEXT].contains(&key)
        };
        match self
            .keys
            .as_object()
            .into_iter()
            .flatten()
            .find(|(key, value)| !is_known(key) && !value.is_null())
        {
            Some((key, value)) => Err(format!("{}.{key} = {value} is not implemented", self.name)),
            None => Ok(rope),
        }
    }

    /// Waves that turn often within the original context stay, slow ones are stretched, and the rest blend.
    fn llama3(&self, plain: Vec<f32>) -> ConfigResult<Rope> {
        let (factor, context) = (self.number("factor")?, self.context()?);
        let (low, high) = (self.number("low_freq_factor")?, self.number("high_freq_factor")?);
        if high <= low {
            return Err(format!("{}.high_freq_factor must exceed low_freq_factor", self.name));
        }
        let scale = |frequency: f32| {
            blend(frequency, factor, ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0))
        };
        Ok(Rope::plain(plain.into_iter().map(scale).collect()))
    }

    /// The same idea (Peng et al., 2023), with a ramp over the waves' indices, and larger scores.
    fn yarn(&self, plain: Vec<f32>, theta: f32) -> ConfigResult<Rope> {
        let (factor, context, waves) = (self.stretch()?, self.context()?, plain.len() as f32);
        let index_that_turns = |times: f32| waves * (context / (times * TAU)).ln() / theta.ln();
        let (mut low, mut high) = (
            index_that_turns(self.optional("beta_fast")?.unwrap_or(32.0)),
            index_that_turns(self.optional("beta_slow")?.unwrap_or(1.0)),
        );
        if self.keys["truncate"] != false {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(2.0 * waves - 1.0));
        let kept = |index: usize| {
            1.0 - ((index as f32 - low) / if high == low { 1e-3 } else { high - low }).clamp(0.0, 1.0)
        };
        Ok(Rope {
            frequencies: plain
                .into_iter()
                .enumerate()
                .map(|(index, frequency)| blend(frequency, factor, kept(index)))
                .collect(),
            long: None,
            amplitude: self.optional("attention_factor")?.unwrap_or(1.0 + 0.1 * factor.max(1.0).ln()),
        })
    }

    /// A factor for each wave (Ding et al., 2024), and another for sequences beyond the original context.
    fn long_rope(&self, plain: &[f32]) -> ConfigResult<Rope> {
        let divided = |key: &str| {
            let factors: Vec<f32> = serde_json::from_value(self.keys[key].clone()).unwrap_or_default();
            match factors.len() == plain.len() && factors.iter().all(|factor| *factor > 0.0) {
                true => Ok(plain.iter().zip(factors).map(|(frequency, factor)| frequency / factor).collect()),
                false => {
                    Err(format!("{}.{key} must be a list of {} positive numbers", self.name, plain.len()))
                }
            }
        };
        let (factor, context) = (self.stretch()?, self.context()?);
        Ok(Rope {
            frequencies: divided("short_factor")?,
            long: Some((context as usize, divided("long_factor")?)),
            amplitude: self
                .optional("attention_factor")?
                .unwrap_or((1.0 + factor.max(1.0).ln() / context.ln()).sqrt()),
        })
    }

    /// The config's own key wins over the section's.
    fn context(&self) -> ConfigResult<f32> {
        let named =
            [self.config.get(CONTEXT), &self.keys[CONTEXT], self.config.get("max_position_embeddings")];
        let context = named.into_iter().find_map(Value::as_f64).filter(|context| *context > 1.0);
        context
            .map(|context| context as f32)
            .ok_or_else(|| format!("{}.{CONTEXT} must be more than 1", self.name))
    }

    fn stretch(&self) -> ConfigResult<f32> {
        let implied = || Ok(self.config.number("max_position_embeddings")? as f32 / self.context()?);
        self.optional("factor")?.map_or_else(implied, Ok)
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

fn blend(frequency: f32, factor: f32, kept: f32) -> f32 {
    (1.0 - kept) * frequency / factor + kept * frequency
}
