//! The gathered parameters that the running stage may read, with the rest of its per-pass state.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use tch::Tensor;

use crate::distributed::ProcessGroup;
use crate::error::{Error, Result};
use crate::ops::{
    BlockFormat, Compute, DropoutState, LatestCast, LmHead, LoraUpdate, ParamId, Profile, StageCache,
    TokenRows,
};
use crate::pack::PreparedPack;

/// A gathered parameter in its storage format.
pub(crate) enum Stored {
    Dense(Tensor),
    /// A quantised matrix is dequantised for each use, so that only one matrix at a time has its full size.
    Quantized {
        format: BlockFormat,
        blocks: Tensor,
        shape: Vec<i64>,
        compute: Compute,
    },
}

/// Everything that the engine gives a stage besides its inputs.
#[derive(Default)]
pub(crate) struct Weights {
    pub values: HashMap<ParamId, Stored>,
    /// The buffers that gradients accumulate into. Only trained parameters have one, and only in the backward pass. They are
    /// in fp32, except that with the compact state a linear layer's or an LM head's may be in the dtype of matmuls.
    pub gradients: HashMap<ParamId, Tensor>,
    /// The LoRA update of each adapted weight.
    pub lora: Rc<HashMap<ParamId, LoraUpdate>>,
    /// The trained rows of each embedding or head that has some.
    pub token_rows: Rc<HashMap<ParamId, TokenRows>>,
    /// The indices and other tensors that were uploaded for this pass. Generation replaces them for each step.
    pub prepared: Rc<RefCell<PreparedPack>>,
    /// The source of dropout masks, or `None` in a pass without dropout.
    pub dropout_state: Option<Rc<DropoutState>>,
    /// The stage's KV cache or recurrent states, which exist only during generation.
    pub cache: Option<RefCell<StageCache>>,
    /// An operation sets this if its launches depend on values that the host reads, so that no CUDA graph could replay them.
    pub depends_on_host: Cell<bool>,
    /// Whether gradient checkpointing is running the stage a second time, so that only its tape is wanted.
    pub is_recomputed: bool,
    /// The ranks that share the pack, if there are several.
    pub context_group: Option<Rc<ProcessGroup>>,
    /// The ranks among which the experts are divided, if there are several.
    pub expert_group: Option<Rc<ProcessGroup>>,
    /// The number of tiles, if the ranks have agreed on one because their tiles exchange tokens.
    pub tiles: Option<usize>,
    pub latest_cast: LatestCast,
    /// The teacher that the head compares itself with, in a pass that asks for a divergence.
    pub teacher: Option<Rc<TeacherHead>>,
    pub profile: Rc<Profile>,
}

/// All that gives a teacher's logits at the targets of one pack.
pub(crate) struct TeacherHead {
    /// The teacher's last hidden state at each scored position.
    pub hidden: Tensor,
    pub head: LmHead,
    /// The gathered weights of the teacher's last stage.
    pub weights: Rc<Weights>,
}

impl Weights {
    /// Returns a parameter as a dense tensor, dequantising it if needed.
    pub(in crate::ops) fn value(&self, id: ParamId) -> Result<Tensor> {
        match self.stored(id)? {
            Stored::Dense(values) => Ok(values.shallow_clone()),
            Stored::Quantized { format, blocks, shape, compute } => Ok(compute
                .dequantize(*format, &blocks.f_unsqueeze(0)?, shape.iter().product())?
                .f_view(&shape[..])?),
        }
    }

    pub(in crate::ops) fn shape(&self, id: ParamId) -> Result<Vec<i64>> {
        Ok(match self.stored(id)? {
            Stored::Dense(values) => values.size(),
            Stored::Quantized { shape, .. } => shape.clone(),
        })
    }

    pub(in crate::ops) fn stored(&self, id: ParamId) -> Result<&Stored> {
        self.values
            .get(&id)
            .ok_or_else(|| Error::Failure(format!("a stage read {id:?} without declaring it")))
    }

    pub(in crate::ops) fn cache(&self) -> Result<RefMut<'_, StageCache>> {
        let cache =
            self.cache.as_ref().ok_or_else(|| Error::Failure("a stage generates without a cache".into()))?;
        Ok(cache.borrow_mut())
    }

    /// Hashes the address and the size of every tensor that the stage reads beside its inputs. A CUDA graph has captured those.
    pub fn hash_addresses(&self, hasher: &mut impl Hasher) {
        let mut stored: Vec<_> = self.values.iter().collect();
        stored.sort_by_key(|(id, _)| id.0);
        for (id, Stored::Dense(tensor) | Stored::Quantized { blocks: tensor, .. }) in stored {
            (id, tensor.data_ptr(), tensor.numel(), self.lora.contains_key(id)).hash(hasher);
        }
        if let Some(cache) = &self.cache {
            cache.borrow().tensors().for_each(|tensor| (tensor.data_ptr(), tensor.numel()).hash(hasher));
        }
    }

    /// Returns a parameter's gradient buffer, or `None` if the parameter is frozen.
    pub(in crate::ops) fn gradient(&self, id: ParamId) -> Option<Tensor> {
        self.gradients.get(&id).map(Tensor::shallow_clone)
    }
}
