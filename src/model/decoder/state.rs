//! The values that a decoder's stages pass to each other.

use crate::data::Pack;
use crate::ops::{Rotation, RouterLoad, Value};

/// Returns the sorted, distinct positions in the pack that predict a target. No other position matters after
/// the last attention.
pub(super) fn scored_positions(pack: &Pack) -> Vec<u32> {
    let mut places: Vec<_> = pack.targets.iter().map(|target| target.after).collect();
    places.sort_unstable();
    places.dedup();
    places
}

/// The inputs and outputs of a decoder's stage, by name.
pub(super) struct DecoderState {
    /// The fp32 residual stream.
    pub stream: Value,
    /// The tensor behind the pack's `AttentionIndices`.
    pub attention_indices: Value,
    /// The cosines and then the sines of each RoPE.
    pub angles: Vec<Value>,
    /// The routing statistics, if the pass computes a load-balancing loss.
    pub router_load: Option<RouterLoad>,
}

impl DecoderState {
    /// Undoes `into_values` for a model with this many `ropes`.
    pub fn from_values(values: &[Value], ropes: usize) -> Self {
        let (angles, rest) = values[2..].split_at(2 * ropes);
        Self {
            stream: values[0].shallow_clone(),
            attention_indices: values[1].shallow_clone(),
            angles: angles.iter().map(Value::shallow_clone).collect(),
            router_load: RouterLoad::from_values(rest),
        }
    }

    /// Flattens the state into the list that the engine passes to the next stage.
    pub fn into_values(self) -> Vec<Value> {
        [self.stream, self.attention_indices]
            .into_iter()
            .chain(self.angles)
            .chain(self.router_load.into_iter().flat_map(RouterLoad::into_values))
            .collect()
    }

    /// Returns the cosines and sines of the RoPE with this index.
    pub fn rotation(&self, rope: usize) -> Rotation {
        let [cos, sin] = [0, 1].map(|which| self.angles[2 * rope + which].tensor.shallow_clone());
        Rotation { cos, sin }
    }
}
