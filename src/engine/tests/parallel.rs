//! Expert and context parallelism, against transformers and against one rank.

use std::collections::HashMap;
use std::rc::Rc;

use serde_json::json;

use super::families::{GEMMAS_AND_T5, HYBRIDS, LIKE_LLAMA, MIXTURES, QWEN4_AND_NEMOTRON, with_balancing};
use super::numbers::{whole_gradients, worst_gradient};
use super::*;
use crate::error::Error;
use crate::hub::Pins;
use crate::ops::TokenSampler;
use crate::recipe::{Recipe, ShardRanks, dotted};
use crate::reporter::Silent;

/// The ranks that share a pack, that divide the experts, and that shard one copy of the model.
type Groups = [usize; 3];

/// Returns each kind of parallelism alone, and both together in the ways that so many ranks allow.
fn arrangements(ranks: usize) -> Vec<Groups> {
    let mut all = vec![[ranks, 1, ranks], [1, ranks, ranks], [ranks, ranks, ranks]];
    if ranks == 4 {
        all.extend([[1, 2, 4], [2, 4, 2], [4, 2, 2]]);
    }
    all
}

fn placement([_, expert_ranks, shard_ranks]: Groups) -> Placement {
    Placement {
        expert_ranks: Some(expert_ranks),
        shard_ranks: Some(ShardRanks::Count(shard_ranks)),
        ..sharded(100, 0)
    }
}

/// With so small a tile, checkpointed layers run in several, and the experts' rows travel in several rounds.
fn set_up(engine: &mut Engine, [context_ranks, ..]: Groups, recomputes: bool) {
    engine.share_packs_among(context_ranks).unwrap();
    engine.recompute_before = Some(if recomputes { usize::MAX } else { 0 });
    engine.compute.tile_tokens = 16;
}

/// Yields the sequences of this rank's group, which has none if there are few.
fn of_own_group<'all>(
    engine: &Engine,
    all: &'all [ExpectedSequence],
) -> impl Iterator<Item = &'all ExpectedSequence> + use<'all> {
    all.iter().skip(engine.group.rank / engine.context_ranks).step_by(engine.packs_of_a_pass())
}

fn pack_of_own_group(engine: &Engine, all: &[ExpectedSequence]) -> Pack {
    let mut pack = Pack::new();
    of_own_group(engine, all).for_each(|sequence| pack.push(&sequence.prompt, &sequence.answer).unwrap());
    pack
}

