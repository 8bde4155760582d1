//! What a run shows of itself: its log, TensorBoard's events, the report and the model card.

use std::collections::BTreeMap;
use std::fs;

use crate::project::*;

#[test]
fn tensorboard_reads_each_step_once_after_a_resume_and_only_the_new_run_after_an_overwrite() {
    let project = Project::new();
    let line = "dpo data.eval=0.2 train.epochs=2 train.eval_every=2 train.save_every=3 --ranks 2";
    let assert_shows_metrics = || {
        let scalars: BTreeMap<String, Vec<(u64, f64)>> =
            serde_json::from_str(&project.python("tests/read_events.py", ["run/tensorboard"])).unwrap();
        for (tag, name) in
            [("train/loss", "loss"), ("train/rewards/margins", "rewards/margins"), ("eval/loss", "eval_loss")]
        {
            let (steps, values): (Vec<_>, Vec<_>) = scalars[tag].iter().copied().unzip();
            let lines = project.lines("run/metrics.jsonl").into_iter().filter(|line| line[name].is_number());
            assert!(lines.map(|line| line["step"].as_u64().unwrap()).eq(steps), "{tag}");
            assert_close(&values, &project.metric("run", name), 1e-6);
        }
    };
    project.run(line);
    for path in ["run/model", "run/checkpoints/step-6"] {
        fs::remove_dir_all(project.path(path)).unwrap();
    }
    let log = project.start(line).ends_with(0, &["resuming after step 3"]).stderr;
    assert!(!log.contains(['\r', '\u{1b}']) && log.contains("training 6/6 loss"), "{log}");
    assert_shows_metrics();
    project.run(&format!("{line} train.max_steps=2 --overwrite"));
    assert_eq!(project.names("run/tensorboard").len(), 1);
    assert_shows_metrics();
}

#[test]
fn the_report_overlays_runs_lists_the_worst_pair_first_and_keeps_text_as_text() {
    let project = Project::new();
    let markup = "<script>alert(1)</script><img src=x>";
    let rows = (0..4).map(|row| format!("{markup}{row},good {row},{}\n", "bad ".repeat(row + 1)));
    project.write("held.csv", format!("prompt,chosen,rejected\n{}", rows.collect::<String>()));
    project.run("dpo data.eval=held.csv");
    project.run("sft output.dir=<b>plain train.max_steps=1");
    let page = project.run("report run <b>plain --output -").stdout;
    assert!(["<script", "<img", "<b>", "href", "url("].iter().all(|text| !page.contains(text)), "{page}");
    assert_eq!(page.matches("&lt;script&gt;alert(1)").count(), 4);
    let loss = page.split_once("<figcaption>Loss").unwrap().1.split_once("</figure>").unwrap().0;
    assert_eq!([loss.matches("<polyline").count(), loss.matches("run-1").count()], [3, 1]);
    assert!(
        ["Reward margin", "Accuracy", "Rows per second", "reference "]
            .iter()
            .all(|words| page.contains(words))
    );

    let hardest = project.json("run/hardest.json");
    let margins: Vec<_> =
        hardest["pairs"].as_array().unwrap().iter().map(|pair| pair["margin"].as_f64().unwrap()).collect();
    assert!(margins.is_sorted());
    assert_close(&[margins.iter().sum::<f64>() / 4.0], &project.metric("run", "eval_rewards/margins"), 1e-6);
    assert!(
        hardest["pairs"]
            .as_array()
            .unwrap()
            .iter()
            .all(|pair| pair["chosen"].as_str().unwrap().contains(&format!("good {}", pair["row"])))
    );

    (0..2).for_each(|_| drop(project.run("report run <b>plain")));
    assert_eq!(fs::read_to_string(project.path("report.html")).unwrap(), page);
    project.refuses("report run --output held.csv", &["exists already"]);
    project.write("run/hardest.json", "");
    assert!(project.run("report run").stderr.contains("warning: cannot read run/hardest.json"));
    project.refuses("report fixtures", &["not a run's folder"]);
}

#[test]
fn every_export_has_a_card_with_its_base_its_objective_and_a_recipe_without_places() {
    let project = Project::new();
    let data = project.path("fixtures/pairs.csv");
    project.run(&format!("dpo dpo.loss=ipo lora.rank=2 train.max_steps=1 data.train={}", data.display()));
    project.run("export run --output saved");
    project.write("run/checkpoints/step-1/README.md", "my notes");
    project.run("export run --output annotated");
    project.run("export run/model --merge --output merged");
    let [card, saved, merged] = ["run/model", "saved", "merged"]
        .map(|folder| fs::read_to_string(project.path(folder).join("README.md")).unwrap());
    assert!(
        card == saved
            && card.replace("peft", "transformers") == merged
            && card.contains("`fixtures/tied`")
            && card.contains("the loss ipo"),
        "{card}"
    );
    project.write("run/model/README.md", card.replace("Objective", "What I did"));
    project.refuses("dpo --overwrite", &["README.md is in the way"]);
    let recipe: toml::Table = card.split("````").nth(1).unwrap().trim_start_matches("toml").parse().unwrap();
    assert_eq!(
        serde_json::json!([&recipe["data"]["train"], &recipe["lora"]["rank"]]),
        serde_json::json!(["pairs.csv", 2])
    );
}
