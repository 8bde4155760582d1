//! Prints the result of `zrl plan`, as a table or as JSON.

use std::io::{self, Write};

use bytesize::ByteSize;

use super::args::Planning;
use super::console::{Console, print_result};
use crate::commands;
use crate::engine::{MemoryBytes, ModelPlan};
use crate::error::Result;
use crate::planner::{MachineRequest, Plan, Shortage, last_resort, short_time};
use crate::recipe::{Method, ModelRole, Recipe, word_for};
use crate::torch::GpuModel;

pub(super) fn show(request: &Planning) -> Result<()> {
    let recipe = request.recipe.without_data()?;
    let method = request.method.or(recipe.implied_method()).unwrap_or(Method::Dpo);
    let machine = MachineRequest {
        ranks: request.ranks.map(|ranks| ranks as usize),
        gpu: request.gpu.as_deref().map(GpuModel::named).transpose()?,
        device_memory: request.device_memory.map(|size| size.as_u64()),
        host_memory: request.host_memory.map(|size| size.as_u64()),
    };
    let plan = commands::plan(method, recipe.clone(), &machine, request.read_data, &Console::new(true))?;
    print_result(|out| {
        if request.json {
            return writeln!(out, "{}", serde_json::json!(plan));
        }
        write_table(out, method, &plan)?;
        write_estimate(out, &plan)?;
        write_verdict(out, &recipe, &plan)
    })
}

fn write_table(out: &mut dyn Write, method: Method, plan: &Plan) -> io::Result<()> {
    let machine = &plan.machine;
    writeln!(
        out,
        "zrl {} on {} x {} in {}, with {}\n",
        method.name(),
        machine.ranks,
        if machine.is_gpu { "GPU" } else { "CPU" },
        word_for(plan.precision),
        plan.choices().join(", ")
    )?;
    writeln!(out, "{:<24}{:>9}{:>9}{:>9}", "GiB for each rank", "device", "host", "disk")?;
    for (&role, model) in &plan.models {
        write_model(out, role, model, plan.choice.scored_first == Some(role))?;
    }
    if plan.vision_tower.host_bytes > 0 {
        write_row(out, "vision tower", cells(plan.vision_tower))?;
    }
    write_row(out, "runtime and gaps", cells(plan.runtime))?;
    write_row(out, "peak", [plan.peak_device_bytes, plan.peak_host_bytes, plan.peak_disk_bytes].map(Some))?;
    write_row(out, "available", [machine.device_bytes, machine.host_bytes, machine.disk_bytes])?;
    writeln!(
        out,
        "A save in the background takes {} more of host memory{}.",
        ByteSize(plan.snapshot_host_bytes),
        if plan.has_room_for_snapshot() {
            ""
        } else {
            ". There is no room for that, so training waits for each save"
        }
    )?;
    writeln!(
        out,
        "Slots (all-gathered weights), activations and the head count for one model at a time, and not while it samples.\n"
    )?;
    writeln!(
        out,
        "In a step of {} (passes for each model: {}), a rank all-gathers {}, reduces {} and gets {} by all-to-all. It \
         moves {} to and from host memory, and {} to and from disk.\n",
        if plan.estimate.run_seconds.is_some() { "typical rows" } else { "the longest rows" },
        plan.passes,
        ByteSize(plan.traffic.gathered_bytes),
        ByteSize(plan.traffic.reduced_bytes),
        ByteSize(plan.traffic.exchanged_bytes),
        ByteSize(plan.traffic.host_bytes),
        ByteSize(plan.traffic.disk_bytes),
    )
}

fn write_estimate(out: &mut dyn Write, plan: &Plan) -> io::Result<()> {
    let estimate = &plan.estimate;
    let step = estimate.seconds_per_step;
    writeln!(out, "Estimates, from {}:", plan.machine.rates_from)?;
    let mut row = |name: &str, value: String| writeln!(out, "  {name:<22}{value}");
    row("a step", short_time(step))?;
    row("tokens/s", format!("{:.0}", estimate.tokens_per_second))?;
    if let Some(kernels) = plan.kernels {
        let bytes = ByteSize(kernels.bytes as u64);
        row("kernels in a step", format!("{:.0}, which move {bytes} between matmuls", kernels.launches))?;
    }
    if let Some(mfu) = estimate.mfu {
        row("MFU", format!("{:.0}%", 100.0 * mfu))?;
    }
    row(
        "all steps",
        estimate.run_seconds.map_or("not known without the data: add --read-data".into(), short_time),
    )?;
    let mut parts = estimate.seconds.parts();
    parts.sort_by(|(_, one), (_, other)| other.total_cmp(one));
    let shares = parts
        .map(|(name, seconds)| (name, 100.0 * seconds / step))
        .into_iter()
        .filter(|(_, share)| *share >= 0.5);
    row(
        "limited by",
        shares.map(|(name, share)| format!("{name} {share:.0}%")).collect::<Vec<_>>().join(", "),
    )?;
    if let Some(advice) = &plan.advice {
        writeln!(out, "Advice: {advice}.")?;
    }
    if let Some(warning) = plan.idle_warning() {
        writeln!(out, "Warning: {warning}.")?;
    }
    writeln!(out)
}

