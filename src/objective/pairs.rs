//! What the losses over a chosen and a rejected answer share.

use tch::{Kind, Tensor};

use super::LossInputs;

pub(super) const METRICS: [&str; 6] = [
    "rewards/chosen",
    "rewards/rejected",
    "rewards/accuracies",
    "rewards/margins",
    "logps/chosen",
    "logps/rejected",
];

/// From a value for each sequence to those of the chosen and of the rejected answers.
pub(super) fn sides(inputs: &LossInputs, values: &Tensor) -> [Tensor; 2] {
    let by_example = values.view([inputs.members.len() as i64, -1]);
    [0, 1].map(|side| by_example.select(1, side))
}

/// In the order of `METRICS`.
pub(super) fn metrics([chosen, rejected]: [Tensor; 2], logps: [Tensor; 2]) -> Vec<Tensor> {
    let margin = &chosen - &rejected;
    [chosen, rejected, margin.gt(0.0).to_kind(Kind::Float), margin].into_iter().chain(logps).collect()
}

/// The logistic loss of a margin, where a share `flipped` of the labels is taken to be wrong.
pub(super) fn logistic(margin: &Tensor, flipped: f64) -> Tensor {
    -margin.log_sigmoid() * (1.0 - flipped) - (-margin).log_sigmoid() * flipped
}

/// Makes sums over each pair's tokens into terms whose mean over the step's pairs is the mean over its tokens.
pub(super) fn over_tokens(inputs: &LossInputs, sums: &Tensor, with_prompts: bool) -> Tensor {
    let prompts: usize = inputs.step.iter().filter(|_| with_prompts).map(|pair| pair.prompt.len() - 1).sum();
    let chosen: usize = inputs.step.iter().map(|pair| pair.completions[0].len()).sum();
    sums * (inputs.step.len() as f64 / (prompts + chosen) as f64)
}
