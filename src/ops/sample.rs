//! Samples the next token from each row of logits.

use tch::{Kind, Tensor};

use crate::error::{Error, Result};
use crate::torch::upload;

/// The top-p nucleus nearly always lies among this many tokens, which avoids sorting the whole vocabulary.
const INITIAL_TOP_K: i64 = 256;

/// Samples one token for each row, greedily if `temperature` is 0. Each row has its own number in `[0, 1)` in
/// `uniforms`, so that its token does not depend on the other rows.
pub(crate) fn pick_tokens(
    logits: &Tensor,
    temperature: f64,
    top_p: f64,
    uniforms: &[f32],
) -> Result<Vec<u32>> {
    // A NaN or an infinity among a row's logits shows in `summary`, which is cheaper to check than the logits.
    let (tokens, summary) = if temperature == 0.0 {
        let (largest, tokens) = logits.f_max_dim(1, false)?;
        (tokens, largest)
    } else {
        let mut probabilities = logits.f_div_scalar(temperature)?.f_softmax(1, Kind::Float)?;
        if top_p < 1.0 {
            let outside = probabilities.f_lt_tensor(&least_in_nucleus(&probabilities, top_p)?)?;
            let _ = probabilities.f_masked_fill_(&outside, 0.0)?;
        }
        let cumulative = probabilities.f_cumsum_(1, None)?;
        let totals = cumulative.f_narrow(1, -1, 1)?;
        let drawn = upload(uniforms, logits.device())?.f_unsqueeze(1)?.f_mul(&totals)?;
        (drawn.f_searchsorted(&cumulative, false, true, "right", None::<Tensor>)?.f_view([-1])?, totals)
    };

    if !bool::try_from(summary.f_isfinite()?.f_all()?)? {
        return Err(Error::Failure("the model's logits are not finite, so nothing can be sampled".into()));
    }
    Ok(Vec::<i64>::try_from(tokens)?.into_iter().map(|token| token as u32).collect())
}

/// Returns, for each row, the smallest probability in the smallest set of tokens that reaches `top_p`.
fn least_in_nucleus(probabilities: &Tensor, top_p: f64) -> Result<Tensor> {
    let vocabulary = probabilities.size2()?.1;
    let mut count = INITIAL_TOP_K.min(vocabulary);
    loop {
        let (sorted, _) = probabilities.f_topk(count, 1, true, true)?;
        let below_top_p = sorted.f_cumsum(1, None)?.f_lt(top_p)?.f_sum_dim_intlist(1, true, None)?;
        if count == vocabulary || i64::try_from(below_top_p.f_max()?)? < count {
            return Ok(sorted.f_gather(1, &below_top_p.f_clamp_max(count - 1)?, false)?);
        }
        count = vocabulary.min(16 * count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(probabilities: &[f32], temperature: f64, top_p: f64) -> Vec<f64> {
        let uniforms: Vec<_> = (0..1000).map(|index| (index as f32 + 0.5) / 1000.0).collect();
        let logits = Tensor::from_slice(probabilities).log().repeat([1000, 1]);
        let tokens = pick_tokens(&logits, temperature, top_p, &uniforms).unwrap();
        let share = |token| tokens.iter().filter(|&&picked| picked as usize == token).count() as f64 / 1000.0;
        (0..probabilities.len()).map(share).collect()
    }

    #[test]
    fn tokens_come_as_often_as_temperature_and_nucleus_make_them_likely() {
        let probabilities = [0.1, 0.5, 0.0, 0.3, 0.1];
        assert_eq!(shares(&probabilities, 1.0, 1.0), [0.1, 0.5, 0.0, 0.3, 0.1]);
        assert_eq!(shares(&probabilities, 0.5, 1.0), [0.028, 0.694, 0.0, 0.25, 0.028]);
        assert_eq!(shares(&probabilities, 1.0, 0.6), [0.0, 0.625, 0.0, 0.375, 0.0]);
        assert_eq!(shares(&probabilities, 0.0, 1.0), [0.0, 1.0, 0.0, 0.0, 0.0]);
        // The first 293 of these tokens hold half of the probability.
        let many: Vec<_> = (0..1000).map(|token| (1000 - token) as f32).collect();
        assert_eq!(shares(&many, 1.0, 0.499).iter().rposition(|&share| share > 0.0), Some(292));
    }

    #[test]
    fn logits_that_are_not_finite_are_an_error() {
        let logits = Tensor::from_slice(&[0.0, f32::NAN, 1.0]).unsqueeze(0);
        assert!(
            [0.0, 1.0].iter().all(|&temperature| pick_tokens(&logits, temperature, 0.9, &[0.5]).is_err())
        );
    }
}
