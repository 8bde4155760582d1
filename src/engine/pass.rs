//! One model's walk over one pack: forward through the stages, then back.

use std::rc::Rc;

use tch::{Kind, Tensor};

use super::buffer::BufferAllocator;
use super::checkpointed::CheckpointedInputs;
use super::comm::CommScheduler;
use super::{Engine, LogProbs, Model};
use crate::data::Pack;
use crate::error::{Error, Result};
use crate::model::ModelSpec;
use crate::ops::{DropoutState, Graph, HeadValues, OpKind, StageOutputs, Tape, Weights};
use crate::recipe::Offload;

pub(super) struct Pass<'pass> {
    engine: &'pass Engine,
    comm: CommScheduler<'pass>,
    spec: Rc<ModelSpec>,
    pack: &'pass Pack,
    dropout_state: Option<Rc<DropoutState>>,
}

/// What a stage's forward is to leave for its backward.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Keep {
    Nothing,
    Tape,
    Inputs,
}

enum Saved {
    Tape(Tape),
    Inputs(CheckpointedInputs),
}

impl Keep {
    pub fn in_training(spec: &ModelSpec, stage: usize, first_trained: usize, recompute: bool) -> Self {
        // The last stage's backward follows at once, and recomputing needs weights.
        let is_last = stage + 1 == spec.stages.len();
        match recompute && !is_last && spec.stages[stage].0.backward_reads_weights() {
            _ if stage < first_trained => Self::Nothing,
            true => Self::Inputs,
            false => Self::Tape,
        }
    }
}

/// The stages whose weights are needed now, next and after that.
pub(super) fn forward_schedule(stages: usize, stage: usize) -> [Option<usize>; 3] {
    [0, 1, 2].map(|ahead| Some(stage + ahead).filter(|&next| next < stages))
}

/// The same on the way back, which ends at `first`.
pub(super) fn backward_schedule(spec: &ModelSpec, first: usize, stage: usize) -> [Option<usize>; 3] {
    let reads_weights = |stage: &usize| *stage >= first && spec.stages[*stage].0.backward_reads_weights();
    [0, 1, 2].map(|ahead| stage.checked_sub(ahead).filter(reads_weights))
}

impl<'pass> Pass<'pass> {
    pub fn new(engine: &'pass Engine, model: &'pass mut Model, pack: &'pass Pack) -> Self {
        engine.profile.ended(OpKind::Data);
        let spec = model.spec.clone();
        Self {
            engine,
            spec,
            comm: CommScheduler::new(&engine.group, engine.compute, model),
            pack,
            dropout_state: None,
        }
    }

    pub fn score(&mut self) -> Result<LogProbs> {
        Ok(self.forward(|_| Keep::Nothing)?.0)
    }

    /// The inner error is the loss's own. The pass then adds nothing, but keeps in step with the other ranks.
    pub fn train(&mut self, loss: impl FnOnce(&LogProbs) -> Result<Tensor>) -> Result<Result<()>> {
        let (spec, first) = (self.spec.clone(), self.comm.model.first_trained_stage()?);
        let recompute = self.recomputes();
        let drops =
            !self.is_idle() && (spec.has_dropout || spec.lora.values().any(|update| update.dropout > 0.0));
        let seed = self.comm.model.dropout_seed.filter(|_| drops);
        self.dropout_state = seed
            .map(|seed| DropoutState::new(seed, self.pack, self.engine.compute.device).map(Rc::new))
            .transpose()?;
        let (logprobs, saved) = self.forward(|stage| Keep::in_training(&spec, stage, first, recompute))?;
        self.engine.world.enter("the loss");
        let differentiated = if self.is_idle() { Ok(None) } else { logprobs.differentiate(loss).map(Some) };
        let (outcome, gradient, saved) = match differentiated {
            Ok(Some((value, gradient))) => {
                let losses = &mut self.comm.model.losses;
                *losses = Some(losses.take().map_or(Ok(value.shallow_clone()), |sum| sum.f_add(&value))?);
                (Ok(()), StageOutputs::Head(gradient), saved)
            }
            // The ranks cannot be kept in step without memory, and the phase would no longer be the loss.
            Err(error @ Error::OutOfMemory(_)) => return Err(error),
            other => (other.map(drop), StageOutputs::Hidden(Vec::new()), Vec::new()),
        };
        self.engine.profile.ended(OpKind::Data);
        self.backward(first, saved, gradient)?;
        Ok(outcome)
    }

