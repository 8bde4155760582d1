//! The parameters that a stage may read just now.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use tch::{Kind, Tensor};

use super::{DropoutState, KvCache, LoraUpdate, ParamId, Profile, nf4};
use crate::error::{Error, Result};

pub(crate) enum Stored {
    Dense(Tensor),
    /// Widened for each use, so that only one matrix at a time has its full size.
    Nf4 {
        blocks: Tensor,
        shape: Vec<i64>,
        kind: Kind,
    },
}

#[derive(Default)]
pub(crate) struct Weights {
    pub values: HashMap<ParamId, Stored>,
    /// Present only in the backward pass, and only for parameters that are trained.
    pub gradients: HashMap<ParamId, Tensor>,
    /// The adapter's update of each weight that has one.
    pub lora: Rc<HashMap<ParamId, LoraUpdate>>,
    /// Present in a pass that applies dropout.
    pub dropout_state: Option<Rc<DropoutState>>,
    /// Present while answers are generated.
    pub cache: Option<RefCell<KvCache>>,
    pub profile: Rc<Profile>,
}

impl Weights {
    pub(super) fn value(&self, id: ParamId) -> Result<Tensor> {
        match self.values.get(&id) {
            Some(Stored::Dense(values)) => Ok(values.shallow_clone()),
            Some(Stored::Nf4 { blocks, shape, kind }) => {
                Ok(nf4::dequantize(blocks, shape)?.f_to_kind(*kind)?)
            }
            None => Err(Error::Failure(format!("a stage read {id:?} without naming it"))),
        }
    }

    pub(super) fn gradient(&self, id: ParamId) -> Option<Tensor> {
        self.gradients.get(&id).map(Tensor::shallow_clone)
    }
}
