//! Dropout masks, which are a function of the seed, the layer, and each token with its whole prefix.
//!
//! A recomputed stage therefore draws the same mask, no mask is stored, and results do not depend on ranks or
//! packs.

use std::ops::Range;

use tch::{Device, Tensor};

use super::{ParamId, random};
use crate::error::Result;
use crate::pack::{Pack, PreparedPack, Upload};
use crate::torch::upload;

/// The random state from which all dropout masks of one pass are derived.
pub(crate) struct DropoutState {
    seed: u64,
    /// An odd 32-bit hash for each of this rank's tokens.
    token_hashes: Tensor,
    /// An odd 32-bit hash for each token of the encoder's inputs.
    source_hashes: Tensor,
}

/// A point in a model where dropout is applied.
#[derive(Clone, Copy)]
pub(crate) struct DropoutSite {
    /// A nearby parameter whose id seeds the site's masks. No two sites may use the same one.
    pub param: ParamId,
    pub rate: f64,
}

/// A dropout mask, stored as one hash for each row and each column. An element is dropped if its two hashes,
/// multiplied with wrap-around, fall below a threshold.
pub(super) struct DropoutMask {
    rows: Tensor,
    columns: Tensor,
    rate: f64,
}

impl DropoutState {
    pub fn new(seed: u64, pack: &Pack, device: Device) -> Result<Self> {
        let odd =
            |hashes: &[u64]| upload(&hashes.iter().map(|&hash| hash as i32 | 1).collect::<Vec<_>>(), device);
        Ok(Self {
            seed,
            token_hashes: odd(&pack.token_hashes(seed)[pack.own_tokens()])?,
            source_hashes: odd(&pack.source_hashes(seed))?,
        })
    }

    /// Returns the upload of a hash for each of so many `columns` at the site of `param`. A narrower mask takes the first ones.
    pub fn column_hashes(&self, param: ParamId, columns: i64) -> Upload<'static> {
        let key = random::bits(self.seed, param.0 as u64);
        Upload::new("a dropout mask's columns", param, move || {
            let hashes: Vec<_> = (0..columns as u64).map(|column| random::bits(key, column) as i32).collect();
            Ok(vec![Tensor::f_from_slice(&hashes)?])
        })
    }

    pub(super) fn dropout(
        &self,
        DropoutSite { param, rate }: DropoutSite,
        columns: i64,
        on_encoder_tokens: bool,
        prepared: &PreparedPack,
    ) -> Result<DropoutMask> {
        let rows = if on_encoder_tokens { &self.source_hashes } else { &self.token_hashes }.shallow_clone();
        let hashes = prepared.get(self.column_hashes(param, columns), rows.device())?;
        Ok(DropoutMask { columns: hashes[0].f_narrow(0, 0, columns)?, rows, rate })
    }
}

impl DropoutMask {
    /// Restricts the mask to a range of tokens.
    pub fn narrow_rows(self, tokens: Range<usize>) -> Result<Self> {
        Ok(Self { rows: self.rows.f_narrow(0, tokens.start as i64, tokens.len() as i64)?, ..self })
    }

    /// Zeroes the dropped elements, and scales the rest by `1 / (1 - rate)`.
    pub fn apply(&self, input: &Tensor) -> Result<Tensor> {
        let lowest_kept = i64::from(i32::MIN) + (self.rate * f64::from(u32::MAX)) as i64;
        let dropped = self.rows.f_outer(&self.columns)?.f_lt(lowest_kept)?;
        Ok(input.f_masked_fill(&dropped, 0.0)?.f_div_scalar_(1.0 - self.rate)?)
    }
}

#[cfg(test)]
mod tests {
    use tch::Kind;

    use super::*;

    #[test]
    fn masks_have_the_rate_and_are_unrelated_across_tokens_columns_layers_and_seeds() {
        let mut pack = Pack::new();
        pack.push(&[7; 1000], &[7]).unwrap();
        let mask = |seed, layer| {
            let dropout = DropoutState::new(seed, &pack, Device::Cpu)
                .unwrap()
                .dropout(
                    DropoutSite { param: ParamId(layer), rate: 0.2 },
                    1000,
                    false,
                    &PreparedPack::OnDemand,
                )
                .unwrap();
            dropout.apply(&Tensor::ones([1000, 1000], (Kind::Float, Device::Cpu))).unwrap() - 1.0
        };
        let mean = |values: Tensor| values.mean(Kind::Float).double_value(&[]);
        let first = mask(1, 0);
        assert!((mean(first.eq(-1.0)) - 0.2).abs() < 2e-3 && mean(first.copy()).abs() < 2e-3);
        for other in [first.roll(1, 0), first.roll(1, 1), mask(1, 1), mask(2, 0)] {
            assert!(mean(&first * other).abs() < 2e-3);
        }
    }
}
