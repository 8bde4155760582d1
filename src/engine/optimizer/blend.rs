//! Moves a frozen model towards a trained one, shard by shard, as TR-DPO does (Gorbatovski et al., 2024).

use tch::Kind;

use crate::engine::shards::layout::windows;
use crate::engine::shards::unit::StateArray;
use crate::engine::{Engine, Model};
use crate::error::{Error, Result};
use crate::torch::synchronize;

impl Engine {
    /// Sets each weight of `frozen` to `(1 - alpha) * frozen + alpha * policy`. Both models must have the same layout,
    /// so no collective is needed.
    pub(crate) fn blend(&mut self, frozen: &mut Model, policy: &Model, alpha: f64) -> Result<()> {
        self.require_usable(frozen)?;
        let layouts = |model: &Model| -> Vec<_> {
            model.layouts().iter().map(|layout| (layout.params().to_vec(), layout.shard_len())).collect()
        };
        if layouts(frozen) != layouts(policy) {
            return Err(Error::Failure("models that are laid out differently cannot be blended".into()));
        }

        // The host is about to write offloaded shards, which copies to the device may still be reading.
        synchronize(self.compute.device)?;
        for (unit, policy_unit) in frozen.units.iter().zip(&policy.units) {
            for window in windows(unit.layout.shard_len()) {
                let master = unit.read(StateArray::Master, window.clone())?;
                let target =
                    policy_unit.read(StateArray::Master, window.clone())?.f_to_device(master.device())?;
                let blended = master.f_lerp(&target.f_to_kind(Kind::Float)?, alpha)?;
                unit.write_weights(window.start, &blended)?;
            }
            unit.persistent_copy.take();
        }
        Ok(())
    }
}
