//! Samples the next token from each row of logits. All of it runs on the device, and the host waits once, for the result.

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use crate::error::{Error, Result};
use crate::pack::{PreparedPack, Upload, image_number};
use crate::recipe::GenerationSettings;
use crate::torch::download;

/// The top-p nucleus nearly always lies among this many tokens, which spares a CPU from sorting the whole vocabulary.
const INITIAL_TOP_K: i64 = 256;
/// A sampling mask is stored for each token, so it needs a bound where top-p or min-p alone would set none.
const DEFAULT_MASK_LENGTH: usize = 512;

/// How a token is chosen. The settings apply in the order of their fields, which is transformers' order.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TokenSampler {
    pub repetition_penalty: f64,
    /// With 0, the likeliest token is taken.
    pub temperature: f64,
    /// With 0, there is no limit.
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
    pub reports: ReportedLogProbs,
}

/// The distribution under which a sampled token's log-prob is reported.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ReportedLogProbs {
    /// The model's own softmax, with no entropy.
    Raw,
    /// The softmax at the temperature, which neither the penalty nor the filters enter.
    AtTemperature,
    /// The very distribution that the token was drawn from. With a filter, the token comes with its sampling mask.
    Sampled,
}

/// The sampler's inputs for each row, beside its logits.
pub(crate) struct SampledRows<'step> {
    /// Each row has its own number in `[0, 1)`, so that its token does not depend on the other rows.
    pub uniforms: Vec<f32>,
    /// Each row's tokens so far, with its prompt's.
    pub histories: Vec<&'step [u32]>,
    /// No history has more tokens than this.
    pub longest: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SampledToken {
    pub token: u32,
    pub logprob: f32,
    /// The entropy of the softmax at the temperature, or 0 beside a `Raw` log-prob.
    pub entropy: f32,
    /// The tokens that the filters have left, if the sampler reports them.
    pub mask: Option<Vec<u32>>,
}

/// One token for each row, in the shape `[rows, 1]`.
struct Draw {
    tokens: Tensor,
    /// The probability with which each was drawn, if that is reported and is not the softmax's.
    probabilities: Option<Tensor>,
    /// Each row's sampling mask, padded with the size of the vocabulary.
    masks: Option<Tensor>,
}

impl TokenSampler {
    pub const GREEDY: Self = Self {
        repetition_penalty: 1.0,
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        reports: ReportedLogProbs::Raw,
    };

    /// Returns the sampler of these settings, with raw log-probs.
    pub fn new(settings: &GenerationSettings) -> Self {
        let GenerationSettings { repetition_penalty, temperature, top_k, top_p, min_p, .. } = *settings;
        Self { repetition_penalty, temperature, top_k, top_p, min_p, reports: ReportedLogProbs::Raw }
    }

    /// Returns this sampler for a trainer, whose loss may correct for the distribution that was sampled from.
    pub fn for_training(self, is_corrected: bool) -> Self {
        if !is_corrected {
            return Self { reports: ReportedLogProbs::AtTemperature, ..self };
        }
        let is_unbounded = self.top_k == 0 && (self.top_p < 1.0 || self.min_p > 0.0);
        let top_k = if is_unbounded { DEFAULT_MASK_LENGTH } else { self.top_k };
        Self { top_k, reports: ReportedLogProbs::Sampled, ..self }
    }

    /// Returns the most tokens in a sampling mask, or `None` if the sampler reports no masks.
    pub fn mask_length(&self, vocabulary: usize) -> Option<usize> {
        let has_filter = (1..vocabulary).contains(&self.top_k) || self.top_p < 1.0 || self.min_p > 0.0;
        (self.reports == ReportedLogProbs::Sampled && has_filter).then_some(self.top_k.min(vocabulary))
    }

    /// Samples one token for each row of `logits`.
    pub fn sample(&self, logits: &Tensor, rows: &SampledRows) -> Result<Vec<SampledToken>> {
        let inputs = PreparedPack::OnDemand.get(self.upload(rows), logits.device())?;
        self.read(&self.draw(logits, &inputs)?, logits.size2()?.1 as usize)
    }

