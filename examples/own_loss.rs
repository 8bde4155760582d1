//! Trains with a loss of its own on two models: DPO's margin, pulled towards a target from both sides.
//!
//!     zrl data recipes/smollm2-135m.toml --json > pairs.jsonl
//!     cargo run --release --example own_loss -- HuggingFaceTB/SmolLM2-135M-Instruct pairs.jsonl tuned
//!
//! Under torchrun, srun or mpirun, the same program shards both models over the ranks.

use std::time::Duration;

use zrl::{AdamW, Dtype, Engine, EngineOptions, LogProbs, ModelSource, Pack, Placement, World};

const BETA: f64 = 0.1;
const TARGET_MARGIN: f64 = 1.0;

#[derive(serde::Deserialize)]
struct Pair {
    prompt_ids: Vec<u32>,
    chosen_ids: Vec<u32>,
    rejected_ids: Vec<u32>,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [model, pairs, output] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: own_loss MODEL PAIRS.jsonl OUTPUT_DIR".into());
    };
    let pairs: Vec<Pair> =
        std::fs::read_to_string(pairs)?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;

    let world = World::from_env(Duration::from_secs(300))?;
    let mut engine = Engine::new(&world, &EngineOptions::default())?;
    let source = ModelSource::open(model)?;
    let mut policy = engine.add_trainable(&source, &Placement::default())?;
    let mut reference = engine.add_frozen(&source, &Placement::default())?;

    for (step, batch) in (1..).zip(pairs.chunks(8)) {
        let mut pack = Pack::new();
        for pair in batch.iter().skip(world.rank()).step_by(world.size()) {
            pack.push(&pair.prompt_ids, &pair.chosen_ids)?;
            pack.push(&pair.prompt_ids, &pair.rejected_ids)?;
        }
        let before = engine.logprobs(&mut reference, &pack)?.sums()?;
        engine.forward_backward(&mut policy, &pack, |logprobs: &LogProbs| {
            let rewards = ((logprobs.sums()? - before) * BETA).view([-1, 2]);
            let margins = rewards.select(1, 0) - rewards.select(1, 1);
            // Gradients are summed over the ranks, so the divisor is the whole batch's size.
            Ok((margins - TARGET_MARGIN).square().sum(None) / batch.len() as f64)
        })?;
        let norm = engine.step(&mut policy, &AdamW::new(1e-5))?;
        if world.rank() == 0 {
            println!("step {step}: gradient norm {norm:.4}");
        }
    }
    // A few small steps would mostly round away in bf16, so the fp32 master weights are exported.
    Ok(engine.export(&policy, output.as_ref(), Dtype::Fp32)?)
}
