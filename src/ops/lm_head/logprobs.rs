//! The output head. It computes the log-probs of target tokens one chunk of the vocabulary at a time, so that
//! the full logits are never materialised.

use tch::{Kind, Tensor};

use super::chunks::{Chunk, ChunkSummaries};
use super::limits::LogitLimits;
use super::matrix::HeadRows;
use super::targets::{target_rows, targets_by_chunk};
use crate::error::Result;
use crate::ops::device::compute::fp32;
use crate::ops::{Compute, FastPath, Graph, HeadValues, Linear, LmHead, OpKind, ParamId, Value, Weights};
use crate::pack::{HeadOutput, Target};

/// A range of the vocabulary, with what the backward pass needs of its logits.
struct VocabChunk {
    first: i64,
    tokens: i64,
    /// The indices of the targets whose tokens lie in this chunk.
    targets: Tensor,
    /// The position of each of those targets in the chunk's flattened logits.
    cells: Tensor,
    /// Each row's largest logit.
    largest: Tensor,
    /// The values of `exp(logits - largest)`, or `None` if the backward pass must recompute them.
    kept: Option<Tensor>,
}

impl Graph<'_> {
    /// Runs the language-model head, and returns what `head_output` asks for at each target.
    pub fn lm_head(
        &mut self,
        hidden: &Value,
        head: LmHead,
        targets: &[Target],
        head_output: HeadOutput,
    ) -> Result<HeadValues<Value>> {
        let context_ranks = self.weights.context_group.as_ref().map_or(1, |group| group.size);
        let limits = LogitLimits::new(self.compute).shared_by(context_ranks);
        match head_output {
            HeadOutput::AtTemperature(temperature) => {
                let scaled = self.scale(hidden, temperature.recip())?;
                // The temperature divides the capped logits, and so the cap too.
                let head = LmHead { soft_cap: head.soft_cap.map(|cap| cap / temperature), ..head };
                self.chunked_logprobs(&scaled, head, targets, limits, HeadOutput::LogProbs)
            }
            HeadOutput::Logits => {
                let rows = self.rows_of(hidden, targets)?;
                let rows = self.compute.operand(&rows.tensor)?;
                let vocabulary = self.weights.shape(head.vocab_matrix)?[0];
                let logits = HeadRows::new(self.compute, self.weights, head, 0..vocabulary)?.logits(&rows)?;
                Ok(HeadValues::new(self.record(OpKind::Head, logits, &[], |_, _| Ok(Vec::new()))))
            }
            HeadOutput::Hidden => Ok(HeadValues::new(self.rows_of(hidden, targets)?)),
            HeadOutput::Divergence(settings) => {
                let rows = self.rows_of(hidden, targets)?;
                self.divergence(&rows, head, settings)
            }
            _ => self.chunked_logprobs(hidden, head, targets, limits, head_output),
        }
    }

    /// Runs a reward model's head, whose `weight` has one row. Returns one fp32 score for each target.
    pub fn target_scores(&mut self, hidden: &Value, weight: ParamId, targets: &[Target]) -> Result<Value> {
        let rows = self.rows_of(hidden, targets)?;
        let scores = self.linear(&rows, Linear { weight, bias: None })?;
        self.derived([&scores], |[scores]| Ok(fp32(scores)?.f_view([-1])?))
    }

    /// Selects the hidden state that predicts each target.
    fn rows_of(&mut self, hidden: &Value, targets: &[Target]) -> Result<Value> {
        self.select_rows(hidden, self.uploaded_tensor(target_rows(targets.into()))?)
    }

    /// Returns the fp32 log-prob of each target, with the statistic that is `wanted`. A target's `after` is a row of
    /// `hidden`.
    pub(in crate::ops) fn chunked_logprobs(
        &mut self,
        hidden: &Value,
        head: LmHead,
        targets: &[Target],
        limits: LogitLimits,
        wanted: HeadOutput,
    ) -> Result<HeadValues<Value>> {
        let (rows, width) = hidden.tensor.size2()?;
        let vocabulary = self.weights.shape(head.vocab_matrix)?[0];
        let step = limits.chunk_size(rows, width);
        // A soft cap's gradient needs the logits themselves, which a kept chunk has only with the kernels.
        let may_keep = self.is_recording() && (head.soft_cap.is_none() || self.compute.takes(FastPath::Head));
        let chunk_at = |first: i64| {
            let end = vocabulary.min(first + step);
            Chunk { tokens: first..end, is_kept: may_keep && end * rows <= limits.kept }
        };
        let chunks = (0..vocabulary).step_by(step as usize).map(chunk_at).collect();

        let (logprobs, summaries) = match self.compute.fused(FastPath::Head) {
            Some(kernels) => self.fused_logprobs(kernels, hidden, head, targets, chunks)?,
            None => self.portable_logprobs(hidden, head, targets, chunks, step, wanted)?,
        };
        let of_targets = |of_rows: Tensor| -> Result<_> {
            let rows = self.uploaded_tensor(target_rows(targets.into()))?;
            Ok(Some(Value::constant(of_rows.f_take(&rows)?)))
        };
        let mut values = HeadValues::new(logprobs);
        match wanted {
            HeadOutput::WithSquaredProbs => {
                values.log_sum_squared_probs = of_targets(summaries.log_sum_squared_probs()?)?
            }
            HeadOutput::WithEntropy => values.entropy = of_targets(summaries.entropy()?)?,
            _ => {}
        }
        Ok(values)
    }

    fn portable_logprobs(
        &mut self,
        hidden: &Value,
        head: LmHead,
        targets: &[Target],
        ranges: Vec<Chunk>,
        chunk_size: i64,
        wanted: HeadOutput,
    ) -> Result<(Value, ChunkSummaries)> {
        let compute = self.compute;
        let input = compute.operand(&hidden.tensor)?;
        let vocabulary = self.weights.shape(head.vocab_matrix)?[0];
        let by_chunk = self.uploaded(targets_by_chunk(targets.into(), chunk_size, vocabulary))?;

        let mut target_logits = Tensor::f_zeros([targets.len() as i64], (Kind::Float, compute.device))?;
        let mut chunks = Vec::new();
        let mut summaries = ChunkSummaries::default();
        for (Chunk { tokens: range, is_kept }, lists) in ranges.into_iter().zip(by_chunk.as_chunks().0) {
            let first = range.start;
            let tokens = range.end - first;
            let [targets, cells] = lists.each_ref().map(Tensor::shallow_clone);

            let logits = HeadRows::new(compute, self.weights, head, range)?.logits(&input)?;
            let _ = target_logits.f_index_copy_(0, &targets, &logits.f_take(&cells)?)?;
            let [exponentials, largest, sum] = exponentiate(compute, logits)?;
            summaries.log_sums.push(sum.f_log()?.f_add_(&largest)?);
            if wanted == HeadOutput::WithSquaredProbs {
                summaries
                    .log_norms
                    .push(exponentials.f_norm_scalaropt_dim(2.0, 1, true)?.f_log_()?.f_add_(&largest)?);
            }
            if wanted == HeadOutput::WithEntropy {
                let weighted = exponentials.f_xlogy(&exponentials)?.f_sum_dim_intlist(1, true, None)?;
                summaries.mean_logits.push(weighted.f_div(&sum)?.f_add_(&largest)?);
            }
            let kept = is_kept.then_some(exponentials);
            chunks.push(VocabChunk { first, tokens, targets, cells, largest, kept });
        }

        let log_sum = summaries.log_sum()?;
        let target_rows = self.uploaded_tensor(target_rows(targets.into()))?;
        let logprobs = target_logits.f_sub(&log_sum.f_take(&target_rows)?)?;
        let saved = HeadActivations { compute, head, input, chunks, log_sum, target_rows };
        let logprobs = self.record(OpKind::Head, logprobs, &[hidden], move |gradient, weights| {
            Ok(vec![saved.backward(gradient, weights)?])
        });
        Ok((logprobs, summaries))
    }
}

