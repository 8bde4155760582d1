//! Generation against transformers.

use super::*;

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
            let mut generator = engine.gather(&mut model).unwrap();
            // The ranks do different amounts of work, which no collective would allow.
            for (batch_size, micro_tokens) in [(64, 1024), (3, 1), (64, 150)].into_iter().skip(world.rank()) {
                let sampling = Sampling {
                    max_tokens: 24,
                    temperature: 0.0,
                    top_p: 1.0,
                    stop: stop.clone(),
                    batch_size,
                    micro_tokens,
                };
                assert_eq!(generator.generate(&prompts, &sampling).unwrap(), answers, "{name}");
            }
            drop(generator);
            assert_eq!(model.counters().gathers as usize, model.units.len());
        }
    });
}
