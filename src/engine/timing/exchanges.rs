//! The time and the bytes of the all-to-alls inside a stage. The stage waits for each, so none of their time is hidden.

use super::kernel_time::Direction;
use super::{Cost, Speeds};
use crate::model::StageMatmuls;
use crate::ops::Compute;
use crate::pack::PackSize;

/// The rank whose experts are chosen most is assumed to get this many times the mean of rows, and the others wait for it.
const EXPERT_IMBALANCE: f64 = 1.2;
/// A GPU is assumed to idle this long while the host reads a layer's counts of rows, and launches the first kernels after them.
const SECONDS_OF_A_HOST_WAIT: f64 = 200e-6;
/// Every exchanged byte is also copied once, between the order of a message and that of its use.
const TRAFFIC_OF_A_COPY: f64 = 2.0;

/// Times the exchanges of one model.
#[derive(Clone, Copy)]
pub(super) struct ExchangeTimer {
    pub compute: Compute,
    pub speeds: Speeds,
    pub ranks_per_machine: usize,
    pub expert_ranks: usize,
}

impl ExchangeTimer {
    /// Returns the cost of taking one rank's rows to their experts and back, if routing is even.
    pub fn of_experts(&self, stage: &StageMatmuls, size: PackSize, direction: Direction) -> Cost {
        if self.expert_ranks == 1 || stage.work.experts.routed_elements == 0 {
            return Cost::default();
        }
        let elements = 2.0 * size.tokens * stage.work.experts.routed_elements as f64;
        let mut cost = self.all_to_alls(2, self.expert_ranks, elements * self.element_bytes());
        let matmuls = if direction == Direction::Backward { 2.0 } else { 1.0 };
        let flops = matmuls * 2.0 * size.tokens * stage.expert_weights;
        cost.seconds.collectives +=
            (EXPERT_IMBALANCE - 1.0) * flops / self.speeds.matmul_flops(self.compute.matmul_kind);
        if direction != Direction::Backward {
            cost.seconds.collectives += self.time_of_counts();
        }
        cost
    }

    /// Returns the time in which the ranks tell each other a few numbers.
    fn time_of_counts(&self) -> f64 {
        let host_wait = if self.compute.device.is_cuda() { SECONDS_OF_A_HOST_WAIT } else { 0.0 };
        host_wait + 2.0 * self.expert_ranks as f64 * self.speeds.hop_seconds
    }

    /// Returns the cost of exchanging tokens for heads and back, for one of `ranks` ranks that has `size` of a pack. That rank has more than
    /// its part of the `attention_seconds` if the heads do not divide evenly.
    pub fn of_heads(
        &self,
        stage: &StageMatmuls,
        size: PackSize,
        ranks: usize,
        attention_seconds: f64,
    ) -> Cost {
        if ranks == 1 {
            return Cost::default();
        }
        // These are the bytes that the rank has of each of the pack's tokens, over all inputs and outputs.
        let (mut count, mut bytes, mut own_share) = (0, 0.0, (ranks as f64).recip());
        if let Some(heads) = stage.work.attention {
            let own = heads.largest_share(ranks);
            count += 4;
            bytes += (2 * (own.query + own.key_value) * own.head_dim) as f64 * self.element_bytes();
            own_share = own.query as f64 / heads.query as f64;
        }
        if let Some(heads) = stage.work.recurrence {
            let own = heads.largest_share(ranks);
            count += 4;
            bytes += (own.channels() + own.widths()[2]) as f64 * self.element_bytes()
                + 2.0 * 4.0 * own.value as f64;
            own_share = own.value as f64 / heads.value as f64;
        }
        if stage.work.convolved_channels > 0 {
            count += 2;
            bytes += 2.0 * stage.work.convolved_channels as f64 / ranks as f64 * self.element_bytes();
        }
        let mut cost = self.all_to_alls(count, ranks, bytes * size.tokens * ranks as f64);
        cost.seconds.attention = (own_share * ranks as f64 - 1.0) * attention_seconds;
        cost
    }

    /// Returns the cost of `count` all-to-alls among `ranks` ranks, whose results on one rank add up to `bytes`.
    fn all_to_alls(&self, count: usize, ranks: usize, bytes: f64) -> Cost {
        let from_each_rank = bytes / ranks as f64;
        let on_this_machine = ranks.min(self.ranks_per_machine);
        let within = from_each_rank * (on_this_machine - 1) as f64 / self.speeds.within_machine_bytes;
        let between = from_each_rank * (ranks - on_this_machine) as f64 / self.speeds.between_machines_bytes;
        let mut cost = Cost::default();
        cost.traffic.exchanged_bytes = (from_each_rank * (ranks - 1) as f64).round() as u64;
        cost.seconds.collectives = (count * ranks) as f64 * self.speeds.hop_seconds + within.max(between);
        cost.seconds.memory_traffic = TRAFFIC_OF_A_COPY * bytes / self.speeds.memory_bytes;
        cost
    }

    fn element_bytes(&self) -> f64 {
        self.compute.kind.elt_size_in_bytes() as f64
    }
}
