//! `zrl distill`.

use serde_json::{Value, json};

use crate::project::*;

// With Adam's usual epsilon, a gradient that is only rounding noise would move its weight by much of the learning rate.
const DISTILL: &str = "distill optimizer.epsilon=1e-5 \
    teacher.path=fixtures/other data.shuffle=false train.batch_size=3 train.max_steps=2 \
    optimizer.schedule=constant generation.max_tokens=9 generation.stop=['e','t','s','a']";

#[test]
fn each_loss_gives_the_losses_and_the_weights_of_trl_or_of_its_formula() {
    let project = Project::new();
    let runs = [
        ("reverse", "distill.samples=2"),
        ("forward", "distill.beta=0"),
        ("mixed", "distill.beta=0.3 generation.temperature=0.7 teacher.offload=disk teacher.persist_below=0"),
        ("sampled", "distill.loss=reverse_kl generation.temperature=1.3 teacher.sharding=replicated"),
    ];
    for (name, options) in runs {
        project.run(&format!("{DISTILL} {options} output.dir={name}"));
        project.run(&format!(
            "{DISTILL} {options} output.dir={name}-split --ranks 3 train.micro_tokens=40 train.recompute=true"
        ));
    }
    project.python("tests/replay_distill.py", runs.map(|(name, _)| name));

    for (name, _) in runs {
        let peer = project.json(&format!("{name}/peer.json"));
        for run in [name.into(), format!("{name}-split")] {
            for metric in ["loss", "grad_norm"] {
                let theirs: Vec<_> =
                    peer.as_array().unwrap().iter().map(|step| step[metric].as_f64().unwrap()).collect();
                assert_close(&project.metric(&run, metric), &theirs, 1e-4);
            }
            assert!(
                project.distance(&format!("{run}/model"), &format!("{name}/peer.safetensors")) < 1e-4,
                "{run}"
            );
        }
    }
    assert_eq!(project.metric("reverse", "reverse_kl"), project.metric("reverse", "loss"));
}

#[test]
fn the_held_out_kl_falls_and_a_stopped_run_resumes_as_if_unbroken() {
    let project = Project::new();
    // Two of three ranks have no sample to train on.
    let line = format!(
        "{DISTILL} --ranks 3 train.batch_size=1 train.max_steps=4 lora.rank=4 optimizer.lr=0.01 data.eval=fixtures/pairs.csv \
         train.eval_on_start=true train.keep_best=eval_reverse_kl"
    );
    project.run(&format!("{line} output.dir=whole"));
    let kl = project.metric("whole", "eval_reverse_kl");
    assert!(kl.len() == 2 && kl[1] < kl[0], "{kl:?}");

    project.start(&format!("{line} train.max_time=1ms")).ends_with(75, &["stopped after step 1"]);
    project.run(&line);
    assert_eq!(project.history("run"), project.history("whole"));
    assert_eq!(project.distance("run/model", "whole/model"), 0.0);
}

#[test]
fn a_teacher_is_planned_and_one_that_cannot_teach_is_refused() {
    let project = Project::on(TestDevice::Cpu);
    let head_bytes = |options: &str| {
        let printed = project.run(&format!("plan teacher.path=fixtures/other {options} --json")).stdout;
        let models = &serde_json::from_str::<Value>(&printed).unwrap()["models"];
        assert!(models["teacher"]["shards"]["host_bytes"].as_u64().unwrap() > 0);
        models["policy"]["head"]["host_bytes"].as_u64().unwrap()
    };
    assert!(head_bytes("") > head_bytes("distill.loss=reverse_kl"));

    project.model_with("other", json!({ "vocab_size": 999 }));
    project.refuses(&format!("{DISTILL} teacher.path=model"), &["another vocabulary", "999 tokens"]);
    project.model_with("other", json!({}));
    let mut tokenizer = project.json("model/tokenizer.json");
    let vocabulary = &mut tokenizer["model"]["vocab"];
    [vocabulary["a"], vocabulary["b"]] = [vocabulary["b"].clone(), vocabulary["a"].clone()];
    project.write("model/tokenizer.json", tokenizer.to_string());
    for (options, words) in [
        ("teacher.path=model", "another vocabulary"),
        ("teacher.path=", "teacher.path is required"),
        ("teacher.path=fixtures/judge", "reward model"),
        ("distill.loss=reverse_kl distill.beta=0.5", "distill.beta is for"),
    ] {
        project.refuses(&format!("{DISTILL} {options}"), &[words]);
    }
}
