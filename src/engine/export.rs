//! Gathers a model a unit at a time, for rank 0 to write.

use std::path::Path;

use tch::{Kind, Tensor};

use super::layout::windows;
use super::{Engine, Model};
use crate::error::{Result, bad_input};
use crate::model::{Exporter, ModelSpec, SHARD_BYTES};
use crate::recipe::Dtype;

impl Engine {
    /// Writes a new folder that transformers loads, or PEFT if the model has an adapter. It reads only weights, so
    /// it may come between any two passes.
    pub fn export(&mut self, model: &Model, folder: &Path, dtype: Dtype) -> Result<()> {
        self.check(model)?;
        self.world.enter("the export");
        let spec = &model.spec;
        let (params, kind) =
            (spec.exported().collect::<Vec<_>>(), export_kind(spec, dtype, self.compute.kind));
        let begin = || Exporter::begin(folder, &params, &model.assets, kind, SHARD_BYTES);
        let exporter = self.world.agree((self.group.rank == 0).then(begin).transpose())?;
        for unit in model.units.iter().filter(|unit| unit.layout.class.of_adapter == spec.has_adapter()) {
            if unit.layout.class.quantized {
                bad_input!("quantised weights are not exported");
            }
            let shard = Tensor::f_empty([unit.exact().len() as i64], (kind, self.compute.device))?;
            for window in windows(shard.numel()) {
                shard
                    .f_narrow(0, window.start as i64, window.len() as i64)?
                    .f_copy_(&unit.exact().read(window)?)?;
            }
            let whole = if unit.layout.replicated { shard } else { self.group.all_gather(&shard)?.wait()? };
            let written = exporter.iter().try_for_each(|exporter| {
                unit.layout.params.iter().try_for_each(|(id, place)| {
                    let values = whole.f_narrow(0, place.start as i64, place.len() as i64)?;
                    exporter.write(&spec.params[id.0], &values)
                })
            });
            self.world.agree(written)?;
        }
        self.world.agree(exporter.map_or(Ok(()), Exporter::commit))
    }
}

/// An adapter is small, so it keeps its masters' precision unless told otherwise, as in PEFT.
pub(crate) fn export_kind(spec: &ModelSpec, dtype: Dtype, computed_in: Kind) -> Kind {
    kind_of(dtype).unwrap_or(if spec.has_adapter() { Kind::Float } else { computed_in })
}

/// `None` for `auto`.
pub(crate) fn kind_of(dtype: Dtype) -> Option<Kind> {
    match dtype {
        Dtype::Auto => None,
        Dtype::Bf16 => Some(Kind::BFloat16),
        Dtype::Fp16 => Some(Kind::Half),
        Dtype::Fp32 => Some(Kind::Float),
    }
}
