//! Gathers a model a unit at a time, for rank 0 to write.

use std::path::Path;

use tch::{Kind, Tensor};

use crate::distributed::ProcessGroup;
use crate::engine::shards::layout::windows;
use crate::engine::shards::unit::{StateArray, Unit};
use crate::engine::{Engine, Model};
use crate::error::{Result, bad_input};
use crate::model::{Exporter, ModelSpec, SHARD_BYTES};
use crate::recipe::Dtype;

impl Engine {
    /// Writes a new folder that transformers loads, or PEFT if the model has an adapter. It reads only weights, so
    /// it may come between any two passes.
    pub fn export(&mut self, model: &Model, folder: &Path, dtype: Dtype) -> Result<()> {
        self.require_usable(model)?;
        self.world.enter("the export");
        self.require_finite(model)?;
        let spec = &model.spec;
        let params: Vec<_> = spec.exported().collect();
        let kind = export_kind(spec, dtype, self.compute.kind);
        let begin = || {
            Exporter::begin(folder, &params, &model.assets, model.carried_from.as_ref(), kind, SHARD_BYTES)
        };
        let exporter = self.world.agree((self.group.rank == 0).then(begin).transpose())?;

        for unit in model.units.iter().filter(|unit| unit.layout.class.is_adapter == spec.has_adapter()) {
            let whole = self
                .gather_master_weights(unit, if unit.layout.class.is_buffer { Kind::Float } else { kind })?;
            for (owner, params) in unit.layout.params_by_owner.iter().enumerate() {
                let of_owner = match self.expert_group(model) {
                    Some(group) if owner > 0 => &send_to_first_rank(&group, owner, &whole)?,
                    _ => &whole,
                };
                let write = |exporter: &Exporter| {
                    for (id, elements) in params {
                        let values = of_owner.f_narrow(0, elements.start as i64, elements.len() as i64)?;
                        exporter.write(&spec.params[id.0], &values)?;
                    }
                    Ok(())
                };
                self.world.agree(exporter.as_ref().map_or(Ok(()), write))?;
            }
        }
        self.world.agree(exporter.map_or(Ok(()), Exporter::commit))
    }

    /// Collective. Returns a whole unit's most precise weights, converted to `kind`.
    fn gather_master_weights(&self, unit: &Unit, kind: Kind) -> Result<Tensor> {
        if unit.layout.class.quantized.is_some() {
            bad_input!("quantised weights are not exported");
        }
        let len = unit.layout.shard_len();
        let shard = Tensor::f_empty([len as i64], (kind, self.compute.device))?;
        for window in windows(len) {
            shard
                .f_narrow(0, window.start as i64, window.len() as i64)?
                .f_copy_(&unit.read(StateArray::Master, window)?)?;
        }
        if unit.layout.is_whole() {
            Ok(shard)
        } else {
            self.shard_group(&unit.layout).all_gather(&shard)?.wait()
        }
    }
}

/// Collective. Returns the `values` of the rank `sender` on the group's first rank, and nothing on the others.
fn send_to_first_rank(group: &ProcessGroup, sender: usize, values: &Tensor) -> Result<Tensor> {
    let (mut sent, mut received) = (vec![0; group.size], vec![0; group.size]);
    sent[0] = if group.rank == sender { values.size1()? } else { 0 };
    received[sender] = if group.rank == 0 { values.size1()? } else { 0 };
    group.all_to_all(&values.f_narrow(0, 0, sent[0])?, &sent, &received)
}

/// Returns the type of the exported weights. An adapter is small, so by default it stays in fp32, as in PEFT.
pub(crate) fn export_kind(spec: &ModelSpec, dtype: Dtype, computed_in: Kind) -> Kind {
    kind_of(dtype).unwrap_or(if spec.has_adapter() { Kind::Float } else { computed_in })
}

/// Returns the tensor type that `dtype` names, or `None` for `auto`.
pub(crate) fn kind_of(dtype: Dtype) -> Option<Kind> {
    match dtype {
        Dtype::Auto => None,
        Dtype::Bf16 => Some(Kind::BFloat16),
        Dtype::Fp16 => Some(Kind::Half),
        Dtype::Fp32 => Some(Kind::Float),
    }
}
