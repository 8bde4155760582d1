//! Fine-tunes a LoRA adapter in a loop of its own, which saves after every step and resumes when it is run again.
//!
//!     cargo run --release --example own_loop -- HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl runs/own 20
//!
//! Under torchrun, srun or mpirun, the same program shards the model over the ranks.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use zrl::{
    AdamW, Checkpoints, Dtype, Engine, EngineOptions, GenerationOptions, Lora, ModelSource, Pack, Placement,
    Row, Silent, Tokenizer, World,
};

const BATCH_SIZE: usize = 8;

fn main() -> ExitCode {
    let Err(error) = train() else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn train() -> Result<(), Box<dyn std::error::Error>> {
    let [model, data, folder, steps] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: own_loop MODEL DATA_FILE OUTPUT_DIR STEPS".into());
    };
    let folder = Path::new(folder);

    let world = World::from_env(Duration::from_secs(300))?;
    let source = ModelSource::open(model)?.with_lora(&Lora::default())?;
    let tokenizer = Tokenizer::of(&source)?;
    let rows = tokenizer.read_file(data.as_ref(), 512, &Silent)?;
    let mut engine = Engine::new(&world, &EngineOptions::default())?;
    let mut checkpoints = Checkpoints::open(&world, folder, &source, &Silent)?;
    let mut policy = checkpoints.load(&mut engine, &Placement::default())?;

    let batches = (1..=steps.parse()?).zip(rows.chunks(BATCH_SIZE).cycle());
    for (step, batch) in batches.skip(checkpoints.step() as usize) {
        let mut pack = Pack::new();
        for row in batch.iter().skip(world.rank()).step_by(world.size()) {
            row.add_to(&mut pack)?;
        }
        // Gradients are summed over the ranks, so the divisor counts the whole batch's tokens.
        let tokens: usize = batch.iter().map(Row::scored_tokens).sum();
        engine.forward_backward(&mut policy, &pack, |logprobs| {
            Ok(-logprobs.sums()?.sum(None) / tokens as f64)
        })?;
        let norm = engine.step(&mut policy, &AdamW::new(1e-3))?;
        checkpoints.save(&engine, &policy, step)?;
        if world.rank() == 0 {
            println!("step {step}: gradient norm {norm:.4}");
        }
    }

    let mut options = GenerationOptions::default();
    options.max_tokens = 32;
    options.temperature = 0.0;
    let prompts = [tokenizer.encode_prompt("Why is the sky blue?")?];
    let completions = engine.generate(&mut policy, &tokenizer, &prompts, &options)?;
    if world.rank() == 0 {
        println!("{:?}", completions[0].text);
    }
    Ok(engine.export(&policy, &folder.join(format!("adapter-{steps}")), Dtype::Auto)?)
}
