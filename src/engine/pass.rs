//! One model's pass over one pack: forward through the stages, then the loss, then backward.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;

use tch::{Kind, Tensor};

use super::activation_checkpoint::CheckpointedInputs;
use super::comm::CommScheduler;
use super::parallel::part::PassPart;
use super::schedule::{Event, Keep, PassKind, schedule};
use super::shards::buffer::BufferAllocator;
use super::{Engine, LogProbs, Model, require_shareable_packs};
use crate::error::{Error, Result, bad_input};
use crate::model::ModelSpec;
use crate::ops::{DropoutState, Graph, HeadValues, OpKind, StageOutputs, Tape, TeacherHead, Weights};
use crate::pack::{HeadOutput, Pack, PreparedPack};
use crate::torch::catch_out_of_memory;

impl Engine {
    /// Runs one forward pass, without gradients.
    pub fn logprobs(&mut self, model: &mut Model, pack: &Pack) -> Result<LogProbs> {
        self.with_pass(model, pack, PassKind::Forward, |pass, events| {
            pass.perform(events)?;
            pass.take_logprobs()
        })
    }

    /// Runs a teacher over packs that ask for `HeadOutput::Hidden`, and returns what a student's pass over each pack needs of
    /// it. A pack without targets needs nothing.
    pub(crate) fn teacher_heads<'pack>(
        &mut self,
        teacher: &mut Model,
        packs: impl Iterator<Item = &'pack Pack>,
    ) -> Result<Vec<Option<Rc<TeacherHead>>>> {
        let mut heads = Vec::new();
        // Every pass gathers the last stage again, and only the first copy is kept.
        let mut kept_weights = None;
        for pack in packs {
            let (hidden, weights) = self.with_pass(teacher, pack, PassKind::Forward, |pass, events| {
                pass.perform(events)?;
                Ok((pass.take_logprobs()?.tokens().shallow_clone(), pass.head_weights.take()))
            })?;
            heads.push(weights.zip(teacher.spec.lm_head).map(|(weights, head)| {
                Rc::new(TeacherHead {
                    hidden,
                    head,
                    weights: kept_weights.get_or_insert(Rc::new(weights)).clone(),
                })
            }));
        }
        Ok(heads)
    }

    /// Runs one forward and backward pass, which adds the gradient of `loss` to the model's. `loss` returns a scalar,
    /// and is not called for a pack without targets. Gradients are summed over passes and ranks, so divide the loss by
    /// the whole step's count of examples or tokens.
    pub fn forward_backward(
        &mut self,
        model: &mut Model,
        pack: &Pack,
        loss: impl FnOnce(&LogProbs) -> Result<Tensor>,
    ) -> Result<()> {
        self.accumulate(model, pack, false, loss, &mut || {})
    }

    /// Does what `forward_backward` does. If the pass `ends_step`, the update must follow, and the reductions that
    /// would precede it overlap with this backward instead. `between_stages` may compute, but not communicate.
    pub(crate) fn accumulate(
        &mut self,
        model: &mut Model,
        pack: &Pack,
        ends_step: bool,
        loss: impl FnOnce(&LogProbs) -> Result<Tensor>,
        between_stages: &mut dyn FnMut(),
    ) -> Result<()> {
        let kind = PassKind::ForwardBackward { first_trained: model.first_trained_stage()?, ends_step };
        model.is_reduced = ends_step;
        self.with_pass(model, pack, kind, |pass, events| {
            let (forward, backward) =
                events.split_at(events.iter().take_while(|&&event| event != Event::Loss).count());
            let mut perform = |pass: &mut Pass, events: &[Event]| {
                let stages =
                    events.split_inclusive(|event| matches!(event, Event::Forward(_) | Event::Backward(_)));
                stages.into_iter().try_for_each(|events| pass.perform(events).map(|()| between_stages()))
            };
            perform(pass, forward)?;
            let loss_outcome = pass.differentiate(loss)?;
            perform(pass, backward)?;
            Ok(loss_outcome)
        })?
    }

    fn with_pass<T>(
        &mut self,
        model: &mut Model,
        pack: &Pack,
        kind: PassKind,
        run: impl FnOnce(&mut Pass, &[Event]) -> Result<T>,
    ) -> Result<T> {
        self.require_usable(model)?;
        require_shareable_packs(&model.spec, self.context_ranks)?;
        let began = Instant::now();
        let arranged = model.spec.arranged(pack);
        let pack = arranged.as_ref().unwrap_or(pack);
        let vocabulary = model.spec.vocabulary;
        let unknown_token = model.spec.unknown_token(pack.added_tokens());
        // A bad pack still takes part as an empty one, or the other ranks would wait for this one.
        let pack = if unknown_token.is_some() { &Pack::new() } else { pack };
        let events = schedule(&model.spec, &model.layouts(), &model.stage_units, kind);

        self.interrupted = true;
        let outcome = catch_out_of_memory(|| {
            self.world.enter("the forward pass");
            let part = self.part_in_pass(model, pack, kind)?;
            let mut pass = Pass::new(self, model, &part, kind)?;
            let outcome = run(&mut pass, &events)?;
            pass.comm.finish()?;
            Ok(outcome)
        })?;
        self.profile.ended(OpKind::Waiting);
        self.world.enter("the reduction of results");
        self.interrupted = false;
        model.was_busy_since(began);
        let first_trained = if let PassKind::ForwardBackward { first_trained, .. } = kind {
            Some(first_trained)
        } else {
            None
        };
        if self.is_first_of_its_pack() {
            self.flops.update(|flops| flops + model.spec.flops(pack, first_trained));
        }

        if let Some(token) = unknown_token {
            bad_input!("token {token} lies outside the model's vocabulary of {vocabulary}");
        }
        Ok(outcome)
    }
}

