//! What only a large job meets: long messages between ranks, and NCCL's ways of failing.

use crate::project::*;

#[test]
fn a_grpo_step_whose_samples_exceed_a_value_of_the_store_trains() {
    let project = Project::new();
    // With no end token, every completion has its full length.
    let sizes =
        serde_json::json!({ "num_hidden_layers": 1, "eos_token_id": null, "max_position_embeddings": 1024 });
    project.model_with("tied", sizes);
    let prompts: String = (0..160).map(|row| format!("Count to {row}.\n")).collect();
    project.write("prompts.csv", format!("prompt\n{prompts}"));
    project.run(
        "grpo --ranks 2 model.path=model model.init=random data.train=prompts.csv train.batch_size=160 train.max_steps=1 \
        grpo.samples=8 generation.max_tokens=512 generation.batch_size=640 train.save_every=never \
        grpo.rewards=[{kind=\"regex\",pattern=\"^[a-m]\"}]",
    );
    let samples = project.lines("run/samples.jsonl");
    assert_eq!(samples.len(), 160 * 8);
    assert!(project.metric("run", "completions/mean_length")[0] * samples.len() as f64 > 500_000.0);
    assert!(project.metric("run", "grad_norm")[0] > 0.0);
}
