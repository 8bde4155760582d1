//! A model without its weights: all that the engine knows of an architecture.

use crate::data::Pack;
use crate::error::Result;
use crate::ops::{Graph, ParamId, Value};

pub(crate) struct Param {
    /// As in a Hugging Face checkpoint.
    pub name: String,
    pub shape: Vec<i64>,
}

impl Param {
    pub fn len(&self) -> usize {
        self.shape.iter().product::<i64>() as usize
    }

    /// Weight decay spares norms and biases.
    pub fn decays(&self) -> bool {
        self.shape.len() > 1
    }
}

/// A part of a model that runs while its parameters are gathered. The first stage has no inputs, and the last has
/// one output: the log-prob of each of the pack's targets.
pub(crate) trait Stage {
    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<Vec<Value>>;

    /// If not, its units need not be gathered again for the backward pass.
    fn backward_reads_weights(&self) -> bool {
        true
    }
}

#[derive(Default)]
pub(crate) struct Blueprint {
    pub params: Vec<Param>,
    /// Each with the parameters that it reads.
    pub stages: Vec<(Box<dyn Stage>, Vec<ParamId>)>,
    pub vocabulary: usize,
    /// Roughly how many activations a kept graph holds for each token.
    pub activations_per_token: usize,
    /// Read by the stage that is being described.
    pending: Vec<ParamId>,
}

impl Blueprint {
    /// Declares that the next stage reads this parameter. A name that was used before is the same parameter.
    pub(super) fn param(&mut self, name: &str, shape: &[i64]) -> ParamId {
        let known = self.params.iter().position(|param| param.name == name);
        let id = ParamId(known.unwrap_or(self.params.len()));
        if known.is_none() {
            self.params.push(Param { name: name.into(), shape: shape.into() });
        }
        self.pending.push(id);
        id
    }

    pub(super) fn stage(&mut self, stage: impl Stage + 'static) {
        self.stages.push((Box::new(stage), std::mem::take(&mut self.pending)));
    }

    pub fn parameters(&self) -> usize {
        self.params.iter().map(Param::len).sum()
    }
}
