//! Says in words what a plan has chosen, and why.

use std::time::Duration;

use bytesize::ByteSize;

use super::Plan;
use crate::engine::{Arrangement, ModelPlan};
use crate::recipe::{ModelRole, Offload};

impl Plan {
    /// Returns the line in which a run reports its placement.
    pub fn summary(&self) -> String {
        let machine = &self.machine;
        let memory = machine.device_bytes.or(machine.host_bytes).unwrap_or(0);
        format!(
            "placement: {}. By estimate that is the fastest that the recipe allows in {}, and it is limited by {}",
            self.choices().join(", "),
            ByteSize(memory),
            self.estimate.limited_by
        )
    }

    /// Lists the settings of the placement that bear on speed.
    pub fn choices(&self) -> Vec<String> {
        let mut choices = vec![format!("packs of {} tokens", self.choice.micro_tokens)];
        let context_ranks = self.choice.parallelism.context_ranks;
        if context_ranks > 1 {
            choices.push(format!("each shared by {context_ranks} ranks"));
        }
        choices.push(match self.recomputed_layers {
            0 => "activations kept".into(),
            recomputed => format!("{recomputed} of {} layers recomputed", self.layers),
        });
        choices
            .extend(place_of(self.choice.offload_activations).map(|place| format!("their inputs {place}")));
        choices
            .extend(self.choice.scored_first.map(|role| format!("the {role} scored first and then freed")));
        for (&role, model) in self.models.iter().filter(|(_, model)| !model.shares_base) {
            choices.extend(self.choices_for(role, model));
        }
        choices
    }

    fn choices_for(&self, role: ModelRole, model: &ModelPlan) -> Vec<String> {
        let placement = self.placement(role);
        let Arrangement { shard_ranks, expert_ranks } = model.arrangement;
        let mut choices = Vec::new();
        if expert_ranks > 1 {
            choices.push(format!("the {role}'s experts divided among {expert_ranks} ranks"));
        }
        if shard_ranks > 1 && shard_ranks < self.machine.ranks {
            choices.push(format!("the {role} sharded in groups of {shard_ranks}"));
        }
        if shard_ranks > 1 {
            choices.push(format!(
                "{} of the {role} kept gathered",
                share(model.persistent_parameters, model.parameters)
            ));
        }
        if model.unreduced_parameters > model.trained_parameters / 100 && self.passes > 1 {
            let share = share(model.unreduced_parameters, model.trained_parameters);
            choices.push(format!("{share} of the gradients reduced once a step"));
        }
        choices.extend(place_of(placement.offload).map(|place| format!("the {role}'s shards {place}")));

        let optimizer = model.optimizer;
        let all = optimizer.device_bytes + optimizer.host_bytes + optimizer.disk_bytes;
        let offloaded = all - optimizer.compute_bytes(self.machine.is_gpu);
        if let Some(place) =
            place_of(placement.optimizer_offload).filter(|_| role == ModelRole::POLICY && offloaded > 0)
        {
            choices.push(format!("{} of the optimizer {place}", share(offloaded as usize, all as usize)));
        }
        choices
    }

    /// Returns a warning if some ranks have nothing to do.
    pub fn idle_warning(&self) -> Option<String> {
        let ranks = self.machine.ranks;
        let idle = Some(self.idle_ranks).filter(|&idle| idle > 0)?;
        Some(format!(
            "a step has work for only {} of the {ranks} ranks, so {idle} {} idle. Raise train.batch_size or train.context_ranks, or use fewer ranks",
            ranks - idle,
            if idle == 1 { "is" } else { "are" }
        ))
    }
}

fn place_of(offload: Offload) -> Option<&'static str> {
    match offload {
        Offload::None => None,
        Offload::Cpu => Some("in host memory"),
        Offload::Disk => Some("on disk"),
    }
}

fn share(part: usize, whole: usize) -> String {
    match (100.0 * part as f64 / whole as f64).round() {
        0.0 => "none".into(),
        100.0 => "all".into(),
        percent => format!("{percent}%"),
    }
}

/// Formats an estimated time no finer than it is known, as in "1.35 s" or "3h 20m".
pub(crate) fn short_time(seconds: f64) -> String {
    match seconds {
        ..10.0 => format!("{seconds:.2} s"),
        ..120.0 => format!("{seconds:.0} s"),
        _ => humantime::format_duration(Duration::from_secs(
            ((seconds / 60.0).round() as u64).saturating_mul(60),
        ))
        .to_string(),
    }
}
