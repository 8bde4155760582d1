//! The values that a decoder's stages pass to each other.

use crate::data::Pack;
use crate::ops::{Rotation, RouterLoad, Value};

/// The places that predict a target, each once however many it has. No others matter after the last attention.
pub(super) fn scoring_places(pack: &Pack) -> Vec<u32> {
    let mut places: Vec<_> = pack.targets.iter().map(|target| target.after).collect();
    places.sort_unstable();
    places.dedup();
    places
}

/// What goes from stage to stage.
pub(super) struct Flow {
    pub stream: Value,
    /// The cosines and sines of each rope.
    pub angles: Vec<Value>,
    pub balance: Option<RouterLoad>,
}

impl Flow {
    pub fn from_values(values: &[Value], ropes: usize) -> Self {
        let (angles, rest) = values[1..].split_at(2 * ropes);
        Self {
            stream: values[0].share(),
            angles: angles.iter().map(Value::share).collect(),
            balance: RouterLoad::from_values(rest),
        }
    }

    pub fn into_values(self) -> Vec<Value> {
        [self.stream]
            .into_iter()
            .chain(self.angles)
            .chain(self.balance.into_iter().flat_map(RouterLoad::into_values))
            .collect()
    }

    pub fn rotation(&self, rope: usize) -> Rotation {
        let [cos, sin] = [0, 1].map(|which| self.angles[2 * rope + which].tensor.shallow_clone());
        Rotation { cos, sin }
    }
}