/// Returns the memory and the disk space that a machine must have, as far as the plan could not check them.
fn unchecked_needs(plan: &Plan) -> Vec<String> {
    let machine = &plan.machine;
    let kinds = [
        ("host memory", plan.peak_host_bytes, machine.host_bytes),
        ("disk for offloading", plan.peak_disk_bytes, machine.disk_bytes),
    ];
    let sharing = machine.ranks_per_machine.unwrap_or(1) as u64;
    let unchecked = kinds.into_iter().filter(|&(_, needed, available)| needed > 0 && available.is_none());
    unchecked.map(|(kind, needed, _)| format!("{} of {kind}", ByteSize(needed * sharing))).collect()
}

fn write_verdict(out: &mut dyn Write, recipe: &Recipe, plan: &Plan) -> io::Result<()> {
    let Some(Shortage { kind, needed, available }) = plan.shortage() else {
        return match &unchecked_needs(plan)[..] {
            [] => writeln!(out, "It fits."),
            needs => writeln!(out, "It fits, if each machine has {}.", needs.join(" and ")),
        };
    };
    writeln!(
        out,
        "It does not fit: a rank needs {} of {kind}, and has {}.",
        ByteSize(needed),
        ByteSize(available)
    )?;
    if plan.changes.is_empty() {
        writeln!(out, "{}.", last_resort(recipe, plan))
    } else {
        writeln!(out, "It would with: {}", plan.changes.join("\n           or: "))
    }
}

fn write_model(
    out: &mut dyn Write,
    role: ModelRole,
    model: &ModelPlan,
    is_scored_first: bool,
) -> io::Result<()> {
    write!(out, "{role}: {} parameters", short_count(model.parameters))?;
    if model.trained_parameters > 0 {
        write!(out, ", {} trained", short_count(model.trained_parameters))?;
    }
    write!(out, ", {} persistent", short_count(model.persistent_parameters))?;
    write!(out, "{}", if is_scored_first { ", freed before the policy is loaded" } else { "" })?;
    writeln!(out, "{}", if model.shares_base { ", on the policy's base" } else { "" })?;

    let mut parts = vec![
        ("shards", model.shards),
        ("persistent set", model.persistent),
        ("gradients", model.gradients),
        ("optimizer", model.optimizer),
        ("slots", model.transient.slots),
        ("activations", model.transient.activations),
        ("head", model.transient.head),
    ];
    if let Some(rollout) = model.rollout {
        parts.push(("to sample: weights", rollout.slots));
        parts.push(("to sample: passes", rollout.activations));
        parts.push(("to sample: KV cache", rollout.kv_cache));
        parts.push(("to sample: logits", rollout.head));
    }
    for (part, bytes) in parts {
        write_row(out, &format!("  {part}"), cells(bytes))?;
    }
    Ok(())
}

/// Formats a number of parameters as people say it, as in 70.6B.
fn short_count(count: usize) -> String {
    let units = [(1e9, "B"), (1e6, "M"), (1e3, "K")];
    match units.into_iter().find(|(size, _)| count as f64 >= *size) {
        Some((size, unit)) => format!("{:.1}{unit}", count as f64 / size),
        None => count.to_string(),
    }
}

fn cells(MemoryBytes { device_bytes, host_bytes, disk_bytes }: MemoryBytes) -> [Option<u64>; 3] {
    [device_bytes, host_bytes, disk_bytes].map(Some)
}

fn write_row(out: &mut dyn Write, name: &str, bytes: [Option<u64>; 3]) -> io::Result<()> {
    let [device, host, disk] = bytes.map(|bytes| match bytes {
        None | Some(0) => "-".into(),
        Some(bytes) => format!("{:.2}", bytes as f64 / f64::from(1 << 30)),
    });
    writeln!(out, "{name:<24}{device:>9}{host:>9}{disk:>9}")
}
