//! The head of a student in distillation: the divergence from a teacher over the whole vocabulary.
//!
//! The teacher's pass leaves only the inputs of its head. Both models' logits are computed here, for a chunk of the targets
//! at a time, and again in the backward pass. No more than a chunk's logits ever exist.

use tch::{Kind, Tensor};

use super::matrix::HeadRows;
use crate::error::{Error, Result};
use crate::ops::{Compute, Graph, HeadValues, LmHead, OpKind, TeacherHead, Value};
use crate::pack::Divergence;

const LOGITS_IN_A_CHUNK_ON_CPU: i64 = 1 << 23;
const LOGITS_IN_A_CHUNK_ON_GPU: i64 = 1 << 26;
/// A chunk holds at most this many fp32 arrays of the size of its logits.
const ARRAYS_IN_A_CHUNK: usize = 6;

impl TeacherHead {
    /// Returns the temporary bytes of a student's head for a pack of so many targets.
    pub fn working_bytes(compute: Compute, targets: usize, vocabulary: usize) -> usize {
        4 * ARRAYS_IN_A_CHUNK * vocabulary * targets.min(rows_in_a_chunk(compute, vocabulary as i64) as usize)
    }
}

/// Both models' log-probs over the vocabulary, for one chunk of targets.
struct ChunkLogProbs {
    student: Tensor,
    teacher: Tensor,
}

impl Graph<'_> {
    /// Returns the divergence at each row of `hidden`, which has a row for each target, and the reverse KL there.
    pub(in crate::ops) fn divergence(
        &mut self,
        hidden: &Value,
        head: LmHead,
        settings: Divergence,
    ) -> Result<HeadValues<Value>> {
        let compute = self.compute;
        let teacher =
            self.weights.teacher.clone().ok_or_else(|| Error::Failure("the pass has no teacher".into()))?;
        let vocabulary = self.weights.shape(head.vocab_matrix)?[0];
        let rows = rows_in_a_chunk(compute, vocabulary);
        let inputs = compute.operand(&hidden.tensor)?;
        let chunks =
            inputs.f_split(rows, 0)?.into_iter().zip(compute.operand(&teacher.hidden)?.f_split(rows, 0)?);
        let chunks: Vec<_> = chunks.collect();
        let logprobs_of = move |student_logits: Tensor, teacher_input: &Tensor| {
            let teacher_logits = HeadRows::new(compute, &teacher.weights, teacher.head, 0..vocabulary)?
                .logits(teacher_input)?;
            ChunkLogProbs::new(student_logits, teacher_logits, settings.temperature)
        };

        let vocab_matrix = HeadRows::new(compute, self.weights, head, 0..vocabulary)?;
        let mut divergences = Vec::new();
        let mut reverse_kls = Vec::new();
        for (input, teacher_input) in &chunks {
            let logprobs = logprobs_of(vocab_matrix.logits(input)?, teacher_input)?;
            let reverse = kl(&logprobs.student, &logprobs.teacher)?;
            divergences.push(if settings.beta == 1.0 {
                reverse.shallow_clone()
            } else {
                logprobs.divergence(settings.beta)?
            });
            reverse_kls.push(reverse);
        }

        let divergences = Tensor::f_cat(&divergences, 0)?;
        let per_target = self.record(OpKind::Head, divergences, &[hidden], move |gradient, weights| {
            let mut vocab_matrix = HeadRows::new(compute, weights, head, 0..vocabulary)?;
            let grad_inputs = Tensor::f_zeros(inputs.size(), (Kind::Float, compute.device))?;
            let factors = gradient.f_div_scalar(settings.temperature)?.f_unsqueeze(1)?.f_split(rows, 0)?;
            for (((input, teacher_input), factors), grad_input) in
                chunks.iter().zip(factors).zip(grad_inputs.f_split(rows, 0)?)
            {
                let logprobs = logprobs_of(vocab_matrix.logits_for_backward(input)?, teacher_input)?;
                let grad_logits = logprobs.gradient(settings.beta)?.f_mul_(&factors)?;
                vocab_matrix.backward(compute.operand(&grad_logits)?, input, &grad_input)?;
            }
            Ok(vec![compute.activation(&grad_inputs)?])
        });
        Ok(HeadValues {
            reverse_kl: Some(Value::constant(Tensor::f_cat(&reverse_kls, 0)?)),
            ..HeadValues::new(per_target)
        })
    }
}

impl ChunkLogProbs {
    fn new(student_logits: Tensor, teacher_logits: Tensor, temperature: f64) -> Result<Self> {
        let logprobs = |mut logits: Tensor| {
            if temperature != 1.0 {
                let _ = logits.f_div_scalar_(temperature)?;
            }
            logits.f_log_softmax(1, None)
        };
        Ok(Self { student: logprobs(student_logits)?, teacher: logprobs(teacher_logits)? })
    }

