//! Samples the next token from each row of logits. All of it runs on the device, and the host waits once, for the result.

use tch::{Kind, Tensor};

use crate::error::{Error, Result};
use crate::torch::{download, upload};

/// The top-p nucleus nearly always lies among this many tokens, which spares a CPU from sorting the whole vocabulary.
const INITIAL_TOP_K: i64 = 256;

/// How a token is chosen. The settings apply in the order of their fields, which is transformers' order.
#[derive(Clone, Copy)]
pub(crate) struct TokenSampler {
    pub repetition_penalty: f64,
    /// With 0, the likeliest token is taken.
    pub temperature: f64,
    /// With 0, there is no limit.
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
    /// Whether log-probs are taken at `temperature`, as a trainer's are, and come with entropies. Otherwise they are the
    /// model's own. Neither the penalty nor the filters ever enter them.
    pub is_for_training: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct SampledToken {
    pub token: u32,
    pub logprob: f32,
    /// The entropy of the softmax, or 0 unless the sampler `is_for_training`.
    pub entropy: f32,
}

impl TokenSampler {
    pub const GREEDY: Self = Self {
        repetition_penalty: 1.0,
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        is_for_training: false,
    };

    /// Samples one token for each row. Each row has its own number in `[0, 1)` in `uniforms`, so that its token does not
    /// depend on the other rows. `histories` has each row's tokens so far, with its prompt's.
    pub fn sample(
        &self,
        logits: &Tensor,
        uniforms: &[f32],
        histories: &[&[u32]],
    ) -> Result<Vec<SampledToken>> {
        let tokens = self.choose(&self.penalized(logits, histories)?, uniforms)?;
        let tempered = if self.is_for_training { self.tempered(logits)? } else { logits.shallow_clone() };
        let logprobs = tempered.f_log_softmax(1, None)?;
        let chosen = logprobs.f_gather(1, &tokens, false)?;
        let entropies = if self.is_for_training {
            logprobs.f_exp()?.f_mul_(&logprobs)?.f_sum_dim_intlist(1, true, None)?.f_neg_()?
        } else {
            chosen.f_zeros_like()?
        };

        // fp64 holds any token's id exactly, so that one copy brings all three columns.
        let table = Tensor::f_cat(&[tokens.f_to_kind(Kind::Double)?, chosen, entropies], 1)?;
        let table = Vec::<f64>::try_from(download(&table)?.f_view([-1])?)?;
        // A NaN or an infinity among a row's logits spoils all its log-probs.
        if !table.iter().all(|value| value.is_finite()) {
            return Err(Error::Failure(
                "the model's logits are not finite, so nothing can be sampled".into(),
            ));
        }
        let sampled = |&[token, logprob, entropy]: &[f64; 3]| SampledToken {
            token: token as u32,
            logprob: logprob as f32,
            entropy: entropy as f32,
        };
        Ok(table.as_chunks().0.iter().map(sampled).collect())
    }

    fn tempered(&self, logits: &Tensor) -> Result<Tensor> {
        let is_plain = self.temperature == 0.0 || self.temperature == 1.0;
        Ok(if is_plain { logits.shallow_clone() } else { logits.f_div_scalar(self.temperature)? })
    }

    /// Moves the logit of each token that a row has had by the penalty's factor, however often it has had it.
    fn penalized(&self, logits: &Tensor, histories: &[&[u32]]) -> Result<Tensor> {
        if self.repetition_penalty == 1.0 {
            return Ok(logits.shallow_clone());
        }
        let vocabulary = logits.size2()?.1;
        let mut cells = Vec::new();
        for (row, history) in (0..).zip(histories) {
            cells.extend(history.iter().map(|&token| row * vocabulary + i64::from(token)));
        }
        let cells = upload(&cells, logits.device())?;
        let seen = logits.f_take(&cells)?;
        let raised = seen.f_mul_scalar(self.repetition_penalty)?;
        let moved = raised.f_where_self(&seen.f_lt(0.0)?, &seen.f_div_scalar(self.repetition_penalty)?)?;
        Ok(logits.f_put(&cells, &moved, false)?)
    }

