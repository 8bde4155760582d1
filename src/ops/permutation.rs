//! A reordering of rows that can be undone.

use tch::{Device, Tensor};

use crate::error::Result;
use crate::torch::upload;

/// The source of each row after the reordering, and then the source of each row as it is undone. Both are gathers.
pub(crate) struct Permutation([Tensor; 2]);

impl Permutation {
    /// Row `n` of the result is row `sources[n]` of the input.
    pub fn new(mut sources: Vec<i64>, device: Device) -> Result<Self> {
        let count = sources.len();
        sources.resize(2 * count, 0);
        for row in 0..count {
            let source = sources[row] as usize;
            sources[count + source] = row as i64;
        }
        let both = upload(&sources, device)?;
        let count = count as i64;
        Ok(Self([both.f_narrow(0, 0, count)?, both.f_narrow(0, count, count)?]))
    }

    pub fn apply(&self, rows: &Tensor) -> Result<Tensor> {
        Ok(rows.f_index_select(0, &self.0[0])?)
    }

    pub fn undo(&self, rows: &Tensor) -> Result<Tensor> {
        Ok(rows.f_index_select(0, &self.0[1])?)
    }
}