    /// Returns each row's divergence, for a `beta` below 1.
    fn divergence(&self, beta: f64) -> Result<Tensor> {
        if beta == 0.0 {
            return kl(&self.teacher, &self.student);
        }
        let mixture = self.mixture(beta)?;
        Ok(kl(&self.student, &mixture)?.f_lerp(&kl(&self.teacher, &mixture)?, beta)?)
    }

    /// Returns the gradient of each row's divergence with respect to the student's tempered logits.
    fn gradient(self, beta: f64) -> Result<Tensor> {
        let mut probs = self.student.f_exp()?;
        if beta == 0.0 {
            return Ok(probs.f_sub_(&self.teacher.f_exp()?)?);
        }
        // The terms that come through the mixture cancel, so this is a KL's gradient with a fixed second argument.
        let (other, weight) =
            if beta == 1.0 { (self.teacher, 1.0) } else { (self.mixture(beta)?, 1.0 - beta) };
        let mut log_ratios = self.student.f_sub(&other)?;
        let means = probs.f_mul(&log_ratios)?.f_sum_dim_intlist(1, true, None)?;
        Ok(log_ratios.f_sub_(&means)?.f_mul_(&probs)?.f_mul_scalar_(weight)?)
    }

    fn mixture(&self, beta: f64) -> Result<Tensor> {
        Ok(self
            .student
            .f_add_scalar((1.0 - beta).ln())?
            .f_logaddexp(&self.teacher.f_add_scalar(beta.ln())?)?)
    }
}

/// Returns `KL(p || q)` of each row, from the log-probs of both.
fn kl(log_p: &Tensor, log_q: &Tensor) -> Result<Tensor> {
    Ok(log_p.f_exp()?.f_mul_(&log_p.f_sub(log_q)?)?.f_sum_dim_intlist(1, false, None)?)
}

fn rows_in_a_chunk(compute: Compute, vocabulary: i64) -> i64 {
    let logits = if compute.device.is_cuda() { LOGITS_IN_A_CHUNK_ON_GPU } else { LOGITS_IN_A_CHUNK_ON_CPU };
    (logits / vocabulary).max(1)
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;
    use crate::ops::{ParamId, StageOutputs, Stored, Weights, random};

    #[test]
    fn chunks_give_the_divergence_and_the_gradients_of_a_whole_softmax() {
        const VOCABULARY: i64 = LOGITS_IN_A_CHUNK_ON_CPU / 16;
        let draw = |key, rows: i64, width: i64| {
            random::normal(key, 0..(rows * width) as usize, 0.7).unwrap().view([rows, width])
        };
        let id = ParamId(0);
        let dense = |vocab_matrix: &Tensor| Weights {
            values: [(id, Stored::Dense(vocab_matrix.detach()))].into(),
            ..Weights::default()
        };
        let hidden = draw(1, 19, 3).set_requires_grad(true);
        let vocab_matrix = draw(2, VOCABULARY, 3).set_requires_grad(true);
        let teacher_table = draw(3, VOCABULARY, 5);
        let teacher = TeacherHead {
            hidden: draw(4, 19, 5),
            head: LmHead::plain(id),
            weights: Rc::new(dense(&teacher_table)),
        };

        let p = ((hidden.mm(&vocab_matrix.tr()) / 2.0).tanh() * 2.0 / 0.8).softmax(1, None);
        let q = (teacher.hidden.mm(&teacher_table.tr()) / 0.8).softmax(1, None);
        let mixture = &p * 0.7 + &q * 0.3;
        let kl_to_mixture = |own: &Tensor| (own * (own / &mixture).log()).sum_dim_intlist(1, false, None);
        let expected = kl_to_mixture(&q) * 0.3 + kl_to_mixture(&p) * 0.7;
        let grad_output = draw(5, 19, 1).view([-1]);
        (&expected * &grad_output).sum(None).backward();

        let gradients = [(id, vocab_matrix.zeros_like())].into();
        let weights = Weights { gradients, teacher: Some(Rc::new(teacher)), ..dense(&vocab_matrix) };
        let (output, tape) =
            Graph::run(Compute::PORTABLE, &weights, &[hidden.detach()], true, |graph, inputs| {
                let head = LmHead { vocab_matrix: id, soft_cap: Some(2.0) };
                Ok(StageOutputs::Head(graph.divergence(
                    &inputs[0],
                    head,
                    Divergence { beta: 0.3, temperature: 0.8 },
                )?))
            })
            .unwrap();
        let grad_inputs =
            tape.unwrap().backward(StageOutputs::Head(HeadValues::new(Some(grad_output))), &weights).unwrap();
        assert!(output.into_head().unwrap().per_target.allclose(&expected, 1e-3, 1e-5, false));
        assert!(grad_inputs[0].as_ref().unwrap().allclose(&hidden.grad(), 1e-3, 1e-5, false));
        assert!(weights.gradients[&id].allclose(&vocab_matrix.grad(), 1e-3, 1e-9, false));
    }
}