/// The state that the head's forward pass saves for its backward pass.
struct HeadActivations {
    compute: Compute,
    head: LmHead,
    input: Tensor,
    chunks: Vec<VocabChunk>,
    /// Each row's log-sum-exp over the whole vocabulary.
    log_sum: Tensor,
    target_rows: Tensor,
}

impl HeadActivations {
    /// Returns the gradient of the hidden states, and accumulates that of the LM head. A log-prob's gradient with
    /// respect to the logits is its target's one-hot vector minus the softmax.
    fn backward(self, grad_logprobs: &Tensor, weights: &Weights) -> Result<Tensor> {
        let compute = self.compute;
        let grad_log_sum =
            self.log_sum.f_zeros_like()?.f_put_(&self.target_rows, &grad_logprobs.f_neg()?, true)?;
        let grad_input = Tensor::f_zeros(self.input.size(), (Kind::Float, compute.device))?;
        for VocabChunk { first, tokens, targets, cells, largest, kept } in self.chunks {
            let mut vocab_matrix = HeadRows::new(compute, weights, self.head, first..first + tokens)?;
            let mut exponentials = match kept {
                Some(kept) => kept,
                None => {
                    let [exponentials, ..] =
                        exponentiate(compute, vocab_matrix.logits_for_backward(&self.input)?)?;
                    exponentials
                }
            };

            let factor = largest.f_sub(&self.log_sum)?.f_exp_()?.f_mul_(&grad_log_sum)?;

            let grad_logits =
                exponentials.f_mul_(&factor)?.f_put_(&cells, &grad_logprobs.f_take(&targets)?, true)?;
            vocab_matrix.backward(compute.operand(&grad_logits)?, &self.input, &grad_input)?;
        }
        compute.activation(&grad_input)
    }
}

