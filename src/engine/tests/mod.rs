//! The engine against transformers, and its guarantees, on real processes.

mod adapters;
mod families;
mod generation;
mod guarantees;
mod memory;
mod numbers;
mod parallel;

use serde::Deserialize;
use tch::Tensor;

use super::*;
use crate::distributed::World;
use crate::error::Result;
use crate::model::ModelSource;
use crate::ops::Compute;
use crate::pack::Pack;
use crate::recipe::{DeviceChoice, Offload, Precision, Sharding};
use crate::storage::read_json;
use crate::testing::{TestDevice, fixture, on_ranks, on_ranks_of, settled_tensor_bytes};

#[derive(Deserialize)]
struct ExpectedSequence {
    prompt: Vec<u32>,
    answer: Vec<u32>,
    /// The log-probs that transformers gives the completion.
    logprobs: Vec<f32>,
}

fn sequences(model: &str) -> Vec<ExpectedSequence> {
    read_json(&fixture(&format!("{model}-sequences.json"))).unwrap()
}

fn source(model: &str) -> ModelSource {
    ModelSource::open(fixture(model).to_str().unwrap()).unwrap()
}

fn engine(world: &World, precision: Precision, recompute: bool) -> Engine {
    let on_gpus = TestDevice::chosen() != TestDevice::Cpu;
    Engine::new(
        world,
        &EngineOptions {
            device: if on_gpus { DeviceChoice::Cuda } else { DeviceChoice::Cpu },
            precision,
            recompute: Some(recompute),
            offload_dir: std::env::temp_dir(),
            ..EngineOptions::default()
        },
    )
    .unwrap()
}

fn sharded(persist_below: usize, persist_budget: u64) -> Placement {
    Placement { persist_below, persist_budget, ..Placement::default() }
}

fn replicated() -> Placement {
    Placement { sharding: Sharding::Replicated, ..sharded(100, 0) }
}

/// Yields every `size`th sequence, so that some ranks have none when there are few.
fn own_share<'all>(
    world: &World,
    sequences: &'all [ExpectedSequence],
) -> impl Iterator<Item = &'all ExpectedSequence> {
    sequences.iter().skip(world.rank()).step_by(world.size())
}

fn own_pack(world: &World, sequences: &[ExpectedSequence]) -> Pack {
    let mut pack = Pack::new();
    for sequence in own_share(world, sequences) {
        pack.push(&sequence.prompt, &sequence.answer).unwrap();
    }
    pack
}

/// Computes the loss whose gradients the fixtures hold.
fn loss(logprobs: &LogProbs) -> Result<Tensor> {
    Ok(logprobs.tokens().cos().sum(None))
}

fn scores(engine: &mut Engine, model: &mut Model, pack: &Pack) -> Vec<f32> {
    engine.logprobs(model, pack).unwrap().tokens().try_into().unwrap()
}

fn assert_close(ours: &[f32], theirs: &[f32], tolerance: f32) {
    assert_eq!(ours.len(), theirs.len());
    for (ours, theirs) in ours.iter().zip(theirs) {
        assert!((ours - theirs).abs() <= tolerance, "{ours} is not within {tolerance} of {theirs}");
    }
}

fn assert_scores_as_transformers(
    world: &World,
    engine: &mut Engine,
    model: &mut Model,
    sequences: &[ExpectedSequence],
) {
    let expected: Vec<_> =
        own_share(world, sequences).flat_map(|sequence| sequence.logprobs.clone()).collect();
    assert_close(&scores(engine, model, &own_pack(world, sequences)), &expected, 1e-4);
}
