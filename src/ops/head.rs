//! The output head. It computes the log-probs of target tokens one chunk of the vocabulary at a time, so that
//! the full logits are never materialised.

use tch::{Kind, Tensor};

use super::compute::fp32;
use super::head_table::TableRange;
use super::{Compute, Graph, HeadValues, Linear, OpKind, ParamId, Value, Weights};
use crate::data::{HeadOutput, Target};
use crate::error::Result;

/// A chunk is small enough for a CPU's cache, and on a GPU large enough to keep the device busy.
const LOGITS_IN_A_CHUNK_ON_CPU: i64 = 1 << 21;
const LOGITS_IN_A_CHUNK_ON_GPU: i64 = 1 << 26;
/// A chunk is a multiple of this many tokens, which splits evenly into the blocks of a matmul.
const CHUNK_UNIT: i64 = 384;
/// Chunks are kept for the backward pass up to this many logits. The rest are recomputed.
const LOGITS_KEPT: i64 = 1 << 26;

/// The limits on how many logits exist at once.
#[derive(Clone, Copy)]
struct LogitLimits {
    per_chunk: i64,
    /// The most logits that are kept for the backward pass.
    kept: i64,
}

impl LogitLimits {
    fn new(compute: Compute) -> Self {
        Self { per_chunk: logits_in_a_chunk(compute), kept: LOGITS_KEPT }
    }
}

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
        table: ParamId,
        targets: &[Target],
        head_output: HeadOutput,
    ) -> Result<HeadValues<Value>> {
        Ok(match head_output {
            HeadOutput::LogProbs => HeadValues::new(self.target_logprobs(hidden, table, targets)?),
            HeadOutput::AtTemperature(temperature) => {
                let scaled = self.scale(hidden, temperature.recip())?;
                HeadValues::new(self.target_logprobs(&scaled, table, targets)?)
            }
            HeadOutput::WithSquaredProbs => {
                let mut log_sum_squared_probs = Tensor::new();
                let limits = LogitLimits::new(self.compute);
                let logprobs =
                    self.chunked_logprobs(hidden, table, targets, limits, Some(&mut log_sum_squared_probs))?;
                let log_sum_squared_probs = Some(Value::constant(log_sum_squared_probs));
                HeadValues { log_sum_squared_probs, ..HeadValues::new(logprobs) }
            }
            HeadOutput::Logits => {
                let rows = self.rows_of(hidden, targets)?;
                let rows = self.compute.operand(&rows.tensor)?;
                let vocabulary = self.weights.value(table)?.size2()?.0;
                let logits =
                    TableRange::new(self.compute, self.weights, table, 0..vocabulary)?.logits(&rows)?;
                HeadValues::new(self.record(OpKind::Head, logits, &[], |_, _| Ok(Vec::new())))
            }
        })
    }

    /// Runs a reward model's head, whose `weight` has one row. Returns one fp32 score for each target.
    pub fn target_scores(&mut self, hidden: &Value, weight: ParamId, targets: &[Target]) -> Result<Value> {
        let rows = self.rows_of(hidden, targets)?;
        let scores = self.linear(&rows, Linear { weight, bias: None })?;
        self.derived([&scores], |[scores]| Ok(fp32(scores)?.f_view([-1])?))
    }

    /// Selects the hidden state that predicts each target.
    fn rows_of(&mut self, hidden: &Value, targets: &[Target]) -> Result<Value> {
        self.select_rows(hidden, self.compute.indices(targets.iter().map(|target| target.after))?)
    }

    /// Returns the fp32 log-prob of each target. A target's `after` is a row of `hidden`, and `table` has the
    /// shape `[vocabulary, width]`.
    pub(super) fn target_logprobs(
        &mut self,
        hidden: &Value,
        table: ParamId,
        targets: &[Target],
    ) -> Result<Value> {
        self.chunked_logprobs(hidden, table, targets, LogitLimits::new(self.compute), None)
    }

    /// Implements `target_logprobs`, and also fills in `log_sum_squared_probs` if that is given.
    fn chunked_logprobs(
        &mut self,
        hidden: &Value,
        table: ParamId,
        targets: &[Target],
        limits: LogitLimits,
        log_sum_squared_probs: Option<&mut Tensor>,
    ) -> Result<Value> {
        let compute = self.compute;
        let input = compute.operand(&hidden.tensor)?;
        let (rows, width) = input.size2()?;
        let vocabulary = self.weights.value(table)?.size2()?.0;

        // With fewer rows than `width`, the chunk's part of the table's gradient is larger than its logits, and
        // sets the limit.
        let step = (limits.per_chunk / rows.max(width) / CHUNK_UNIT).max(1) * CHUNK_UNIT;
        let mut by_chunk = vec![Vec::new(); (vocabulary as usize).div_ceil(step as usize)];
        for (index, target) in targets.iter().enumerate() {
            by_chunk[target.token as usize / step as usize].push((index as u32, target));
        }

        let mut target_logits = Tensor::f_zeros([targets.len() as i64], (Kind::Float, compute.device))?;
        let mut chunks = Vec::new();
        let mut log_sums = Vec::new();
        let mut log_norms = Vec::new();
        for (first, inside) in (0..vocabulary).step_by(step as usize).zip(by_chunk) {
            let tokens = step.min(vocabulary - first);
            let cell = |target: &Target| target.after * tokens as u32 + target.token - first as u32;
            let targets = compute.indices(inside.iter().map(|(index, _)| *index))?;
            let cells = compute.indices(inside.iter().map(|(_, target)| cell(target)))?;

            let logits =
                TableRange::new(compute, self.weights, table, first..first + tokens)?.logits(&input)?;
            let _ = target_logits.f_index_copy_(0, &targets, &logits.f_take(&cells)?)?;
            let [exponentials, largest, sum] = exponentiate(compute, logits)?;
            log_sums.push(sum.f_log()?.f_add_(&largest)?);
            if log_sum_squared_probs.is_some() {
                log_norms.push(exponentials.f_norm_scalaropt_dim(2.0, 1, true)?.f_log_()?.f_add_(&largest)?);
            }
            let kept =
                (self.is_recording() && (first + tokens) * rows <= limits.kept).then_some(exponentials);
            chunks.push(VocabChunk { first, tokens, targets, cells, largest, kept });
        }

        let log_sum = Tensor::f_cat(&log_sums, 1)?.f_logsumexp(1, true)?;
        let target_rows = compute.indices(targets.iter().map(|target| target.after))?;
        let logprobs = target_logits.f_sub(&log_sum.f_take(&target_rows)?)?;
        if let Some(log_sum_squared_probs) = log_sum_squared_probs {
            let log_squares = Tensor::f_cat(&log_norms, 1)?.f_sub_(&log_sum)?.f_mul_scalar_(2.0)?;
            *log_sum_squared_probs = log_squares.f_logsumexp(1, false)?.f_take(&target_rows)?;
        }

        let saved = HeadActivations { compute, table, input, chunks, log_sum, target_rows };
        Ok(self.record(OpKind::Head, logprobs, &[hidden], move |gradient, weights| {
            Ok(vec![saved.backward(gradient, weights)?])
        }))
    }
}

