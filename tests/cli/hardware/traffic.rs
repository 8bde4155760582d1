//! The copies and collectives in the simulated GPU's trace: their bytes against the plan's, and their place in a pass.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::project::*;

/// Every step is the same, and has several passes on each rank.
const RUN: &str = "model.path=fixtures/aligned data.train=rows.csv data.template=none train.batch_size=8 \
    train.micro_tokens=20 train.recompute=true train.precision=bf16 train.save_every=never reference.cache=false";

struct Step {
    /// The bytes of the trace's lines, by their kind and name.
    traced: BTreeMap<String, i64>,
    planned: Value,
}

impl Step {
    /// A step is what a run of three does beyond a run of two.
    fn of(options: &str) -> Self {
        Self::in_project(&Project::on(TestDevice::Simulator), options)
    }

    fn in_project(project: &Project, options: &str) -> Self {
        project.write("rows.csv", format!("prompt,chosen,rejected\n{}", "#%#%,^^&&||,@@&&||\n".repeat(8)));
        let mut traced = BTreeMap::new();
        for (steps, sign) in [(3, 1), (2, -1)] {
            let mut command =
                project.command(&format!("dpo {RUN} {options} train.max_steps={steps} --overwrite"));
            Running::new(command.env("SIM_TRACE", "trace.txt")).ends_with(0, &[]);
            for line in std::fs::read_to_string(project.path("trace.txt")).unwrap().lines() {
                let (name, bytes) = line.rsplit_once(' ').unwrap();
                *traced.entry(name.to_owned()).or_default() += sign * bytes.parse::<i64>().unwrap();
            }
        }
        let plan: Value =
            serde_json::from_str(&project.run(&format!("plan --json {RUN} {options}")).stdout).unwrap();
        assert!(plan["passes"].as_u64() > Some(1));
        Self { traced, planned: plan["traffic"].clone() }
    }

    fn bytes(&self, name: &str) -> i64 {
        self.traced.get(name).copied().unwrap_or(0)
    }

    fn copied(&self) -> i64 {
        self.bytes("upload pinned") + self.bytes("download pinned")
    }

    /// The trace counts a whole unit, of which half reaches a rank in a group of two. An all-reduce brings two halves.
    /// `plain` has the sums of metrics, which are no part of the plan.
    fn assert_collectives_as_planned(&self, plain: &Self) {
        let all_reduced = self.bytes("collective all_reduce") - plain.bytes("collective all_reduce");
        assert_eq!(self.planned["gathered_bytes"], self.bytes("collective all_gather") / 2);
        assert_eq!(self.planned["reduced_bytes"], self.bytes("collective reduce_scatter") / 2 + all_reduced);
    }
}

#[test]
fn a_step_moves_exactly_the_planned_bytes_and_none_through_pageable_memory() {
    let plain = Step::of("--ranks 2");
    plain.assert_collectives_as_planned(&plain);
    Step::of("--ranks 4 model.shard_ranks=2 train.reduce_dtype=bf16").assert_collectives_as_planned(&plain);

    for options in [
        "optimizer.offload=cpu model.persist_budget=0",
        "optimizer.offload=disk",
        "model.offload=cpu model.sharding=replicated",
        "model.offload=cpu optimizer.offload=cpu train.offload_activations=cpu",
    ] {
        let step = Step::of(&format!("--ranks 2 {options}"));
        step.assert_collectives_as_planned(&plain);
        // `plain` has the uploads of each pack's indices.
        assert_eq!(step.planned["host_bytes"], step.copied() - plain.copied(), "{options}");
        assert!(step.copied() > plain.copied());
        assert_eq!([step.bytes("upload pageable"), step.bytes("download pageable")], [0, 0], "{options}");
    }
}

#[test]
fn all_to_alls_move_the_planned_bytes_if_routing_is_even() {
    let project = Project::on(TestDevice::Simulator);
    // Routing is exactly even if every token chooses every expert.
    project.model_with("qwen3-moe", json!({ "num_local_experts": 4, "num_experts_per_tok": 4 }));
    for groups in [
        "model.expert_ranks=2",
        "model.expert_ranks=1 train.context_ranks=2",
        "model.expert_ranks=2 train.context_ranks=2",
    ] {
        let step =
            Step::in_project(&project, &format!("--ranks 2 model.path=model model.init=random {groups}"));
        assert_eq!(step.planned["gathered_bytes"], step.bytes("collective all_gather") / 2, "{groups}");
        assert_eq!(step.planned["reduced_bytes"], step.bytes("collective reduce_scatter") / 2, "{groups}");
        // For a shared pack the plan counts the mean of the ranks' parts, and leaves out the log-probs that go to the first rank.
        let tolerance = if groups.contains("context") { 0.01 } else { 0.0 };
        let planned = step.planned["exchanged_bytes"].as_f64().unwrap();
        assert_close(&[step.bytes("collective all_to_all") as f64], &[planned], tolerance);
        assert!(planned > 0.0);
    }
}

/// Returns the number of uploads in a DPO run of one pass for each step, and the number of stretches between them that have a
/// matmul.
fn uploads_and_stretches(options: &str, steps: usize) -> [usize; 2] {
    let project = Project::on(TestDevice::Simulator);
    let mut command = project.command(&format!(
        "dpo {options} train.max_steps={steps} train.batch_size=2 train.precision=bf16 reference.cache=false"
    ));
    Running::new(command.env("SIM_TRACE", "trace.txt")).ends_with(0, &[]);
    let trace = std::fs::read_to_string(project.path("trace.txt")).unwrap();
    let stretches: Vec<_> = trace.split("\nupload ").collect();
    [stretches.len() - 1, stretches.iter().filter(|stretch| stretch.contains("\nproduct ")).count()]
}

#[test]
fn no_upload_comes_between_the_stages_of_a_pass() {
    let of_a_step = |options: &str| {
        let [one, two] = [1, 2].map(|steps| uploads_and_stretches(options, steps));
        [two[0] - one[0], two[1] - one[1]]
    };
    let dense = of_a_step("model.path=fixtures/aligned");
    // These are the reference's forward, the policy's forward, and the backward that follows the loss.
    assert_eq!(dense[1], 3);
    for options in [
        "model.path=fixtures/aligned train.recompute=true",
        "model.path=fixtures/aligned lora.rank=8 model.quantize=nf4",
        "model.path=fixtures/qwen3_5",
        "model.path=fixtures/gemma4",
        "model.path=fixtures/t5",
    ] {
        assert_eq!(of_a_step(options), dense, "{options}");
    }
}
