//! The tape on which a stage records its operations for the backward pass.
//!
//! The tape refers to parameters by id and never holds them. A kept tape therefore pins no all-gathered unit
//! and cannot read a stale one: the backward pass receives the weights again, with the fp32 buffers that their
//! gradients accumulate into.

use std::rc::Rc;

use tch::Tensor;

use super::{Compute, OpKind, StageOutputs, Weights};
use crate::error::Result;

/// A tensor in a graph, with the node that produced it if a gradient flows back through it.
pub(crate) struct Value {
    pub tensor: Tensor,
    node: Option<usize>,
    /// Recomputes the tensor. It is set when that is cheap from what the tape already holds.
    recompute: Option<SavedTensor>,
}

/// A tensor saved for the backward pass, as a function that either returns or recomputes it.
pub(super) type SavedTensor = Rc<dyn Fn() -> Result<Tensor>>;

impl Value {
    /// Wraps a tensor that needs no gradient.
    pub fn constant(tensor: Tensor) -> Self {
        Self { tensor, node: None, recompute: None }
    }

    /// Returns another handle to the same tensor and node, without copying.
    pub fn shallow_clone(&self) -> Self {
        Self { tensor: self.tensor.shallow_clone(), node: self.node, recompute: self.recompute.clone() }
    }

    /// Makes later operations recompute this value in the backward pass instead of keeping it.
    pub(super) fn recomputed_by(self, recompute: impl Fn() -> Result<Tensor> + 'static) -> Self {
        Self { recompute: Some(Rc::new(recompute)), ..self }
    }

    /// Saves this value for the backward pass, like PyTorch's `ctx.save_for_backward`.
    pub(super) fn save_for_backward(&self) -> SavedTensor {
        let kept = self.tensor.shallow_clone();
        self.recompute.clone().unwrap_or_else(|| Rc::new(move || Ok(kept.shallow_clone())))
    }
}

/// Maps an output's gradient to each input's gradient. The function must not modify the output's gradient.
type Backward = Box<dyn FnOnce(&Tensor, &Weights) -> Result<Vec<Tensor>>>;

/// One recorded operation.
struct Node {
    /// The node that produced each input, or `None` for a constant.
    inputs: Vec<Option<usize>>,
    /// The stage's own inputs are the first nodes, and have no backward function.
    backward: Option<(OpKind, Backward)>,
}

/// The context in which a stage runs. Operations are its methods, and it records them if a backward pass
/// follows.
pub(crate) struct Graph<'stage> {
    pub compute: Compute,
    /// Whether the current rows are an encoder's tokens, which have dropout masks of their own.
    pub on_encoder_tokens: bool,
    pub(super) weights: &'stage Weights,
    /// The operations so far, or `None` when no backward pass will follow.
    nodes: Option<Vec<Node>>,
}

impl<'stage> Graph<'stage> {
    /// Runs `stage` on `inputs`. Returns its outputs, and its tape if `record` is set.
    pub fn run(
        compute: Compute,
        weights: &'stage Weights,
        inputs: &[Tensor],
        record: bool,
        stage: impl FnOnce(&mut Self, &[Value]) -> Result<StageOutputs<Value>>,
    ) -> Result<(StageOutputs<Tensor>, Option<Tape>)> {
        let leaves = || inputs.iter().map(|_| Node { inputs: Vec::new(), backward: None }).collect();
        let mut graph = Self { compute, on_encoder_tokens: false, weights, nodes: record.then(leaves) };
        let as_value = |(index, tensor): (usize, &Tensor)| Value {
            tensor: tensor.shallow_clone(),
            node: Some(index),
            recompute: None,
        };
        let inputs: Vec<_> = inputs.iter().enumerate().map(as_value).collect();

        let outputs = stage(&mut graph, &inputs)?;
        let tape = graph.nodes.map(|nodes| Tape { nodes, outputs: outputs.map(|value| value.node) });
        Ok((outputs.map(|value| value.tensor.shallow_clone()), tape))
    }

    pub(super) fn is_recording(&self) -> bool {
        self.nodes.is_some()
    }

    /// Records an operation that has computed `output`. `backward` must return one gradient for each of
    /// `inputs`.
    pub(super) fn record(
        &mut self,
        kind: OpKind,
        output: Tensor,
        inputs: &[&Value],
        backward: impl FnOnce(&Tensor, &Weights) -> Result<Vec<Tensor>> + 'static,
    ) -> Value {
        self.weights.profile.ended(kind);
        let node = self.nodes.as_mut().map(|nodes| {
            let inputs = inputs.iter().map(|input| input.node).collect();
            nodes.push(Node { inputs, backward: Some((kind, Box::new(backward))) });
            nodes.len() - 1
        });
        Value { tensor: output, node, recompute: None }
    }
}

/// The recorded forward pass of one stage, which owns the activations that its backward pass needs.
pub(crate) struct Tape {
    nodes: Vec<Node>,
    outputs: StageOutputs<Option<usize>>,
}

impl Tape {
    /// Backpropagates the gradients of the stage's outputs, and returns those of its inputs. Activations are
    /// freed as it goes.
    pub fn backward(
        mut self,
        grad_outputs: StageOutputs<Option<Tensor>>,
        weights: &Weights,
    ) -> Result<Vec<Option<Tensor>>> {
        let mut gradients: Vec<Option<Tensor>> = self.nodes.iter().map(|_| None).collect();
        for (node, gradient) in self.outputs.with_gradients(grad_outputs)? {
            accumulate(&mut gradients, node, gradient)?;
        }

        while let Some(Node { inputs, backward: Some((kind, backward)) }) = self.nodes.pop() {
            let Some(gradient) = gradients.pop().flatten() else { continue };
            let grad_inputs = backward(&gradient, weights)?;
            weights.profile.ended(kind);
            for (node, gradient) in inputs.into_iter().zip(grad_inputs) {
                accumulate(&mut gradients, node, Some(gradient))?;
            }
            weights.profile.ended(OpKind::Elementwise);
        }
        Ok(gradients)
    }
}

/// Adds `gradient` to what `node` has received so far.
fn accumulate(gradients: &mut [Option<Tensor>], node: Option<usize>, gradient: Option<Tensor>) -> Result<()> {
    if let (Some(node), Some(gradient)) = (node, gradient) {
        // The addition is not in place, since the backward of a sum gives one tensor to both of its inputs.
        gradients[node] = Some(match gradients[node].take() {
            Some(sum) => sum.f_add(&gradient)?,
            None => gradient,
        });
    }
    Ok(())
}
