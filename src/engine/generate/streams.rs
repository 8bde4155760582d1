//! Samples the next tokens of a batch whose sequences each have their own sampler.

use tch::Tensor;

use super::sequence::{Sequence, StreamedToken, sampled_rows};
use crate::error::Result;
use crate::ops::{SampledToken, TokenSampler, likeliest_tokens};
use crate::torch::upload;

impl From<SampledToken> for StreamedToken {
    fn from(sampled: SampledToken) -> Self {
        Self { sampled, likeliest: Vec::new(), is_last: false }
    }
}

/// Samples a token for each of `sequences` from its row of `logits`. Rows with the same sampler are sampled together, and a
/// sequence that is no stream takes `of_batch`.
pub(super) fn sample_each(
    sequences: &[&Sequence],
    logits: &Tensor,
    of_batch: TokenSampler,
) -> Result<Vec<StreamedToken>> {
    let sampler_of = |row: usize| sequences[row].stream.as_ref().map_or(of_batch, |own| own.sampler);
    let mut tokens: Vec<Option<StreamedToken>> = sequences.iter().map(|_| None).collect();
    while let Some(first) = tokens.iter().position(Option::is_none) {
        let sampler = sampler_of(first);
        let is_alike = |&row: &usize| row == first || sampler_of(row) == sampler;
        let rows: Vec<_> = (first..sequences.len()).filter(is_alike).collect();
        let own_logits = if rows.len() == sequences.len() {
            logits.shallow_clone()
        } else {
            let indices: Vec<_> = rows.iter().map(|&row| row as i64).collect();
            logits.f_index_select(0, &upload(&indices, logits.device())?)?
        };
        let group: Vec<_> = rows.iter().map(|&row| sequences[row]).collect();
        for (&row, sampled) in rows.iter().zip(sampler.sample(&own_logits, &sampled_rows(&group))?) {
            let token = tokens[row].insert(sampled.into());
            if let Some(count @ 1..) = sequences[row].stream.as_ref().map(|own| own.top_logprobs) {
                token.likeliest = likeliest_tokens(&logits.f_select(0, row as i64)?, count)?;
            }
        }
    }
    Ok(tokens.into_iter().flatten().collect())
}
