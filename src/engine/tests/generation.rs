//! Generation against transformers.

use super::*;
use crate::engine::CompletionQueue;
use crate::ops::TokenSampler;

#[derive(Deserialize)]
struct Greedy {
    model: String,
    prompts: Vec<Vec<u32>>,
    stop: Vec<u32>,
    answers: Vec<Vec<u32>>,
}

#[test]
fn greedy_answers_are_transformers_in_any_batch_with_each_unit_gathered_once() {
    on_ranks(&[1, 3], |world, _| {
        let mut engine = engine(world, Precision::Fp32, false);
        for Greedy { model: name, prompts, stop, answers } in
            read_json::<Vec<Greedy>>(&fixture("greedy.json")).unwrap()
        {
            let mut model = engine.add_frozen(&source(&name), &sharded(0, 0)).unwrap();
            let prompts: Vec<_> = prompts.iter().map(|tokens| Prompt { tokens, seed: 0 }).collect();
            let has_stopped = |tokens: &[u32]| stop.contains(&tokens[tokens.len() - 1]);
            let longest = prompts.iter().map(|prompt| prompt.tokens.len()).max().unwrap();
            let settings = [(64, 1024), (3, 1), (64, 150)];
            // The ranks do different work, which no collective would allow.
            for round in world.rank()..world.rank() + settings.len() / world.size().min(settings.len()) {
                let (batch_size, micro_tokens) = settings[round % settings.len()];
                let sampling =
                    Sampling { max_tokens: 24, sampler: TokenSampler::GREEDY, batch_size, micro_tokens };
                let gathers_before = model.counters().gathers as usize;
                let gathered = engine.gather(&mut model, sampling.size(prompts.len(), longest)).unwrap();
                let mut batch = ContinuousBatch::new(gathered, &sampling, &has_stopped).unwrap();
                let completions = batch.complete(&prompts).unwrap();
                assert_eq!(
                    completions.into_iter().map(|own| own.tokens).collect::<Vec<_>>(),
                    answers,
                    "{name}"
                );
                assert!(model.counters().gathers as usize - gathers_before <= model.units.len());
            }
        }
    });
}

/// With three slots, groups of two start apart, later prefills reuse the common prefix, and the last sequences move.
#[test]
fn samples_that_wait_for_a_slot_have_the_log_probs_that_training_gives_them() {
    on_ranks(&[1], |world, _| {
        let mut engine = engine(world, Precision::Fp32, false);
        for Greedy { model: name, .. } in read_json::<Vec<Greedy>>(&fixture("greedy.json")).unwrap() {
            let mut model = engine.add_frozen(&source(&name), &sharded(0, 0)).unwrap();
            let texts = [3, 9, 1, 5].map(|own| (10..30).chain(40 + own..40 + 2 * own).collect::<Vec<u32>>());
            let prompts: Vec<_> =
                (0..8).map(|index| Prompt { tokens: &texts[index / 2], seed: index as u64 }).collect();
            let sampler = TokenSampler { temperature: 1.0, ..TokenSampler::GREEDY };
            let sampling = Sampling { max_tokens: 8, sampler, batch_size: 3, micro_tokens: 1024 };
            let gathered = engine.gather(&mut model, sampling.size(prompts.len(), 29)).unwrap();
            let has_stopped = |tokens: &[u32]| tokens[tokens.len() - 1].is_multiple_of(4);
            let mut batch = ContinuousBatch::new(gathered, &sampling, &has_stopped).unwrap();

            let mut pack = Pack::new();
            let mut sampled = Vec::new();
            for (prompt, completion) in prompts.iter().zip(batch.complete(&prompts).unwrap()) {
                pack.push(prompt.tokens, &completion.tokens).unwrap();
                sampled.extend(completion.logprobs);
            }
            let scored = engine.logprobs(&mut model, &pack).unwrap().tokens().to_device(tch::Device::Cpu);
            assert!(scored.allclose(&tch::Tensor::from_slice(&sampled), 1e-4, 1e-4, false), "{name}");
        }
    });
}