struct Pass<'pass> {
    engine: &'pass Engine,
    comm: CommScheduler<'pass>,
    spec: Rc<ModelSpec>,
    part: &'pass PassPart<'pass>,
    kind: PassKind,
    /// The teacher's head, with its hidden states at this rank's targets.
    teacher: Option<Rc<TeacherHead>>,
    dropout: Option<Rc<DropoutState>>,
    prepared: Rc<RefCell<PreparedPack>>,
    /// This allocator provides the space for offloaded activations.
    allocator: BufferAllocator<'pass>,
    /// The outputs of the stage that ran last. It is empty once the loss has taken them.
    outputs: Option<StageOutputs<Tensor>>,
    /// The weights of the last stage, which outlive a teacher's pass.
    head_weights: Option<Weights>,
    /// What each stage's forward has left for its backward, as a stack.
    saved: Vec<Saved>,
    /// The gradients of the outputs of the stage whose backward is next. Without them the backward pass computes
    /// nothing, and only takes part in the collectives.
    grad_outputs: Option<StageOutputs<Option<Tensor>>>,
}

enum Saved {
    Tape(Tape),
    Inputs(CheckpointedInputs),
}

impl<'pass> Pass<'pass> {
    fn new(
        engine: &'pass Engine,
        model: &'pass mut Model,
        part: &'pass PassPart,
        kind: PassKind,
    ) -> Result<Self> {
        let pack = part.pack();
        let spec = model.spec.clone();
        let device = engine.compute.device;
        let has_dropout = spec.has_dropout || spec.lora.values().any(|update| update.dropout > 0.0);
        let mut dropout = None;
        if let (Some(seed), PassKind::ForwardBackward { .. }) = (model.dropout_seed, kind)
            && has_dropout
            && !pack.targets.is_empty()
        {
            dropout = Some(Rc::new(DropoutState::new(seed, pack, device)?));
        }
        let mut prepared = Rc::default();
        if !pack.targets.is_empty() {
            prepared = Rc::new(spec.prepare(engine.compute, pack, dropout.as_deref())?.into());
        }
        let teacher = part.own_teacher(model.teacher.clone())?;
        engine.profile.ended(OpKind::Data);
        Ok(Self {
            engine,
            comm: CommScheduler::new(engine, model),
            spec,
            part,
            kind,
            teacher,
            dropout,
            prepared,
            allocator: BufferAllocator::new(device, &engine.offload_dir),
            outputs: None,
            head_weights: None,
            saved: Vec::new(),
            grad_outputs: None,
        })
    }

    fn perform(&mut self, events: &[Event]) -> Result<()> {
        for &event in events {
            match event {
                Event::Transfer(transfer) => self.comm.perform(transfer)?,
                Event::Forward(stage) => self.forward(stage)?,
                // `differentiate` has run the loss by now, since only the caller has it.
                Event::Loss => self.engine.world.enter("the backward pass"),
                Event::Backward(stage) => self.backward(stage)?,
            }
        }
        Ok(())
    }

