//! A loss that the user has written in torch. Python gets the token log-probs, and returns the loss with its gradient.

use std::cell::RefCell;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use tch::{Device, Tensor};

use super::LossInputs;
use crate::data::{DataKind, Example};
use crate::distributed::World;
use crate::engine::LogProbs;
use crate::error::{Error, Result};
use crate::python::Worker;
use crate::recipe::{ModelRole, PythonName};

pub(crate) struct PythonLoss<'run> {
    python: &'run Worker,
    function: PythonName,
    data: DataKind,
    timeout: Duration,
    ranks: usize,
    /// This rank's failure. It waits here until the update, since all ranks must run the same passes.
    failure: RefCell<Option<Error>>,
}

/// The loss and the gradient that Python returns for a micro-batch. JSON has no NaN or infinity, so `None` stands for those.
#[derive(Deserialize)]
struct Differentiated {
    values: Vec<Option<f32>>,
    /// The gradient of the values' sum, for each token. It is empty if none was asked for.
    gradient: Vec<Option<f32>>,
}

impl<'run> PythonLoss<'run> {
    /// `data` is the kind of the examples. A pair has one value, and otherwise each completion has.
    pub fn new(
        python: &'run Worker,
        function: PythonName,
        data: DataKind,
        timeout: Duration,
        ranks: usize,
    ) -> Self {
        Self { python, function, data, timeout, ranks, failure: RefCell::default() }
    }

    /// Returns the number of values whose mean is the batch's loss.
    pub fn divisor(&self, batch: &[Example]) -> f64 {
        batch.iter().map(|example| self.values_of(example)).sum::<usize>() as f64
    }

    /// Returns the loss of each example. After a failure it is NaN, so that the engine skips the update.
    pub fn compute(&self, inputs: &LossInputs) -> Result<Tensor> {
        let policy = inputs.policy;
        let tokens = policy.tokens();
        let has_failed = self.failure.borrow().is_some();
        let Differentiated { values, gradient } = match (!has_failed).then(|| self.ask_python(inputs)) {
            Some(Ok(answer)) => answer,
            failed => {
                if let Some(Err(error)) = failed {
                    self.failure.replace(Some(error));
                }
                return inputs.sum_tokens_by_example(&tokens.f_mul_scalar(f64::NAN)?);
            }
        };

        let upload = |values: Vec<Option<f32>>| {
            policy.constants(values.into_iter().map(|value| value.unwrap_or(f32::NAN)))
        };
        let mut values = upload(values)?;
        if !self.data.needs_pairs() {
            values = inputs.sum_by_example(&values)?;
        }
        if gradient.is_empty() {
            return Ok(values);
        }
        // This term is zero, and has the gradient that Python found.
        let carrier = tokens.f_sub(&tokens.f_detach()?)?.f_mul(&upload(gradient)?)?;
        Ok(values.f_add(&inputs.sum_tokens_by_example(&carrier)?)?)
    }

    /// Collective. Fails on all ranks if the function has failed on any.
    pub fn agree_on_failure(&self, world: &World) -> Result<()> {
        world.agree(self.failure.take().map_or(Ok(()), Err))
    }

    fn values_of(&self, example: &Example) -> usize {
        if self.data.needs_pairs() { 1 } else { example.completions.len() }
    }

    fn ask_python(&self, inputs: &LossInputs) -> Result<Differentiated> {
        let policy = inputs.policy;
        let examples = inputs.indices.iter().map(|&index| &inputs.batch[index]);
        let rows: Vec<_> = examples.flat_map(|example| vec![example.row; self.values_of(example)]).collect();
        let is_sampled = self.data == DataKind::Prompts;
        let old_logprobs = is_sampled.then(|| inputs.old_logprobs.unwrap_or(policy));
        let arguments = json!({
            "function": self.function,
            "rows": rows,
            "lengths": policy.counts(),
            "logprobs": download(policy)?,
            "reference_logprobs": inputs.frozen.get(&ModelRole::REFERENCE).map(download).transpose()?,
            "old_logprobs": old_logprobs.map(download).transpose()?,
            "advantages": is_sampled.then(|| inputs.advantages()),
            "labels": (self.data == DataKind::Labelled).then(|| inputs.labels()),
            "needs_gradient": policy.tokens().requires_grad(),
            "timeout": self.timeout.as_secs_f64(),
        });
        self.python.call("loss", arguments, Worker::patience(self.timeout, self.ranks))
    }
}

fn download(logprobs: &LogProbs) -> Result<Vec<f32>> {
    Ok(Vec::try_from(logprobs.tokens().f_detach()?.f_to_device(Device::Cpu)?)?)
}
