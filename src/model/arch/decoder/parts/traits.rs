//! What a block needs of its parts.

use crate::error::Result;
use crate::model::arch::decoder::scope::Scope;
use crate::model::arch::decoder::state::DecoderState;
use crate::model::spec::{ExpertWork, StageWork};
use crate::ops::{Compute, Graph, KernelCounter, Linear, Rope, Value};
use crate::pack::{Pack, PackBound, Upload};

/// The settings of one layer's token mixer.
pub(in crate::model::arch::decoder) trait MixerConfig {
    /// Declares the parameters in `layer`, and returns the part that computes with them.
    fn declare(&self, layer: &mut Scope) -> Box<dyn TokenMixer>;

    /// Returns the RoPE whose angles the first stage must prepare.
    fn rope(&self) -> Option<&Rope>;
}

pub(in crate::model::arch::decoder) trait TokenMixer {
    /// Lists the tensors that `mix` needs of the pack, beside RoPE's angles and `attention_uploads`.
    fn uploads<'pass>(&'pass self, _compute: Compute, _pack: &'pass Pack) -> Vec<Upload<'pass>> {
        Vec::new()
    }

    /// Returns the mixer's result before the output projection.
    fn mix(&self, graph: &mut Graph, pack: &Pack, input: &Value, state: &mut DecoderState) -> Result<Value>;

    /// Returns the output projection. The block applies it, since the last block needs it only for the scored rows.
    fn output(&self) -> Linear;

    /// Describes the matmuls between tokens.
    fn work(&self) -> StageWork;

    /// Tells `counter` of the operations of `mix`, whose input has `hidden` elements in a row.
    fn count_kernels(&self, counter: &mut KernelCounter, hidden: i64);

    fn bytes(&self, compute: Compute, pack: PackBound) -> PartBytes;
}

/// The settings of one layer's feed-forward.
pub(in crate::model::arch::decoder) trait FeedForwardConfig {
    /// Declares the parameters in `layer`, and returns the part that computes with them.
    fn declare(&self, layer: &mut Scope) -> Box<dyn FeedForward>;

    /// Returns the number of experts, if the part adds to the load-balancing loss.
    fn balanced_experts(&self) -> Option<i64> {
        None
    }
}

pub(in crate::model::arch::decoder) trait FeedForward {
    fn forward(&self, graph: &mut Graph, input: &Value, state: &mut DecoderState) -> Result<Value>;

    fn expert_work(&self) -> ExpertWork {
        ExpertWork::default()
    }

    /// Tells `counter` of the operations of `forward`, whose input has `hidden` elements in a row.
    fn count_kernels(&self, counter: &mut KernelCounter, hidden: i64);

    fn bytes(&self, compute: Compute, pack: PackBound) -> PartBytes;
}

/// The activation memory of one part, without its input and its output.
#[derive(Clone, Copy, Default)]
pub(in crate::model::arch::decoder) struct PartBytes {
    /// The bytes that are kept for the backward pass.
    pub kept: usize,
    /// The peak temporary bytes of the forward pass.
    pub forward: usize,
    /// The peak temporary bytes of the backward pass.
    pub backward: usize,
}

impl PartBytes {
    /// Returns the memory of this part and another that runs after it.
    pub fn then(self, other: Self) -> Self {
        Self {
            kept: self.kept + other.kept,
            forward: self.forward.max(other.forward),
            backward: self.backward.max(other.backward),
        }
    }

    /// Returns the memory with further bytes that the backward pass needs.
    pub fn keeping(self, bytes: usize) -> Self {
        Self { kept: self.kept + bytes, ..self }
    }
}