    /// Returns the tokens, in the shape `[rows, 1]`.
    fn choose(&self, logits: &Tensor, uniforms: &[f32]) -> Result<Tensor> {
        if self.temperature == 0.0 {
            return Ok(logits.f_max_dim(1, true)?.1);
        }
        let mut probabilities = self.tempered(logits)?.f_softmax(1, None)?;
        let mut least = self.least_among_likeliest(&probabilities)?;
        if self.min_p > 0.0 {
            let of_min_p = probabilities.f_amax(1, true)?.f_mul_scalar_(self.min_p)?;
            least = Some(least.map_or(Ok(of_min_p.shallow_clone()), |least| least.f_maximum(&of_min_p))?);
        }
        if let Some(least) = least {
            let _ = probabilities.f_masked_fill_(&probabilities.f_lt_tensor(&least)?, 0.0)?;
        }

        let cumulative = probabilities.f_cumsum_(1, None)?;
        let drawn =
            upload(uniforms, logits.device())?.f_unsqueeze(1)?.f_mul(&cumulative.f_narrow(1, -1, 1)?)?;
        let mut tokens = drawn.f_searchsorted(&cumulative, false, true, "right", None::<Tensor>)?;
        // A row of NaN finds no token, and is reported through its log-prob.
        Ok(tokens.f_clamp_max_(logits.size2()?.1 - 1)?)
    }

    /// Returns each row's smallest probability that `top_k` and `top_p` let through, if either is set.
    fn least_among_likeliest(&self, probabilities: &Tensor) -> Result<Option<Tensor>> {
        let vocabulary = probabilities.size2()?.1;
        let has_top_k = (1..vocabulary as usize).contains(&self.top_k);
        let most = if has_top_k { self.top_k as i64 } else { vocabulary };
        if self.top_p == 1.0 {
            let last = || probabilities.f_topk(most, 1, true, true)?.0.f_narrow(1, -1, 1);
            return Ok(has_top_k.then(last).transpose()?);
        }

        // To learn whether a few tokens are enough, the host would have to wait for a GPU.
        let mut count =
            if has_top_k || probabilities.device().is_cuda() { most } else { INITIAL_TOP_K.min(most) };
        loop {
            let (sorted, _) = probabilities.f_topk(count, 1, true, true)?;
            let mut cumulative = sorted.f_cumsum(1, None)?;
            if has_top_k {
                cumulative = cumulative.f_div(&cumulative.f_narrow(1, -1, 1)?)?;
            }
            let below_top_p = cumulative.f_lt(self.top_p)?.f_sum_dim_intlist(1, true, None)?;
            if count == most || i64::try_from(below_top_p.f_max()?)? < count {
                return Ok(Some(sorted.f_gather(1, &below_top_p.f_clamp_max(count - 1)?, false)?));
            }
            count = most.min(16 * count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: TokenSampler = TokenSampler { temperature: 1.0, ..TokenSampler::GREEDY };

    fn shares(probabilities: &[f32], sampler: TokenSampler) -> Vec<f64> {
        let uniforms: Vec<_> = (0..1000).map(|index| (index as f32 + 0.5) / 1000.0).collect();
        let logits = Tensor::from_slice(probabilities).log().repeat([1000, 1]);
        let sampled = sampler.sample(&logits, &uniforms, &[]).unwrap();
        let share =
            |token| sampled.iter().filter(|picked| picked.token as usize == token).count() as f64 / 1000.0;
        (0..probabilities.len()).map(share).collect()
    }

    #[test]
    fn tokens_come_as_often_as_the_temperature_and_the_filters_make_them_likely() {
        let probabilities = [0.1, 0.5, 0.0, 0.3, 0.1];
        let two_likeliest = [0.0, 0.625, 0.0, 0.375, 0.0];
        let likeliest = [0.0, 1.0, 0.0, 0.0, 0.0];
        for (sampler, expected) in [
            (PLAIN, [0.1, 0.5, 0.0, 0.3, 0.1]),
            (TokenSampler { temperature: 0.5, ..PLAIN }, [0.028, 0.694, 0.0, 0.25, 0.028]),
            (TokenSampler { top_p: 0.6, ..PLAIN }, two_likeliest),
            (TokenSampler { top_k: 2, ..PLAIN }, two_likeliest),
            (TokenSampler { min_p: 0.5, ..PLAIN }, two_likeliest),
            (TokenSampler { top_k: 2, top_p: 0.6, ..PLAIN }, likeliest),
            (TokenSampler::GREEDY, likeliest),
        ] {
            assert_eq!(shares(&probabilities, sampler), expected);
        }
        // The first 293 of these tokens hold half of the probability.
        let many: Vec<_> = (0..1000).map(|token| (1000 - token) as f32).collect();
        let of_many = shares(&many, TokenSampler { top_p: 0.499, ..PLAIN });
        assert_eq!(of_many.iter().rposition(|&share| share > 0.0), Some(292));
    }

    #[test]
    fn logits_that_are_not_finite_are_an_error() {
        for bad in [f32::NAN, f32::INFINITY] {
            let logits = Tensor::from_slice(&[0.0, bad, 1.0]).unsqueeze(0);
            for sampler in [TokenSampler::GREEDY, TokenSampler { top_p: 0.9, ..PLAIN }] {
                assert!(sampler.sample(&logits, &[0.5], &[]).is_err());
            }
        }
    }
}
