//! `zrl score`, and the way from prompts through it to DPO.

use serde_json::{Value, json};

use crate::project::*;

fn column(project: &Project, file: &str, name: &str) -> Vec<Value> {
    project.lines(file).iter().map(|line| line[name].clone()).collect()
}

fn rewards(project: &Project, file: &str) -> Vec<f64> {
    column(project, file, "reward").iter().map(|reward| reward.as_f64().unwrap()).collect()
}

#[test]
fn rules_grade_a_file_without_any_model_and_pair_each_prompts_best_with_its_worst() {
    let project = Project::on(TestDevice::Cpu);
    project.write("recipe.toml", "[data]\ntrain = 'rows.csv'\n[grpo]\nrewards = [{ kind = 'number' }, { kind = 'regex', pattern = '!', weight = 0.5 }]");
    project.write(
        "rows.csv",
        "question,response,answer\n2+2?,It is 4.,4\n1+1?,2,2\n2+2?,,4\n1+1?,Two: 2,2\n2+2?,4!,4\n2+2?,5,4\n",
    );
    project
        .start("score --output scored.jsonl")
        .ends_with(0, &["0.8125 over 2 prompts", "error of 0.1875", "1 of them, from row 2"]);
    assert_eq!(rewards(&project, "scored.jsonl"), [1.0, 1.0, 0.0, 1.0, 1.5, 0.0]);
    assert_eq!(
        project.lines("scored.jsonl")[4],
        json!({ "question": "2+2?", "response": "4!", "answer": "4", "reward": 1.5, "rewards": { "number": 1.0, "regex": 1.0 } })
    );

    project
        .start("score --pairs --output pairs.jsonl model.path=nowhere/at-all --ranks 2")
        .ends_with(0, &["1 of 2 prompts give no pair"]);
    assert_eq!(
        project.lines("pairs.jsonl"),
        [
            json!({ "answer": "4", "prompt": "2+2?", "chosen": "4!", "rejected": "5", "chosen_reward": 1.5, "rejected_reward": 0.0 })
        ]
    );

    let turns = json!([{ "role": "user", "content": "2+2?" }, { "role": "assistant", "content": "5!" }]);
    project.write("chat.jsonl", json!({ "messages": turns, "answer": 4 }).to_string());
    project.run("score --output chat-scored.jsonl data.train=chat.jsonl");
    assert_eq!(rewards(&project, "chat-scored.jsonl"), [0.5]);

    project.write("bare.jsonl", json!({ "messages": turns }).to_string());
    for (options, words) in [
        ("data.train=bare.jsonl", "has no `answer`"),
        ("data.train=chat.jsonl --pairs", "there is no pair"),
        ("data.train=fixtures/pairs.csv", "data.columns.completion"),
        ("data.train=scored.jsonl", "one of the files to be read"),
        ("grpo.rewards=[{kind='length',target=3}]", "Set model.path"),
        ("grpo.rewards=[{kind='model'}]", "reward_model.path names no reward model"),
        ("grpo.rewards=[] model.path=fixtures/tied", "model.path names no reward model"),
    ] {
        project.refuses(&format!("score --output scored.jsonl {options}"), &[words]);
    }
    assert_eq!(project.lines("scored.jsonl").len(), 6);
}

#[test]
fn a_file_gets_the_rewards_that_grpo_gave_its_samples() {
    let project = Project::new();
    let with_model = "reward_model.path=fixtures/judge generation.max_tokens=9 \
        grpo.rewards=[{kind='model',weight=0.3},{kind='length',target=5},{kind='overlong',soft_punish_cache=3}]";
    project.run(&format!(
        "grpo {with_model} train.batch_size=2 train.max_steps=1 grpo.samples=4 generation.stop=['e','t']"
    ));
    project.run(&format!("score {with_model} data.train=run/samples.jsonl --output all.jsonl --ranks 3"));
    assert_close(&rewards(&project, "all.jsonl"), &rewards(&project, "run/samples.jsonl"), 1e-5);

    project.run("score model.path=fixtures/judge data.train=run/samples.jsonl --output judged.jsonl");
    let of_model = column(&project, "run/samples.jsonl", "rewards")
        .into_iter()
        .map(|own| own["model"].as_f64().unwrap());
    assert_close(&rewards(&project, "judged.jsonl"), &of_model.collect::<Vec<_>>(), 1e-5);
}

#[test]
fn pairs_of_generated_samples_reach_dpo_with_the_prompts_that_they_were_sampled_for() {
    let project = Project::on(TestDevice::Cpu);
    project.write(
        "prompts.csv",
        "system,instruction,input,output\nBe brief.,Add these.,1 and 2,3\n,Name a colour.,,red\n",
    );
    project
        .run("generate fixtures/tied --input prompts.csv --samples 6 --max-tokens 12 --output samples.jsonl");
    project.run("score model.path=fixtures/judge data.train=samples.jsonl --pairs --output pairs.jsonl");
    let [sampled_for, trained_on] = ["--for grpo data.train=prompts.csv", "--for dpo data.train=pairs.jsonl"]
        .map(|options| {
            let printed = project.run(&format!("data --json {options}")).stdout;
            printed
                .lines()
                .map(|line| serde_json::from_str::<Value>(line).unwrap()["prompt_ids"].clone())
                .collect::<Vec<_>>()
        });
    assert!(sampled_for.len() == 2 && sampled_for == trained_on);
    project.run("dpo data.train=pairs.jsonl");
}
