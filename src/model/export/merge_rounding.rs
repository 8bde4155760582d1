//! Keeps a LoRA update in a merged model of 16 bits.
//!
//! A base in bf16 lies on bf16's grid, so rounding to the nearest value takes back every change below half a step of that
//! grid. After a short run that is nearly all of the update.

use tch::{Kind, Tensor};

use crate::error::Result;
use crate::model::{ModelSpec, Param};
use crate::ops::{ParamId, random};

/// A merge must keep this share of the update.
const LEAST_SHARE: f64 = 0.95;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rounding {
    Nearest(Kind),
    /// A value goes up or down by chance, so that it is right on average. That keeps the update, and adds noise.
    Stochastic(Kind),
}

/// The sums that give the share of an update that rounding has kept, measured along the update.
#[derive(Default)]
pub(crate) struct KeptShare {
    kept: f64,
    whole: f64,
}

impl KeptShare {
    /// Returns 1 for an update of nothing.
    pub fn share(&self) -> f64 {
        if self.whole > 0.0 { self.kept / self.whole } else { 1.0 }
    }
}

impl Rounding {
    /// Returns the nearest rounding to `kind` if that keeps the update. Otherwise the merge is in fp32, or with stochastic
    /// rounding if `kind` is the user's own choice.
    pub fn for_merge(
        spec: &ModelSpec,
        kind: Kind,
        is_chosen: bool,
        read: impl Fn(&Param) -> Result<Tensor>,
    ) -> Result<Self> {
        let nearest = Self::Nearest(kind);
        let mut sums = KeptShare::default();
        for (_, id) in
            spec.merged_params().iter().filter(|(_, id)| kind != Kind::Float && spec.update_of(*id).is_some())
        {
            nearest.merged_values(spec, *id, &read, &mut sums).map(drop)?;
        }
        Ok(match sums.share() >= LEAST_SHARE {
            true => nearest,
            false if is_chosen => Self::Stochastic(kind),
            false => Self::Nearest(Kind::Float),
        })
    }

    pub fn kind(self) -> Kind {
        let (Self::Nearest(kind) | Self::Stochastic(kind)) = self;
        kind
    }

    /// Returns a parameter's merged values. If it has an update they are rounded, and what is kept is added to `sums`.
    pub fn merged_values(
        self,
        spec: &ModelSpec,
        id: ParamId,
        read: impl Fn(&Param) -> Result<Tensor>,
        sums: &mut KeptShare,
    ) -> Result<Tensor> {
        let merged = spec.merged_values(id, &read)?;
        if spec.update_of(id).is_none() {
            return Ok(merged);
        }
        let merged = merged.f_reshape([-1])?;
        let base = spec.unmerged_values(id, &read)?.f_to_kind(Kind::Float)?.f_reshape([-1])?;
        let rounded = match self {
            Self::Nearest(kind) => merged.f_to_kind(kind)?,
            Self::Stochastic(kind) => round_by_chance(&merged, kind, id.0 as u64)?,
        };
        let update = merged.f_sub(&base)?;
        let along_update = |values: &Tensor| values.f_mul(&update)?.f_sum(Kind::Double)?.f_double_value(&[]);
        sums.kept += along_update(&rounded.f_to_kind(Kind::Float)?.f_sub(&base)?)?;
        sums.whole += along_update(&update)?;
        Ok(rounded)
    }
}

fn round_by_chance(values: &Tensor, kind: Kind, key: u64) -> Result<Tensor> {
    let nearest = values.f_to_kind(kind)?;
    let error = values.f_sub(&nearest.f_to_kind(Kind::Float)?)?;
    let other =
        nearest.f_nextafter(&nearest.f_full_like(f64::INFINITY)?.f_copysign(&error.f_to_kind(kind)?)?)?;
    let gap = other.f_to_kind(Kind::Float)?.f_sub(&nearest.f_to_kind(Kind::Float)?)?;
    let draws = random::uniform_tensor(key, 0..values.numel(), 0.5)?.f_add_scalar(0.5)?;
    Ok(other.f_where_self(&draws.f_lt_tensor(&error.f_div(&gap)?)?, &nearest)?)
}