    pub fn finish(self) -> Result<()> {
        self.comm.finish().inspect(|()| self.engine.profile.ended(OpKind::Waiting))
    }

    fn forward(&mut self, keep: impl Fn(usize) -> Keep) -> Result<(LogProbs, Vec<Saved>)> {
        let (stages, device) = (self.spec.stages.len(), self.engine.compute.device);
        self.engine.world.enter("the forward pass");
        let allocator = BufferAllocator::new(device, &self.engine.offload_dir);
        let mut saved = Vec::new();
        let mut outputs = StageOutputs::Hidden(Vec::new());
        for stage in 0..stages {
            let weights = self.weights(forward_schedule(stages, stage))?;
            if self.is_idle() {
                continue;
            }
            let inputs = outputs.into_hidden()?;
            let tape;
            (outputs, tape) = self.run(stage, &weights, &inputs, keep(stage) == Keep::Tape)?;
            if let Some(Saved::Inputs(earlier)) = saved.last_mut() {
                earlier.settle()?;
            }
            saved.extend(tape.map(Saved::Tape));
            if let (Keep::Inputs, StageOutputs::Hidden(outputs)) = (keep(stage), &outputs) {
                let offload = self.engine.offload_activations;
                saved.push(Saved::Inputs(CheckpointedInputs::new(inputs, outputs, offload, &allocator)?));
            }
        }
        let head = match self.is_idle() {
            true => HeadValues::new(Tensor::f_zeros([0], (Kind::Float, device))?),
            false => outputs.into_head()?,
        };
        Ok((LogProbs::from_head(head, self.pack), saved))
    }

    /// With nothing `saved`, it only takes part in the collectives.
    fn backward(
        &mut self,
        first: usize,
        mut saved: Vec<Saved>,
        mut gradients: StageOutputs<Option<Tensor>>,
    ) -> Result<()> {
        let (spec, device) = (self.spec.clone(), self.engine.compute.device);
        self.engine.world.enter("the backward pass");
        for stage in (first..spec.stages.len()).rev() {
            let mut weights = self.weights(backward_schedule(&spec, first, stage))?;
            self.comm.open_gradients(stage, &mut weights)?;
            self.engine.profile.ended(OpKind::Waiting);
            let own = saved.pop();
            if let Some(Saved::Inputs(next)) = saved.last_mut() {
                next.prefetch(device)?;
            }
            let tape = match own {
                Some(Saved::Tape(tape)) => Some(tape),
                Some(Saved::Inputs(inputs)) => self.run(stage, &weights, &inputs.take(device)?, true)?.1,
                None => None,
            };
            if let Some(tape) = tape {
                let grad_inputs =
                    tape.backward(gradients, &weights).map_err(|error| in_stage(stage, error))?;
                gradients = StageOutputs::Hidden(grad_inputs);
            }
            drop(weights);
            self.comm.close_gradients()?;
        }
        Ok(())
    }

    fn weights(&mut self, stages: [Option<usize>; 3]) -> Result<Weights> {
        let weights = self.comm.weights(stages)?;
        self.engine.profile.ended(OpKind::Waiting);
        Ok(Weights {
            dropout_state: self.dropout_state.clone(),
            profile: self.engine.profile.clone(),
            ..weights
        })
    }

    fn run(
        &self,
        stage: usize,
        weights: &Weights,
        inputs: &[Tensor],
        record: bool,
    ) -> Result<(StageOutputs<Tensor>, Option<Tape>)> {
        let definition = &self.spec.stages[stage].0;
        Graph::run(self.engine.compute, weights, inputs, record, |graph, inputs| {
            definition.forward(graph, self.pack, inputs)
        })
        .map_err(|error| in_stage(stage, error))
    }

    /// Each rank decides for itself: the choice changes neither the collectives nor the result.
    fn recomputes(&self) -> bool {
        let Engine { recompute, offload_activations, compute, .. } = *self.engine;
        let activations = || self.spec.kept_bytes(compute, self.pack.all_tokens()) as u64;
        recompute
            .unwrap_or_else(|| offload_activations != Offload::None || activations() > self.engine.room() / 2)
    }

    fn is_idle(&self) -> bool {
        self.pack.targets.is_empty()
    }
}

fn in_stage(stage: usize, error: Error) -> Error {
    match error {
        Error::OutOfMemory(_) => error,
        _ => Error::Failure(format!("in stage {stage} of the model: {error}")),
    }
}