    /// Returns the upload of the inputs of `draw`.
    pub fn upload<'rows>(&self, rows: &'rows SampledRows) -> Upload<'rows> {
        let has_penalty = self.repetition_penalty != 1.0;
        Upload::new("the sampler's inputs", (), move || {
            let mut tensors = vec![Tensor::f_from_slice(&rows.uniforms)?.f_unsqueeze(1)?];
            if has_penalty {
                // A token is penalised once however often it occurs, so a history is padded by repeating it.
                let padded = rows.histories.iter().flat_map(|history| {
                    let text = history.iter().copied().filter(|&token| image_number(token).is_none());
                    text.cycle().take(rows.longest)
                });
                let tokens: Vec<_> = padded.map(|token| token as i32).collect();
                tensors.push(Tensor::f_from_slice(&tokens)?.f_view([-1, rows.longest as i64])?);
            }
            Ok(tensors)
        })
    }

    /// Does the device's part of `sample`, with no wait and no upload, and returns the table that `read` takes.
    pub fn draw(&self, logits: &Tensor, inputs: &[Tensor]) -> Result<Tensor> {
        let Draw { tokens, probabilities, masks } =
            self.choose(&self.penalized(logits, inputs.get(1))?, &inputs[0])?;
        let is_raw = self.reports == ReportedLogProbs::Raw;
        let tempered = if is_raw { logits.shallow_clone() } else { self.tempered(logits)? };
        let logprobs = tempered.f_log_softmax(1, None)?;
        let chosen = match probabilities {
            Some(probabilities) => probabilities.f_log()?,
            None => logprobs.f_gather(1, &tokens, false)?,
        };
        let entropies = if is_raw {
            chosen.f_zeros_like()?
        } else {
            logprobs.f_exp()?.f_mul_(&logprobs)?.f_sum_dim_intlist(1, true, None)?.f_neg_()?
        };

        // fp64 holds any token's id exactly, so that one copy brings all columns.
        let mut columns = vec![tokens.f_to_kind(Kind::Double)?, chosen, entropies];
        columns.extend(masks);
        Ok(Tensor::f_cat(&columns, 1)?)
    }

    /// Waits for the result of `draw`.
    pub fn read(&self, table: &Tensor, vocabulary: usize) -> Result<Vec<SampledToken>> {
        let table = download(table)?;
        let row_length = table.size2()?.1 as usize;
        let table = Vec::<f64>::try_from(table.f_view([-1])?)?;
        // A NaN or an infinity among a row's logits spoils all its log-probs.
        if !table.iter().all(|value| value.is_finite()) {
            return Err(Error::Failure(
                "the model's logits are not finite, so nothing can be sampled".into(),
            ));
        }
        let sampled = |row: &[f64]| {
            let mask =
                row[3..].iter().take_while(|&&token| token < vocabulary as f64).map(|&token| token as u32);
            SampledToken {
                token: row[0] as u32,
                logprob: row[1] as f32,
                entropy: row[2] as f32,
                mask: (row_length > 3).then(|| mask.collect()),
            }
        };
        Ok(table.chunks(row_length).map(sampled).collect())
    }

    fn tempered(&self, logits: &Tensor) -> Result<Tensor> {
        let is_plain = self.temperature == 0.0 || self.temperature == 1.0;
        Ok(if is_plain { logits.shallow_clone() } else { logits.f_div_scalar(self.temperature)? })
    }

    /// Moves the logit of each token that a row has had by the penalty's factor, however often it has had it.
    fn penalized(&self, logits: &Tensor, histories: Option<&Tensor>) -> Result<Tensor> {
        let Some(histories) = histories else { return Ok(logits.shallow_clone()) };
        let histories = histories.f_to_kind(Kind::Int64)?;
        let seen = logits.f_gather(1, &histories, false)?;
        let raised = seen.f_mul_scalar(self.repetition_penalty)?;
        let moved = raised.f_where_self(&seen.f_lt(0.0)?, &seen.f_div_scalar(self.repetition_penalty)?)?;
        Ok(logits.f_scatter(1, &histories, &moved)?)
    }

    fn choose(&self, logits: &Tensor, uniforms: &Tensor) -> Result<Draw> {
        if self.temperature == 0.0 {
            return Ok(Draw { tokens: logits.f_max_dim(1, true)?.1, probabilities: None, masks: None });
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

        let vocabulary = logits.size2()?.1;
        if let Some(length) = self.mask_length(vocabulary as usize) {
            return draw_within_masks(&probabilities, uniforms, length as i64);
        }
        // A row of NaN finds no token, and is reported through its log-prob.
        let tokens = draw(&probabilities, uniforms)?.f_clamp_max_(vocabulary - 1)?;
        let is_reported = self.reports == ReportedLogProbs::Sampled && self.repetition_penalty != 1.0;
        let probabilities = if is_reported { Some(probabilities.f_gather(1, &tokens, false)?) } else { None };
        Ok(Draw { tokens, probabilities, masks: None })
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

/// Returns the `count` likeliest tokens after one row of `logits`, each with its raw log-prob.
pub(crate) fn likeliest_tokens(logits: &Tensor, count: usize) -> Result<Vec<(u32, f32)>> {
    let count = logits.size1()?.min(count as i64);
    let (logprobs, tokens) = logits.f_log_softmax(0, Kind::Float)?.f_topk(count, 0, true, true)?;
    let tokens = Vec::<i64>::try_from(download(&tokens)?)?.into_iter().map(|token| token as u32);
    Ok(tokens.zip(Vec::<f32>::try_from(download(&logprobs)?)?).collect())
}

/// Returns, for each row, the column that its uniform number picks in proportion to `weights`.
fn draw(weights: &Tensor, uniforms: &Tensor) -> Result<Tensor> {
    let cumulative = weights.f_cumsum(1, None)?;
    let drawn = uniforms.f_mul(&cumulative.f_narrow(1, -1, 1)?)?;
    Ok(drawn.f_searchsorted(&cumulative, false, true, "right", None::<Tensor>)?)
}

/// Draws from the `length` likeliest tokens of each row of `filtered`, in which a filter has set the others to 0.
fn draw_within_masks(filtered: &Tensor, uniforms: &Tensor, length: i64) -> Result<Draw> {
    let vocabulary = filtered.size2()?.1;
    let (likeliest, tokens) = filtered.f_topk(length, 1, true, false)?;
    let is_removed = likeliest.f_eq(0.0)?;
    // In the vocabulary's order, a random number picks the token that it would pick without a mask.
    let (masks, order) = tokens.f_masked_fill(&is_removed, vocabulary)?.f_sort(1, false)?;
    let weights = likeliest.f_gather(1, &order, false)?;
    let last_kept = is_removed.f_logical_not()?.f_sum_dim_intlist(1, true, None)?.f_sub_scalar_(1)?;
    let columns = draw(&weights, uniforms)?.f_minimum(&last_kept)?.f_clamp_min_(0)?;
    let probabilities =
        weights.f_gather(1, &columns, false)?.f_div_(&weights.f_sum_dim_intlist(1, true, None)?)?;
    Ok(Draw {
        tokens: masks.f_gather(1, &columns, false)?,
        probabilities: Some(probabilities),
        masks: Some(masks),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: TokenSampler = TokenSampler { temperature: 1.0, ..TokenSampler::GREEDY };

    fn one_row(uniform: f32) -> SampledRows<'static> {
        SampledRows { uniforms: vec![uniform], histories: vec![&[1]], longest: 3 }
    }

    fn shares(probabilities: &[f32], sampler: TokenSampler) -> Vec<f64> {
        let uniforms: Vec<_> = (0..1000).map(|index| (index as f32 + 0.5) / 1000.0).collect();
        // A model never has a logit of minus infinity, which would make the entropy NaN.
        let logits = Tensor::from_slice(probabilities).log().clamp_min(-80.0).repeat([1000, 1]);
        let sampled =
            sampler.sample(&logits, &SampledRows { uniforms, histories: Vec::new(), longest: 0 }).unwrap();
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
            assert_eq!(shares(&probabilities, sampler.for_training(true)), expected);
        }
        // The first 293 of these tokens hold half of the probability.
        let many: Vec<_> = (0..1000).map(|token| (1000 - token) as f32).collect();
        let of_many = shares(&many, TokenSampler { top_p: 0.499, ..PLAIN });
        assert_eq!(of_many.iter().rposition(|&share| share > 0.0), Some(292));
    }

    #[test]
    fn a_corrected_sampler_reports_the_distribution_that_it_has_drawn_from() {
        let logits = Tensor::from_slice(&[0.1_f32, 0.5, 0.02, 0.3, 0.08]).log().unsqueeze(0);
        let last = |sampler: TokenSampler, logits: &Tensor| {
            sampler.for_training(true).sample(logits, &one_row(0.999)).unwrap().remove(0)
        };
        for (sampler, token, probability, mask) in [
            (PLAIN, 4, 0.08, None),
            (TokenSampler { top_p: 0.6, ..PLAIN }, 3, 0.375, Some(vec![1, 3])),
            (TokenSampler { top_k: 3, ..PLAIN }, 3, 0.3 / 0.9, Some(vec![0, 1, 3])),
            (TokenSampler { repetition_penalty: 2.0, ..PLAIN }, 4, 0.08 / 0.75, None),
        ] {
            let sampled = last(sampler, &logits);
            assert_eq!((sampled.token, sampled.mask), (token, mask));
            assert!((sampled.logprob.exp() - probability).abs() < 1e-6, "{}", sampled.logprob.exp());
        }

        // Every token of a flat softmax ties with the last one that a filter keeps.
        let flat =
            last(TokenSampler { top_p: 0.9, ..PLAIN }, &Tensor::from_slice(&[0.0_f32; 2000]).unsqueeze(0));
        let mask = flat.mask.unwrap();
        assert!(mask.len() == DEFAULT_MASK_LENGTH && mask.contains(&flat.token));
        assert!((flat.logprob.exp() * mask.len() as f32 - 1.0).abs() < 1e-5);
    }

    #[test]
    fn logits_that_are_not_finite_are_an_error() {
        for bad in [f32::NAN, f32::INFINITY] {
            let logits = Tensor::from_slice(&[0.0, bad, 1.0]).unsqueeze(0);
            let filtered = TokenSampler { top_p: 0.9, ..PLAIN };
            for sampler in [TokenSampler::GREEDY, filtered, filtered.for_training(true)] {
                assert!(sampler.sample(&logits, &one_row(0.5)).is_err());
            }
        }
    }
}
