//! The engine's check of itself in its own process: its kernels, its copies and its collectives.

use tch::{Device, Kind, Tensor};

use super::Engine;
use super::collective_checks::{check_all_to_all, check_collectives};
use super::shards::buffer::BufferAllocator;
use crate::error::Result;
use crate::ops::check::{Check, CheckResult, Scope, checks, relative_error};
use crate::recipe::Offload;
use crate::torch::synchronize;

const COPIED_ELEMENTS: usize = 4_000_320;

impl Engine {
    /// Collective. Returns the worst result of any rank for each check, as `zrl doctor` shows them.
    pub(crate) fn check_itself(&self, scope: Scope) -> Result<Vec<CheckResult>> {
        self.world.enter("the check of the device");
        let mut own: Vec<_> = checks(self.compute, scope).iter().map(Check::run).collect();
        if matches!(scope, Scope::Thorough) {
            own.push(self.check_copies(true));
            if self.group.size > 1 {
                // The other ranks may still be checking their kernels, which takes longer than a collective may wait.
                self.world.agree(Ok(()))?;
                own.extend(check_collectives(&self.group)?);
                own.push(check_all_to_all(&self.group)?);
            }
        }
        let all = self
            .world
            .all_gather_object(own.iter().try_for_each(CheckResult::require_memory).map(|()| own.clone()))?;
        let badness = |result: &&CheckResult| result.error.unwrap_or(f64::INFINITY);
        let worst = |index| {
            all.iter()
                .filter_map(|results| results.get(index))
                .max_by(|one, other| badness(one).total_cmp(&badness(other)))
        };
        Ok((0..own.len()).filter_map(worst).cloned().collect())
    }

    /// Sends a buffer to the device and back several times with no wait on the host, as an offloaded gradient goes.
    pub(super) fn check_copies(&self, must_pin: bool) -> CheckResult {
        CheckResult::new("copies to and from the host", self.error_of_copies(must_pin), 0.0)
    }

    fn error_of_copies(&self, must_pin: bool) -> Result<f64> {
        let device = self.compute.device;
        let rounds = 5;
        let allocator = BufferAllocator::new(device, &self.offload_dir);
        let buffer = match allocator.zeros(COPIED_ELEMENTS, Kind::Float, Offload::Cpu, true) {
            // Only a run that offloads needs pinned memory, and such a run meets the same error as it loads.
            Err(_) if !must_pin => return Ok(0.0),
            buffer => buffer?,
        };
        for _ in 0..rounds {
            buffer.store(&buffer.fetch(device)?.wait()?.f_add_scalar(1.0)?)?.wait()?;
        }
        synchronize(device)?;
        let expected = Tensor::f_full([COPIED_ELEMENTS as i64], rounds, (Kind::Float, Device::Cpu))?;
        relative_error(&buffer.read(0..COPIED_ELEMENTS)?, &expected)
    }
}
