//! The tape on which a stage records its operations for the backward pass.
//!
//! The tape refers to parameters by id and never holds them. A kept tape therefore pins no all-gathered unit
//! and cannot read a stale one: the backward pass receives the weights again, with the fp32 buffers that their
//! gradients accumulate into.

use std::ops::Range;
use std::rc::Rc;

use tch::Tensor;

use crate::error::{Error, Result};
use crate::ops::{Compute, OpKind, StageOutputs, Weights};
use crate::pack::Upload;

/// A tensor in a graph, with the slot that collects its gradient if one flows back through it.
pub(crate) struct Value {
    pub tensor: Tensor,
    slot: Option<usize>,
    /// Recomputes the tensor. It is set when that is cheap from what the tape already holds.
    recompute: Option<SavedTensor>,
}

/// A tensor saved for the backward pass, as a function that either returns or recomputes it.
pub(super) type SavedTensor = Rc<dyn Fn() -> Result<Tensor>>;

impl Value {
    /// Wraps a tensor that needs no gradient.
    pub fn constant(tensor: Tensor) -> Self {
        Self { tensor, slot: None, recompute: None }
    }

    /// Returns another handle to the same tensor and slot, without copying.
    pub fn shallow_clone(&self) -> Self {
        Self { tensor: self.tensor.shallow_clone(), slot: self.slot, recompute: self.recompute.clone() }
    }

    /// Makes later operations recompute this value in the backward pass instead of keeping it.
    pub(in crate::ops) fn recomputed_by(self, recompute: impl Fn() -> Result<Tensor> + 'static) -> Self {
        Self { recompute: Some(Rc::new(recompute)), ..self }
    }

    /// Saves this value for the backward pass, like PyTorch's `ctx.save_for_backward`.
    pub(in crate::ops) fn save_for_backward(&self) -> SavedTensor {
        let kept = self.tensor.shallow_clone();
        self.recompute.clone().unwrap_or_else(|| Rc::new(move || Ok(kept.shallow_clone())))
    }
}

/// Maps the gradients of an operation's outputs to those of its inputs. The function must not modify the former.
type Backward = Box<dyn FnOnce(Vec<Option<Tensor>>, &Weights) -> Result<Vec<Tensor>>>;

/// One recorded operation.
struct Node {
    /// The gradient slot of each input, or `None` for a constant.
    inputs: Vec<Option<usize>>,
    /// The number of outputs, whose slots follow those of the operation before.
    outputs: usize,
    kind: OpKind,
    backward: Backward,
}