/// Each family takes one of the arrangements that apply to it, and a different one on each number of ranks.
fn assert_gradients_of_transformers(world: &World, families: &[&str]) {
    let mut engine = engine(world, Precision::Fp32, false);
    let mut failures = Vec::new();
    for (index, name) in families.iter().enumerate() {
        let (source, all) = (source(name), sequences(name));
        let mut choices = arrangements(world.size());
        choices.retain(|&[_, expert_ranks, _]| expert_ranks <= source.spec.experts().unwrap_or(1));
        if source.spec.has_encoder() {
            continue;
        }
        let groups = choices[(index + world.size()) % choices.len()];
        set_up(&mut engine, groups, (index + world.size()).is_multiple_of(2));
        let mut model = engine.add_trainable(&source, &placement(groups)).unwrap();

        let is_first = world.rank().is_multiple_of(groups[0]);
        let expected: Vec<_> =
            of_own_group(&engine, &all).filter(|_| is_first).flat_map(|own| own.logprobs.clone()).collect();
        let pack = pack_of_own_group(&engine, &all);
        assert_close(&scores(&mut engine, &mut model, &pack), &expected, 1e-4);
        // The last pass has one sequence, and so leaves all other groups idle.
        for pass in all.chunks(all.len() - 1) {
            let pack = pack_of_own_group(&engine, pass);
            engine.forward_backward(&mut model, &pack, with_balancing).unwrap();
        }
        let gradients = super::source(&format!("{name}-gradients"));
        let gradients = gradients.values();
        let (error, worst) =
            worst_gradient(&engine, &model, |param| gradients.read(param, 0..param.len()).unwrap());
        if error >= 1e-4 {
            failures.push(format!("{name} in groups of {groups:?}: {error} in {worst}"));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn dense_families_give_the_gradients_of_transformers_from_shared_packs() {
    on_ranks(&[3], |world, _| assert_gradients_of_transformers(world, &[LIKE_LLAMA, GEMMAS_AND_T5].concat()));
}

#[test]
fn mixtures_give_the_gradients_of_transformers_in_every_arrangement() {
    on_ranks(&[2, 3, 4], |world, _| assert_gradients_of_transformers(world, MIXTURES));
}

#[test]
fn recurrent_families_give_the_gradients_of_transformers_in_every_arrangement() {
    on_ranks(&[3, 4], |world, _| {
        assert_gradients_of_transformers(world, &[HYBRIDS, QWEN4_AND_NEMOTRON].concat())
    });
}

fn sequence(prompt: &[u32], answer: &[u32]) -> ExpectedSequence {
    ExpectedSequence { prompt: prompt.into(), answer: answer.into(), logprobs: Vec::new() }
}

/// Returns the passes that are hard for a group: a row of one token while other ranks idle, rows whose tokens all choose the same experts,
/// and rows of very different lengths with a common prefix.
fn hard_passes() -> [Vec<ExpectedSequence>; 3] {
    let long: Vec<_> = (5..75).collect();
    [
        vec![sequence(&[9], &[12])],
        (0..4).map(|row| sequence(&[7; 20], &vec![7; 10 + row])).collect(),
        vec![sequence(&long, &[3, 4]), sequence(&[8], &[6, 5]), sequence(&long[..40], &[9, 9, 2])],
    ]
}

/// Returns the sum of the losses of `hard_passes`, and their gradients.
fn loss_and_gradients(engine: &mut Engine, source: &ModelSource, placement: &Placement) -> (f64, Model) {
    let mut model = engine.add_trainable(source, placement).unwrap();
    model.dropout_seed = Some(5);
    for pass in hard_passes() {
        let pack = pack_of_own_group(engine, &pass);
        engine.forward_backward(&mut model, &pack, with_balancing).unwrap();
    }
    let own_loss = model.loss_sum.as_ref().map_or(0.0, |sum| sum.double_value(&[]));
    (engine.group.sum(&[own_loss]).unwrap()[0], model)
}

fn assert_as_on_one_rank(world: &World, source: &ModelSource, offload: Offload) {
    let on_the_cpu =
        EngineOptions { device: DeviceChoice::Cpu, precision: Precision::Fp32, ..EngineOptions::default() };
    let mut alone = Engine::new(&World::alone(), &on_the_cpu).unwrap();
    let (expected_loss, model) = loss_and_gradients(&mut alone, source, &sharded(100, 0));
    let expected = whole_gradients(&alone, &model)
        .into_iter()
        .map(|(id, values)| (model.spec.params[id.0].name.clone(), values));
    let expected: HashMap<_, _> = expected.collect();

    let mut engine = engine(world, Precision::Fp32, false);
    for (groups, recomputes) in
        arrangements(world.size()).into_iter().flat_map(|groups| [(groups, false), (groups, true)])
    {
        set_up(&mut engine, groups, recomputes);
        let (loss, model) =
            loss_and_gradients(&mut engine, source, &Placement { offload, ..placement(groups) });
        let (error, worst) = worst_gradient(&engine, &model, |param| expected[&param.name].shallow_clone());
        assert!(
            (loss / expected_loss - 1.0).abs() < 1e-5 && error < 1e-4,
            "{groups:?}, {recomputes}: {loss}, {error} in {worst}"
        );
    }
}

#[test]
fn idle_ranks_short_rows_and_lopsided_routing_give_one_ranks_gradients() {
    on_ranks(&[2, 3, 4], |world, _| {
        assert_as_on_one_rank(world, &source("gpt-oss"), Offload::None);
        assert_as_on_one_rank(world, &source("qwen3_5-moe"), Offload::Disk);
    });
}

#[test]
fn adapters_on_quantised_experts_and_with_dropout_give_one_ranks_gradients() {
    on_ranks(&[3], |world, _| {
        for (name, quantize, lora) in [
            ("qwen3-moe", "nf4", json!({ "rank": 8, "target_parameters": ["experts"] })),
            ("mxfp4", "none", json!({ "rank": 8, "target_parameters": [], "dropout": 0.2 })),
        ] {
            let keys =
                dotted(json!({ "model": { "path": fixture(name), "quantize": quantize }, "lora": lora }));
            let recipe = Recipe::default().with(&keys).unwrap();
            let base = ModelSource::base(&recipe.model, 0, &Pins::default(), &Silent).unwrap();
            assert_as_on_one_rank(
                world,
                &base.for_training(&recipe, &Default::default()).unwrap(),
                Offload::Cpu,
            );
        }
    });
}

#[test]
fn a_loss_that_fails_on_one_rank_adds_no_gradient_and_keeps_the_ranks_in_step() {
    on_ranks(&[4], |world, _| {
        let mut engine = engine(world, Precision::Fp32, false);
        let groups = [2, 4, 4];
        set_up(&mut engine, groups, true);
        let [.., rows] = hard_passes();
        let gradients = [true, false].map(|has_failing_rows| {
            let mut model = engine.add_trainable(&source("mixtral"), &placement(groups)).unwrap();
            let pack = pack_of_own_group(&engine, &rows[..1 + usize::from(has_failing_rows)]);
            let outcome = engine.forward_backward(&mut model, &pack, |logprobs| match world.rank() {
                0 => loss(logprobs),
                _ => Err(Error::Input("no loss".into())),
            });
            assert_eq!(outcome.is_err(), has_failing_rows && world.rank() == 2);
            whole_gradients(&engine, &model)
        });
        assert!(engine.is_in_sync());
        for ((_, with_failure), (_, without)) in gradients[0].iter().zip(&gradients[1]) {
            assert!(with_failure.allclose(without, 1e-4, 1e-6, false));
        }
    });
}

#[test]
fn ranks_that_own_a_part_of_the_experts_sample_what_one_rank_does() {
    on_ranks(&[3], |world, _| {
        let mut engine = engine(world, Precision::Fp32, false);
        let sampler = TokenSampler { temperature: 1.0, ..TokenSampler::GREEDY };
        let sampling = Sampling { max_tokens: 9, sampler, batch_size: 2, micro_tokens: 16 };
        // Rank 0 has several batches to sample, rank 1 one prompt, and rank 2 nothing.
        let tokens: Vec<Vec<u32>> =
            (0..[5, 1, 0][world.rank()]).map(|index| (4..9 + 3 * index).collect()).collect();
        let prompts: Vec<_> = (0..).zip(&tokens).map(|(seed, tokens)| Prompt { tokens, seed }).collect();
        for name in ["qwen3_5-moe", "gpt-oss", "deepseek-v3"] {
            let [together, alone] = [3, 1].map(|expert_ranks| {
                let mut model = engine.add_frozen(&source(name), &placement([1, expert_ranks, 3])).unwrap();
                let gathered = engine.gather(&mut model, sampling.size(&prompts)).unwrap();
                let has_stopped = Rc::new(|tokens: &[u32]| tokens[tokens.len() - 1].is_multiple_of(7));
                let mut batch = ContinuousBatch::new(gathered, &sampling, has_stopped).unwrap();
                let completions = batch.complete(&prompts).unwrap();
                batch.serve_other_ranks(None).unwrap();
                (
                    Vec::from_iter(completions.into_iter().map(|own| own.tokens)),
                    model.counters().gathered_bytes,
                )
            });
            assert_eq!(together.0, alone.0, "{name}");
            assert!(together.1 < alone.1);
        }
    });
}
