//! One model's walk over one pack: forward through the stages, then back.

use std::rc::Rc;

use tch::{Kind, Tensor};

use super::traffic::Traffic;
use super::{LogProbs, Model};
use crate::data::Pack;
use crate::error::{Error, Result};
use crate::model::Blueprint;
use crate::ops::{Compute, Graph, Tape, Weights};
use crate::torch::Group;

pub(super) struct Pass<'pass> {
    traffic: Traffic<'pass>,
    blueprint: Rc<Blueprint>,
    compute: Compute,
    pack: &'pass Pack,
}

/// What a stage's forward leaves for its backward.
enum Saved {
    Tape(Tape),
    Inputs(Vec<Tensor>),
}

impl<'pass> Pass<'pass> {
    pub fn new(group: &'pass Group, compute: Compute, model: &'pass mut Model, pack: &'pass Pack) -> Self {
        Self { blueprint: model.blueprint.clone(), traffic: Traffic::new(group, model), compute, pack }
    }

    pub fn score(&mut self) -> Result<LogProbs> {
        Ok(self.forward(|_| false, false)?.0)
    }

    /// The inner error is the loss's own. The pass then adds nothing, but keeps in step with the other ranks.
    pub fn train(
        &mut self,
        recompute: bool,
        loss: impl FnOnce(&LogProbs) -> Result<Tensor>,
    ) -> Result<Result<()>> {
        let blueprint = self.blueprint.clone();
        let last = blueprint.stages.len() - 1;
        // The last stage's backward follows at once, and recomputing needs weights.
        let keeps =
            |stage: usize| !recompute || stage == last || !blueprint.stages[stage].0.backward_reads_weights();
        let (logprobs, saved) = self.forward(keeps, true)?;
        let differentiated = if self.is_idle() { Ok(None) } else { logprobs.differentiate(loss).map(Some) };
        let (outcome, gradient, saved) = match differentiated {
            Ok(Some((value, gradient))) => {
                self.traffic.model.saw_bad_loss |= !value.is_finite();
                (Ok(()), Some(gradient), saved)
            }
            other => (other.map(drop), None, Vec::new()),
        };
        self.backward(saved, gradient)?;
        Ok(outcome)
    }

    pub fn finish(self) -> Result<()> {
        self.traffic.finish()
    }

    fn forward(&mut self, keeps: impl Fn(usize) -> bool, saves: bool) -> Result<(LogProbs, Vec<Saved>)> {
        let stages = self.blueprint.stages.len();
        let (mut flow, mut saved) = (Vec::new(), Vec::new());
        for stage in 0..stages {
            let weights = self.traffic.weights(Some(stage), Some(stage + 1).filter(|&next| next < stages))?;
            if !self.is_idle() {
                let (outputs, tape) = self.run(stage, &weights, &flow, keeps(stage))?;
                let inputs = std::mem::replace(&mut flow, outputs);
                saved.extend(saves.then(|| tape.map_or(Saved::Inputs(inputs), Saved::Tape)));
            }
        }
        let tokens =
            flow.pop().map_or_else(|| Tensor::f_zeros([0], (Kind::Float, self.compute.device)), Ok)?;
        Ok((LogProbs::new(tokens, self.pack), saved))
    }

    /// With nothing `saved`, it only takes part in the collectives.
    fn backward(&mut self, mut saved: Vec<Saved>, of_logprobs: Option<Tensor>) -> Result<()> {
        let blueprint = self.blueprint.clone();
        let reads_weights = |stage: &usize| blueprint.stages[*stage].0.backward_reads_weights();
        let mut gradients = vec![of_logprobs];
        for stage in (0..blueprint.stages.len()).rev() {
            let next = stage.checked_sub(1).filter(reads_weights);
            let mut weights = self.traffic.weights(Some(stage).filter(reads_weights), next)?;
            self.traffic.open_gradients(stage, &mut weights)?;
            let tape = match saved.pop() {
                Some(Saved::Tape(tape)) => Some(tape),
                Some(Saved::Inputs(inputs)) => self.run(stage, &weights, &inputs, true)?.1,
                None => None,
            };
            if let Some(tape) = tape {
                gradients = tape.backward(gradients, &weights).map_err(|error| in_stage(stage, error))?;
            }
            drop(weights);
            self.traffic.close_gradients()?;
        }
        Ok(())
    }

    fn run(
        &self,
        stage: usize,
        weights: &Weights,
        inputs: &[Tensor],
        record: bool,
    ) -> Result<(Vec<Tensor>, Option<Tape>)> {
        let definition = &self.blueprint.stages[stage].0;
        Graph::run(self.compute, weights, inputs, record, |graph, inputs| {
            definition.forward(graph, self.pack, inputs)
        })
        .map_err(|error| in_stage(stage, error))
    }

    fn is_idle(&self) -> bool {
        self.pack.targets.is_empty()
    }
}

fn in_stage(stage: usize, error: Error) -> Error {
    let out_of_memory = error.to_string().to_lowercase().contains("memory");
    let hint =
        if out_of_memory { ". Lower train.micro_tokens, set train.recompute, or add ranks" } else { "" };
    Error::Failure(format!("in stage {stage} of the model: {error}{hint}"))
}
