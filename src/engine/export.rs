//! Gathers a model a unit at a time, for rank 0 to write.

use std::path::Path;

use tch::Kind;

use super::{Engine, Model};
use crate::error::Result;
use crate::model::{Exporter, SHARD_BYTES};
use crate::recipe::Dtype;

impl Engine {
    /// Writes a new folder that transformers loads. It reads only weights, so it may come between any two passes.
    pub fn export(&mut self, model: &Model, folder: &Path, dtype: Dtype) -> Result<()> {
        self.check(model)?;
        let kind = kind_of(dtype).unwrap_or(self.compute.kind);
        let begin = || Exporter::begin(folder, &model.blueprint.params, &model.companions, kind, SHARD_BYTES);
        let exporter = self.group.agree((self.group.rank == 0).then(begin).transpose())?;
        for (unit, state) in model.layout.units.iter().zip(&model.units) {
            let shard = state.exact().f_to_kind(kind)?;
            let whole =
                if model.layout.replicated { shard } else { self.group.all_gather(&shard)?.wait()? };
            let written = exporter.iter().try_for_each(|exporter| {
                unit.params.iter().try_for_each(|(id, place)| {
                    let values = whole.f_narrow(0, place.start as i64, place.len() as i64)?;
                    exporter.write(&model.blueprint.params[id.0], &values)
                })
            });
            self.group.agree(written)?;
        }
        self.group.agree(exporter.map_or(Ok(()), Exporter::commit))
    }
}

/// `None` for the compute precision.
pub(crate) fn kind_of(dtype: Dtype) -> Option<Kind> {
    match dtype {
        Dtype::Auto => None,
        Dtype::Bf16 => Some(Kind::BFloat16),
        Dtype::Fp16 => Some(Kind::Half),
        Dtype::Fp32 => Some(Kind::Float),
    }
}