/// The state that the head's forward pass saves for its backward pass.
struct HeadActivations {
    compute: Compute,
    table: ParamId,
    input: Tensor,
    chunks: Vec<VocabChunk>,
    /// Each row's log-sum-exp over the whole vocabulary.
    log_sum: Tensor,
    target_rows: Tensor,
}

impl HeadActivations {
    /// Returns the gradient of the hidden states, and accumulates that of the table. A log-prob's gradient with
    /// respect to the logits is its target's one-hot vector minus the softmax.
    fn backward(self, grad_logprobs: &Tensor, weights: &Weights) -> Result<Tensor> {
        let compute = self.compute;
        let grad_log_sum =
            self.log_sum.f_zeros_like()?.f_put_(&self.target_rows, &grad_logprobs.f_neg()?, true)?;
        let grad_input = Tensor::f_zeros(self.input.size(), (Kind::Float, compute.device))?;
        for VocabChunk { first, tokens, targets, cells, largest, kept } in self.chunks {
            let table = TableRange::new(compute, weights, self.table, first..first + tokens)?;
            let mut exponentials = match kept {
                Some(kept) => kept,
                None => {
                    let [exponentials, ..] = exponentiate(compute, table.logits(&self.input)?)?;
                    exponentials
                }
            };

            let factor = largest.f_sub(&self.log_sum)?.f_exp_()?.f_mul_(&grad_log_sum)?;

            let grad_logits =
                exponentials.f_mul_(&factor)?.f_put_(&cells, &grad_logprobs.f_take(&targets)?, true)?;
            table.backward(compute.operand(&grad_logits)?, &self.input, &grad_input)?;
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

fn logits_in_a_chunk(compute: Compute) -> i64 {
    if compute.device.is_cuda() { LOGITS_IN_A_CHUNK_ON_GPU } else { LOGITS_IN_A_CHUNK_ON_CPU }
}

/// The memory that the head needs for its logits, in bytes.
pub(crate) struct LogitBytes {
    /// The logits that are kept for the backward pass.
    pub kept: usize,
    /// The most that the forward pass holds beside those.
    pub forward: usize,
    /// The most that the backward pass holds beside those, which in bf16 includes a rounded copy of a chunk's gradient.
    pub backward: usize,
    /// The fp32 temporary in which bf16 matmuls compute a chunk of the table's gradient.
    pub table_gradient: usize,
}

impl LogitBytes {
    pub fn new(compute: Compute, rows: usize, width: usize, vocabulary: usize) -> Self {
        let per_chunk = logits_in_a_chunk(compute) as usize;
        let all = rows * vocabulary;
        let kept = all.min(LOGITS_KEPT as usize);
        let chunk = all.min(per_chunk);
        let is_bf16 = usize::from(compute.kind == Kind::BFloat16);
        Self {
            kept: 4 * kept,
            forward: 4 * chunk.min(all - kept),
            backward: is_bf16 * 2 * chunk,
            table_gradient: is_bf16 * 4 * width * vocabulary.min(per_chunk / rows.max(width)),
        }
    }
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
        let table = wave(903, 0.7).set_requires_grad(true);
        let targets = [(0, 902), (1, 0), (1, 384), (3, 383), (4, 770), (4, 770)]
            .map(|(after, token)| Target { after, token });
        let cells = Tensor::from_slice(&targets.map(|target| i64::from(target.after * 903 + target.token)));
        let expected = hidden.mm(&table.tr()).log_softmax(1, None).take(&cells);
        let grad_logprobs = Tensor::from_slice(&[1.0_f32, -2.0, 0.5, 3.0, 1.5, -0.25]);
        (&expected * &grad_logprobs).sum(None).backward();

        let compute = Compute::PORTABLE;
        for (in_a_chunk, kept) in [(1 << 20, 1 << 20), (1, 1 << 20), (1, 5 * 768), (1, 0)] {
            let id = ParamId(0);
            let grad_table = table.zeros_like();
            let weights = Weights {
                values: [(id, crate::ops::Stored::Dense(table.detach()))].into(),
                gradients: [(id, grad_table.shallow_clone())].into(),
                ..Weights::default()
            };
            let mut log_sum_squared_probs = Tensor::new();
            let (logprobs, tape) =
                Graph::run(compute, &weights, &[hidden.detach()], true, |graph, inputs| {
                    Ok(StageOutputs::Hidden(vec![graph.chunked_logprobs(
                        &inputs[0],
                        id,
                        &targets,
                        LogitLimits { per_chunk: in_a_chunk, kept },
                        Some(&mut log_sum_squared_probs),
                    )?]))
                })
                .unwrap();
            let logprobs = logprobs.into_hidden().unwrap();
            let squares = hidden.mm(&table.tr()).softmax(1, None).square().sum_dim_intlist(1, false, None);
            assert!(log_sum_squared_probs.allclose(
                &squares.log().take(&cells.floor_divide_scalar(903)),
                1e-4,
                1e-5,
                false
            ));
            let grad_hidden = tape
                .unwrap()
                .backward(StageOutputs::Hidden(vec![Some(grad_logprobs.copy())]), &weights)
                .unwrap()
                .remove(0)
                .unwrap();
            for (ours, theirs) in
                [(&logprobs[0], &expected), (&grad_hidden, &hidden.grad()), (&grad_table, &table.grad())]
            {
                assert!(ours.allclose(theirs, 1e-4, 1e-5, false), "{in_a_chunk} in a chunk, {kept} kept");
            }
        }
    }
}
