//! The rotary frequencies that a config asks for.

use std::f32::consts::TAU;

use serde_json::Value;

pub(super) fn frequencies(config: &Value, head_width: usize) -> Result<Vec<f32>, String> {
    // transformers 5 writes `rope_parameters`. Earlier versions wrote `rope_scaling` and `rope_theta`.
    let section = if config["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" };
    let rope = &config[section];
    let number = |key: &str| match rope[key].as_f64() {
        Some(number) if number > 0.0 => Ok(number as f32),
        _ => Err(format!("{section}.{key} must be a positive number")),
    };
    let theta = match (&rope["rope_theta"], &config["rope_theta"]) {
        (Value::Null, Value::Null) => 10_000.0,
        (Value::Null, theta) | (theta, _) => {
            theta.as_f64().filter(|theta| *theta > 0.0).ok_or("rope_theta must be a positive number")? as f32
        }
    };
    let plain = (0..head_width).step_by(2).map(|index| theta.powf(index as f32 / head_width as f32).recip());
    let kind = rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default");
    let (frequencies, keys): (_, &[&str]) = match kind {
        "default" => (plain.collect(), &[]),
        "linear" => {
            let factor = number("factor")?;
            (plain.map(|frequency| frequency / factor).collect(), &["factor"])
        }
        "llama3" => {
            let keys = &["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"];
            let [factor, low, high, context] = keys.map(number);
            let (factor, low, high, context) = (factor?, low?, high?, context?);
            if high <= low {
                return Err(format!("{section}.high_freq_factor must exceed low_freq_factor"));
            }
            // Waves that turn often within the original context stay, slow ones are stretched, and the rest blend.
            let scale = |frequency: f32| {
                let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            };
            (plain.map(scale).collect(), keys)
        }
        other => return Err(format!("{section} has the rope_type \"{other}\", which is not implemented")),
    };
    let is_known = |(key, value): &(&String, &Value)| {
        keys.contains(&key.as_str())
            || ["rope_type", "type", "rope_theta"].contains(&key.as_str())
            || (*key == "partial_rotary_factor" && value.as_f64() == Some(1.0))
    };
    match rope.as_object().into_iter().flatten().find(|entry| !is_known(entry)) {
        Some((key, value)) => Err(format!("{section}.{key} = {value} is not implemented")),
        None => Ok(frequencies),
    }
}