/// The context in which a stage runs. Operations are its methods, and it records them if a backward pass
/// follows.
pub(crate) struct Graph<'stage> {
    pub compute: Compute,
    /// Whether the current rows are an encoder's tokens, which have dropout masks of their own.
    pub on_encoder_tokens: bool,
    /// The tokens of the pack that the current rows are, inside `tiled`.
    pub(in crate::ops) tile: Option<Range<usize>>,
    pub(in crate::ops) weights: &'stage Weights,
    /// The operations so far, or `None` when no backward pass will follow.
    nodes: Option<Vec<Node>>,
    /// The number of gradient slots so far. The stage's inputs have the first ones.
    slots: usize,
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
        let nodes = record.then(Vec::new);
        let mut graph =
            Self { compute, on_encoder_tokens: false, tile: None, weights, nodes, slots: inputs.len() };
        let as_value = |(index, tensor): (usize, &Tensor)| Value {
            tensor: tensor.shallow_clone(),
            slot: Some(index),
            recompute: None,
        };
        let inputs: Vec<_> = inputs.iter().enumerate().map(as_value).collect();

        let outputs = stage(&mut graph, &inputs)?;
        let tape = graph.nodes.map(|nodes| Tape {
            nodes,
            slots: graph.slots,
            outputs: outputs.map(|value| value.slot),
        });
        Ok((outputs.map(|value| value.tensor.shallow_clone()), tape))
    }

    pub(in crate::ops) fn is_recording(&self) -> bool {
        self.nodes.is_some()
    }

    /// Runs `operations` without recording them, like `torch.no_grad`.
    pub(in crate::ops) fn without_gradients<T>(&mut self, operations: impl FnOnce(&mut Self) -> T) -> T {
        let nodes = self.nodes.take();
        let result = operations(self);
        self.nodes = nodes;
        result
    }

    /// Returns the tensors of an upload that the stage has listed.
    pub fn uploaded(&self, upload: Upload) -> Result<Rc<[Tensor]>> {
        self.weights.prepared.borrow().get(upload, self.compute.device)
    }

    /// Does what `uploaded` does, for an upload of one tensor.
    pub fn uploaded_tensor(&self, upload: Upload) -> Result<Tensor> {
        Ok(self.uploaded(upload)?[0].shallow_clone())
    }

    /// Records an operation that has computed `output`. `backward` must return one gradient for each of
    /// `inputs`.
    pub(in crate::ops) fn record(
        &mut self,
        kind: OpKind,
        output: Tensor,
        inputs: &[&Value],
        backward: impl FnOnce(&Tensor, &Weights) -> Result<Vec<Tensor>> + 'static,
    ) -> Value {
        let [value] = self.record_outputs(kind, [output], inputs, move |[gradient], weights| {
            backward(&required(gradient)?, weights)
        });
        value
    }

    /// Records an operation with several outputs. `backward` gets `None` for an output that the loss does not depend
    /// on, and does not run if that holds for all.
    pub(in crate::ops) fn record_outputs<const N: usize>(
        &mut self,
        kind: OpKind,
        outputs: [Tensor; N],
        inputs: &[&Value],
        backward: impl FnOnce([Option<Tensor>; N], &Weights) -> Result<Vec<Tensor>> + 'static,
    ) -> [Value; N] {
        let mut values = self.record_list(kind, outputs.into(), inputs, move |mut gradients, weights| {
            backward(std::array::from_fn(|index| gradients[index].take()), weights)
        });
        std::array::from_fn(|_| values.remove(0))
    }

    /// Does what `record_outputs` does, for a number of outputs that depends on the model.
    pub(in crate::ops) fn record_list(
        &mut self,
        kind: OpKind,
        outputs: Vec<Tensor>,
        inputs: &[&Value],
        backward: impl FnOnce(Vec<Option<Tensor>>, &Weights) -> Result<Vec<Tensor>> + 'static,
    ) -> Vec<Value> {
        self.weights.profile.ended(kind);
        let Some(nodes) = &mut self.nodes else { return outputs.into_iter().map(Value::constant).collect() };
        nodes.push(Node {
            inputs: inputs.iter().map(|input| input.slot).collect(),
            outputs: outputs.len(),
            kind,
            backward: Box::new(backward),
        });
        let with_slot = |tensor| {
            self.slots += 1;
            Value { tensor, slot: Some(self.slots - 1), recompute: None }
        };
        outputs.into_iter().map(with_slot).collect()
    }
}

/// Returns the gradient of an output that every model uses.
pub(in crate::ops) fn required(gradient: Option<Tensor>) -> Result<Tensor> {
    gradient.ok_or_else(|| Error::Failure("an operation's output has no gradient".into()))
}

/// The recorded forward pass of one stage, which owns the activations that its backward pass needs.
pub(crate) struct Tape {
    nodes: Vec<Node>,
    slots: usize,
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
        let mut gradients: Vec<Option<Tensor>> = (0..self.slots).map(|_| None).collect();
        for (slot, gradient) in self.outputs.with_gradients(grad_outputs)? {
            accumulate(&mut gradients, slot, gradient)?;
        }

        while let Some(Node { inputs, outputs, kind, backward }) = self.nodes.pop() {
            let of_outputs = gradients.split_off(gradients.len() - outputs);
            if of_outputs.iter().all(Option::is_none) {
                continue;
            }
            let grad_inputs = backward(of_outputs, weights)?;
            weights.profile.ended(kind);
            for (slot, gradient) in inputs.into_iter().zip(grad_inputs) {
                accumulate(&mut gradients, slot, Some(gradient))?;
            }
            weights.profile.ended(OpKind::Elementwise);
        }
        Ok(gradients)
    }
}

/// Adds `gradient` to what `slot` has received so far.
fn accumulate(gradients: &mut [Option<Tensor>], slot: Option<usize>, gradient: Option<Tensor>) -> Result<()> {
    if let (Some(slot), Some(gradient)) = (slot, gradient) {
        // The addition is not in place, since the backward of a sum gives one tensor to both of its inputs.
        gradients[slot] = Some(match gradients[slot].take() {
            Some(sum) => sum.f_add(&gradient)?,
            None => gradient,
        });
    }
    Ok(())
}
