//! `zrl plan`: the table.

use std::io::{self, Write};

use bytesize::ByteSize;

use super::args::Planning;
use super::console::{Console, print_result};
use crate::engine::{MemoryBytes, ModelPlan};
use crate::error::Result;
use crate::recipe::{Method, word_for};
use crate::train::{self, Described, Plan};

pub(super) fn show(request: &Planning) -> Result<()> {
    let recipe = request.recipe.without_data()?;
    let method = request.method.or(recipe.implied_method()).unwrap_or(Method::Dpo);
    let described = Described {
        ranks: request.ranks.map(|ranks| ranks as usize),
        device_memory: request.device_memory.map(|size| size.as_u64()),
        host_memory: request.host_memory.map(|size| size.as_u64()),
    };
    let plan = train::plan(method, &recipe, &described, &Console::new(true))?;
    print_result(|out| {
        if request.json { writeln!(out, "{}", serde_json::json!(plan)) } else { table(out, method, &plan) }
    })
}

fn table(out: &mut dyn Write, method: Method, plan: &Plan) -> io::Result<()> {
    let (machine, traffic) = (plan.machine, plan.traffic);
    writeln!(
        out,
        "zrl {} on {} x {} in {}, with packs of {} tokens and {}\n",
        method.name(),
        machine.ranks,
        if machine.is_gpu { "GPU" } else { "CPU" },
        word_for(plan.precision),
        plan.micro_tokens,
        if plan.recompute { "recomputed activations" } else { "kept activations" }
    )?;
    writeln!(out, "{:<24}{:>9}{:>9}{:>9}", "GiB for each rank", "device", "host", "disk")?;
    model(out, "policy", &plan.models.policy)?;
    plan.models.reference.iter().try_for_each(|reference| model(out, "reference", reference))?;
    plan.models.reward_model.iter().try_for_each(|judge| model(out, "reward model", judge))?;
    row(out, "runtime and gaps", amounts(plan.runtime))?;
    row(out, "peak", [plan.peak_device_bytes, plan.peak_host_bytes, plan.peak_disk_bytes].map(Some))?;
    row(out, "available", [machine.device_bytes, machine.host_bytes, machine.disk_bytes])?;
    writeln!(
        out,
        "Slots, activations and the head count for one model at a time, and not while it samples.\n"
    )?;
    writeln!(
        out,
        "In a step of the longest rows (passes for each model: {}), a rank gathers {} and reduces {}. It moves {} to \
         and from host memory, and {} to and from disk.",
        plan.passes,
        ByteSize(traffic.gathered_bytes),
        ByteSize(traffic.reduced_bytes),
        ByteSize(traffic.host_bytes),
        ByteSize(traffic.disk_bytes),
    )?;
    let Some((kind, needs, has)) = plan.shortage() else { return writeln!(out, "It fits.") };
    writeln!(out, "It does not fit: a rank needs {} of {kind}, and has {}.", ByteSize(needs), ByteSize(has))?;
    match plan.changes.is_empty() {
        true => writeln!(out, "Offloading is not enough. Lower data.max_length, or train a [lora] adapter."),
        false => writeln!(out, "It would with: {}", plan.changes.join("\n           or: ")),
    }
}

fn model(out: &mut dyn Write, name: &str, model: &ModelPlan) -> io::Result<()> {
    let facts = [
        (model.trained_parameters > 0).then(|| format!(", {} trained", model.trained_parameters)),
        Some(format!(", {} persistent", model.persistent_parameters)),
        model.shares_base.then(|| ", on the policy's base".into()),
    ];
    writeln!(
        out,
        "{name}: {} parameters{}",
        model.parameters,
        facts.into_iter().flatten().collect::<String>()
    )?;
    let parts = [
        ("shards", model.shards),
        ("persistent set", model.persistent),
        ("gradients", model.gradients),
        ("optimizer", model.optimizer),
        ("slots", model.transient.slots),
        ("activations", model.transient.activations),
        ("head", model.transient.head),
    ];
    let of_rollout = model.rollout.into_iter().flat_map(|rollout| {
        [
            ("to sample: weights", rollout.slots),
            ("to sample: cache", rollout.activations),
            ("to sample: logits", rollout.head),
        ]
    });
    parts
        .into_iter()
        .chain(of_rollout)
        .try_for_each(|(part, bytes)| row(out, &format!("  {part}"), amounts(bytes)))
}

fn amounts(MemoryBytes { device_bytes, host_bytes, disk_bytes }: MemoryBytes) -> [Option<u64>; 3] {
    [device_bytes, host_bytes, disk_bytes].map(Some)
}

fn row(out: &mut dyn Write, name: &str, bytes: [Option<u64>; 3]) -> io::Result<()> {
    let [device, host, disk] = bytes.map(|bytes| match bytes {
        None | Some(0) => "-".into(),
        Some(bytes) => format!("{:.2}", bytes as f64 / f64::from(1 << 30)),
    });
    writeln!(out, "{name:<24}{device:>9}{host:>9}{disk:>9}")
}