/// Overwrites `logits` with `exp(logits - largest)`. Returns those values, each row's largest logit, and each
/// row's sum.
fn exponentiate(compute: Compute, mut logits: Tensor) -> Result<[Tensor; 3]> {
    if let Some(cpu) = compute.cpu() {
        let [largest, sum] = cpu.exponentiate(&mut logits)?;
        return Ok([logits, largest, sum]);
    }
    let largest = logits.f_amax(1, true)?;
    let sum = logits.f_sub_(&largest)?.f_exp_()?.f_sum_dim_intlist(1, true, Kind::Float)?;
    Ok([logits, largest, sum])
}

#[cfg(test)]
mod tests {
    use tch::Device;

    use super::*;
    use crate::ops::StageOutputs;

    #[test]
    fn chunks_give_the_values_and_gradients_of_a_whole_softmax() {
        let wave = |rows: i64, pace: f64| {
            (Tensor::arange(rows * 9, (Kind::Float, Device::Cpu)) * pace).sin().view([rows, 9]) * 2.0
        };
        let hidden = wave(5, 1.3).set_requires_grad(true);
        let vocab_matrix = wave(903, 0.7).set_requires_grad(true);
        let targets = [(0, 902), (1, 0), (1, 384), (3, 383), (4, 770), (4, 770)]
            .map(|(after, token)| Target { after, token });
        let cells = Tensor::from_slice(&targets.map(|target| i64::from(target.after * 903 + target.token)));
        let expected = hidden.mm(&vocab_matrix.tr()).log_softmax(1, None).take(&cells);
        let grad_logprobs = Tensor::from_slice(&[1.0_f32, -2.0, 0.5, 3.0, 1.5, -0.25]);
        (&expected * &grad_logprobs).sum(None).backward();

        let compute = Compute::PORTABLE;
        for (in_a_chunk, kept) in [(1 << 20, 1 << 20), (1, 1 << 20), (1, 5 * 768), (1, 0)] {
            let id = ParamId(0);
            let grad_table = vocab_matrix.zeros_like();
            let weights = Weights {
                values: [(id, crate::ops::Stored::Dense(vocab_matrix.detach()))].into(),
                gradients: [(id, grad_table.shallow_clone())].into(),
                ..Weights::default()
            };
            let (logprobs, tape) =
                Graph::run(compute, &weights, &[hidden.detach()], true, |graph, inputs| {
                    let limits = LogitLimits { per_chunk: in_a_chunk, kept };
                    let mut head = |wanted| {
                        graph.chunked_logprobs(&inputs[0], LmHead::plain(id), &targets, limits, wanted)
                    };
                    let with_entropy = head(HeadOutput::WithEntropy)?;
                    let squares = head(HeadOutput::WithSquaredProbs)?.log_sum_squared_probs;
                    Ok(StageOutputs::Hidden(vec![
                        with_entropy.per_target,
                        squares.unwrap(),
                        with_entropy.entropy.unwrap(),
                    ]))
                })
                .unwrap();
            let logprobs = logprobs.into_hidden().unwrap();
            let probs = hidden.mm(&vocab_matrix.tr()).softmax(1, None);
            let sum_at_targets =
                |values: Tensor| values.sum_dim_intlist(1, false, None).take(&cells.floor_divide_scalar(903));
            assert!(logprobs[1].allclose(&sum_at_targets(probs.square()).log(), 1e-4, 1e-5, false));
            assert!(logprobs[2].allclose(&-sum_at_targets(probs.xlogy(&probs)), 1e-4, 1e-5, false));
            let grad_hidden = tape
                .unwrap()
                .backward(StageOutputs::Hidden(vec![Some(grad_logprobs.copy())]), &weights)
                .unwrap()
                .remove(0)
                .unwrap();
            for (ours, theirs) in [
                (&logprobs[0], &expected),
                (&grad_hidden, &hidden.grad()),
                (&grad_table, &vocab_matrix.grad()),
            ] {
                assert!(ours.allclose(theirs, 1e-4, 1e-5, false), "{in_a_chunk} in a chunk, {kept} kept");
            }
        }
    }
}
