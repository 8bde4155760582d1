//! A stage's record of what it computed, for the backward pass.
//!
//! The record names parameters and never holds them. So a kept graph pins no gathered unit and cannot read a
//! stale one: the backward pass is handed the weights anew, with the fp32 buffers that their gradients add into.

use std::rc::Rc;

use tch::Tensor;

use super::{Compute, OpKind, StageOutputs, Weights};
use crate::error::Result;

/// A tensor, and the node that made it if a gradient flows back through it.
pub(crate) struct Value {
    pub tensor: Tensor,
    node: Option<usize>,
    /// Set if it is quick to compute again from what the tape holds anyway.
    again: Option<Recall>,
}

/// Yields a value in the backward pass.
pub(super) type Recall = Rc<dyn Fn() -> Result<Tensor>>;

impl Value {
    pub fn constant(tensor: Tensor) -> Self {
        Self { tensor, node: None, again: None }
    }

    pub fn share(&self) -> Self {
        Self { tensor: self.tensor.shallow_clone(), node: self.node, again: self.again.clone() }
    }

    pub(super) fn recalled_by(self, again: impl Fn() -> Result<Tensor> + 'static) -> Self {
        Self { again: Some(Rc::new(again)), ..self }
    }

    pub(super) fn recall(&self) -> Recall {
        let kept = self.tensor.shallow_clone();
        self.again.clone().unwrap_or_else(|| Rc::new(move || Ok(kept.shallow_clone())))
    }
}

/// From an output's gradient, which it must leave unchanged, to each input's.
type Backward = Box<dyn FnOnce(&Tensor, &Weights) -> Result<Vec<Tensor>>>;

struct Node {
    inputs: Vec<Option<usize>>,
    /// Absent for the stage's own inputs, which are the first nodes.
    backward: Option<(OpKind, Backward)>,
}

pub(crate) struct Graph<'stage> {
    pub compute: Compute,
    /// Whether the rows at hand are an encoder's tokens, which have dropout masks of their own.
    pub is_on_sources: bool,
    pub(super) weights: &'stage Weights,
    /// Absent when no backward pass will follow.
    nodes: Option<Vec<Node>>,
}

impl<'stage> Graph<'stage> {
    /// Runs `stage` on `inputs`, and records it if asked to.
    pub fn run(
        compute: Compute,
        weights: &'stage Weights,
        inputs: &[Tensor],
        record: bool,
        stage: impl FnOnce(&mut Self, &[Value]) -> Result<StageOutputs<Value>>,
    ) -> Result<(StageOutputs<Tensor>, Option<Tape>)> {
        let leaves = || inputs.iter().map(|_| Node { inputs: Vec::new(), backward: None }).collect();
        let mut graph = Self { compute, is_on_sources: false, weights, nodes: record.then(leaves) };
        let as_value = |(index, tensor): (usize, &Tensor)| Value {
            tensor: tensor.shallow_clone(),
            node: Some(index),
            again: None,
        };
        let outputs = stage(&mut graph, &inputs.iter().enumerate().map(as_value).collect::<Vec<_>>())?;
        let tape = graph.nodes.map(|nodes| Tape { nodes, outputs: outputs.map(|value| value.node) });
        Ok((outputs.map(|value| value.tensor.shallow_clone()), tape))
    }

    pub(super) fn is_recording(&self) -> bool {
        self.nodes.is_some()
    }

    pub(super) fn record(
        &mut self,
        work: OpKind,
        output: Tensor,
        inputs: &[&Value],
        backward: impl FnOnce(&Tensor, &Weights) -> Result<Vec<Tensor>> + 'static,
    ) -> Value {
        self.weights.profile.ended(work);
        let node = self.nodes.as_mut().map(|nodes| {
            let inputs = inputs.iter().map(|input| input.node).collect();
            nodes.push(Node { inputs, backward: Some((work, Box::new(backward))) });
            nodes.len() - 1
        });
        Value { tensor: output, node, again: None }
    }
}

pub(crate) struct Tape {
    nodes: Vec<Node>,
    outputs: StageOutputs<Option<usize>>,
}

impl Tape {
    /// From the gradients of the stage's outputs to those of its inputs, freeing activations on the way.
    pub fn backward(
        mut self,
        grad_outputs: StageOutputs<Option<Tensor>>,
        weights: &Weights,
    ) -> Result<Vec<Option<Tensor>>> {
        let mut gradients: Vec<Option<Tensor>> = self.nodes.iter().map(|_| None).collect();
        for (node, gradient) in self.outputs.with_gradients(grad_outputs)? {
            accumulate(&mut gradients, node, gradient)?;
        }
        while let Some(Node { inputs, backward: Some((work, backward)) }) = self.nodes.pop() {
            let Some(gradient) = gradients.pop().flatten() else { continue };
            let grad_inputs = backward(&gradient, weights)?;
            weights.profile.ended(work);
            for (node, gradient) in inputs.into_iter().zip(grad_inputs) {
                accumulate(&mut gradients, node, Some(gradient))?;
            }
            weights.profile.ended(OpKind::Elementwise);
        }
        Ok(gradients)
    }
}

fn accumulate(gradients: &mut [Option<Tensor>], node: Option<usize>, gradient: Option<Tensor>) -> Result<()> {
    if let (Some(node), Some(gradient)) = (node, gradient) {
        // Not in place, since a sum hands one tensor to both of its inputs.
        gradients[node] = Some(match gradients[node].take() {
            Some(earlier) => earlier.f_add(&gradient)?,
            None => gradient,
        });
    }
    Ok(())
}
