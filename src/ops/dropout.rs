//! Dropout whose mask follows from the seed, the layer, and a token with all that comes before it.
//!
//! So a recomputed stage draws the same mask, no mask is kept, and results do not depend on ranks or packs.

use tch::{Device, Tensor};

use super::{ParamId, random};
use crate::data::Pack;
use crate::error::Result;
use crate::torch::upload;

/// What is random in one pass.
pub(crate) struct Noise {
    seed: u64,
    /// An odd 32-bit number for each token.
    tokens: Tensor,
}

/// An element is dropped if the wrapping product of its row's and its column's numbers is low.
pub(super) struct Dropout {
    rows: Tensor,
    columns: Tensor,
    rate: f64,
}

impl Noise {
    pub fn new(seed: u64, pack: &Pack, device: Device) -> Result<Self> {
        let tokens: Vec<_> = pack.token_hashes(seed).into_iter().map(|hash| hash as i32 | 1).collect();
        Ok(Self { seed, tokens: upload(&tokens, device)? })
    }

    /// For the `[tokens, width]` input of `layer`.
    pub(super) fn dropout(&self, layer: ParamId, width: i64, rate: f64) -> Result<Dropout> {
        let key = random::bits(self.seed, layer.0 as u64);
        let columns: Vec<_> = (0..width as u64).map(|column| random::bits(key, column) as i32).collect();
        Ok(Dropout {
            rows: self.tokens.shallow_clone(),
            columns: upload(&columns, self.tokens.device())?,
            rate,
        })
    }
}

impl Dropout {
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
            let dropout =
                Noise::new(seed, &pack, Device::Cpu).unwrap().dropout(ParamId(layer), 1000, 0.2).unwrap();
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