    fn forward(&mut self, stage: usize) -> Result<()> {
        let weights = self.weights(stage)?;
        if self.part.is_idle() {
            return Ok(());
        }
        let keep = self.kind.keep(&self.spec, stage, self.part.recompute_before);
        let inputs = self.outputs.take().map_or(Ok(Vec::new()), StageOutputs::into_hidden)?;
        let (outputs, tape) = self.run_stage(stage, &weights, &inputs, keep == Keep::Tape)?;

        // The previous stage's inputs have had this stage's compute time to reach the host.
        if let Some(Saved::Inputs(previous)) = self.saved.last_mut() {
            previous.wait_for_offload()?;
        }
        self.saved.extend(tape.map(Saved::Tape));
        if let (Keep::Inputs, StageOutputs::Hidden(outputs)) = (keep, &outputs) {
            let offload = self.engine.offload_activations;
            self.saved.push(Saved::Inputs(CheckpointedInputs::new(
                inputs,
                outputs,
                offload,
                &self.allocator,
            )?));
        }
        if let (HeadOutput::Hidden, StageOutputs::Head(_)) = (self.part.pack().head_output, &outputs) {
            self.head_weights = Some(weights);
        }
        self.outputs = Some(outputs);
        Ok(())
    }

    /// Collective. Returns the head's results, at all of the pack's targets on the rank that computes its loss.
    fn take_head(&mut self) -> Result<HeadValues<Tensor>> {
        match self.outputs.take() {
            Some(outputs) => self.part.gather(outputs.into_head()?),
            None => Ok(HeadValues::new(Tensor::f_zeros([0], (Kind::Float, self.engine.compute.device))?)),
        }
    }

    fn take_logprobs(&mut self) -> Result<LogProbs> {
        self.part.logprobs(self.take_head()?)
    }

    /// Computes the loss and its gradient. The inner error is the loss's own: the pass then adds no gradient, but goes
    /// on, so that it stays in step with the other ranks.
    fn differentiate(&mut self, loss: impl FnOnce(&LogProbs) -> Result<Tensor>) -> Result<Result<()>> {
        self.engine.world.enter("the loss");
        if self.part.is_idle() {
            return Ok(Ok(()));
        }
        let head = self.take_head()?;
        let zeros = self.part.zero_gradients(&head)?;
        let (mut gradients, mut outcome) = (None, Ok(()));
        if self.part.has_loss() {
            match self.part.logprobs(head)?.differentiate(loss) {
                Ok((value, of_loss)) => {
                    self.comm.model.add_loss(value)?;
                    gradients = Some(of_loss);
                }
                // The ranks cannot be kept in step without memory.
                Err(error @ Error::OutOfMemory(_)) => return Err(error),
                Err(error) => outcome = Err(error),
            }
        }
        self.grad_outputs = self.part.scatter(gradients, zeros)?.map(StageOutputs::Head);
        if self.grad_outputs.is_none() {
            self.saved.clear();
        }
        self.engine.profile.ended(OpKind::Data);
        Ok(outcome)
    }

    fn backward(&mut self, stage: usize) -> Result<()> {
        let mut weights = self.weights(stage)?;
        let Some((saved, grad_outputs)) = self.saved.pop().zip(self.grad_outputs.take()) else {
            return Ok(());
        };
        weights.is_recomputed = matches!(saved, Saved::Inputs(_));
        let device = self.engine.compute.device;
        // The next stage's offloaded inputs return while this stage computes.
        if let Some(Saved::Inputs(next)) = self.saved.last_mut() {
            next.prefetch(device)?;
        }

        let tape = match saved {
            Saved::Tape(tape) => Some(tape),
            Saved::Inputs(inputs) => self.run_stage(stage, &weights, &inputs.take(device)?, true)?.1,
        };
        if let Some(tape) = tape {
            let grad_inputs =
                tape.backward(grad_outputs, &weights).map_err(|error| in_stage(stage, error))?;
            self.grad_outputs = Some(StageOutputs::Hidden(grad_inputs));
        }
        Ok(())
    }

    fn weights(&self, stage: usize) -> Result<Weights> {
        let weights = self.comm.weights(stage)?;
        self.engine.profile.ended(OpKind::Waiting);
        Ok(Weights {
            prepared: self.prepared.clone(),
            dropout_state: self.dropout.clone(),
            teacher: self.teacher.clone(),
            context_group: self.engine.context_group(),
            tiles: self.part.tiles,
            profile: self.engine.profile.clone(),
            ..weights
        })
    }

    fn run_stage(
        &self,
        stage: usize,
        weights: &Weights,
        inputs: &[Tensor],
        record: bool,
    ) -> Result<(StageOutputs<Tensor>, Option<Tape>)> {
        let definition = &self.spec.stages[stage].0;
        Graph::run(self.engine.compute, weights, inputs, record, |graph, inputs| {
            definition.forward(graph, self.part.pack(), inputs)
        })
        .map_err(|error| in_stage(stage, error))
    }
}

fn in_stage(stage: usize, error: Error) -> Error {
    match error {
        Error::OutOfMemory(_) | Error::Link(_) => error,
        _ => Error::Failure(format!("in stage {stage} of the model: {error}")),
    }
}
