//! Reads the attention sinks of the heads that a rank attends with.

use tch::{Kind, Tensor};

use crate::error::Result;
use crate::ops::{Heads, Weights};

impl Heads {
    /// Returns the sinks in fp32. They are a copy, since the tape must not hold a view of the gathered weights.
    pub(super) fn copy_of_sinks(self, weights: &Weights) -> Result<Option<Tensor>> {
        let Some(id) = self.sinks else { return Ok(None) };
        Ok(Some(weights.value(id)?.f_narrow(0, self.first_query, self.query)?.f_to_dtype(
            Kind::Float,
            false,
            true,
        )?))
    }

    /// Returns the buffer that the sinks' gradient accumulates in, if they are trained.
    pub(super) fn gradient_of_sinks(self, weights: &Weights) -> Result<Option<Tensor>> {
        let all = self.sinks.and_then(|id| weights.gradient(id));
        Ok(all.map(|all| all.f_narrow(0, self.first_query, self.query)).transpose()?)
    }
}
