//! GRPO's correction for the sampler, against TRL's correction for vLLM.

use super::online::{RULES, grpo};
use crate::project::*;

const LIMITED: &str = "sampling/frac_modified_importance_sampling_ratio";

#[test]
fn each_correction_gives_trls_loss_and_weights_under_filters_and_a_penalty() {
    let project = Project::new();
    // A penalty below 1 favours the tokens that have come, so that some others get a weight above the limit. The KL term
    // keeps groups with equal rewards in the metrics, as they are in TRL's.
    let penalty = "generation.repetition_penalty=0.35 grpo.beta=0.1 reference.path=fixtures/other";
    let runs = [
        ("top-k", "generation.top_k=20 generation.temperature=0.8".to_owned()),
        (
            "top-p",
            "generation.top_p=0.3 generation.min_p=0.2 grpo.iterations=2 grpo.beta=0.1 reference.path=fixtures/other".into(),
        ),
        ("truncate", penalty.into()),
        ("mask", format!("{penalty} grpo.sampler_correction=mask")),
        ("none", "generation.top_k=20 generation.temperature=0.8 grpo.sampler_correction=none".into()),
    ];
    for (name, options) in &runs {
        project.run(&grpo(
            RULES,
            &format!("{options} optimizer.epsilon=1e-4 output.dir={name} --ranks 2 train.micro_tokens=40"),
        ));
    }
    project.python("tests/replay_grpo.py", runs.iter().map(|(name, _)| name));

    for (run, _) in runs {
        let trl = project.json(&format!("{run}/trl.json"));
        let metrics: &[&str] = match run {
            "none" => &["loss", "grad_norm"],
            "top-p" => &["loss", "kl", LIMITED],
            _ => &["loss", "grad_norm", LIMITED, "sampling/importance_sampling_ratio/mean"],
        };
        for metric in metrics {
            let theirs: Vec<_> =
                trl.as_array().unwrap().iter().map(|step| step[metric].as_f64().unwrap()).collect();
            println!("{run}: {metric}");
            assert_close(&project.metric(run, metric), &theirs, 2e-4);
        }
        assert!(project.distance(&format!("{run}/model"), &format!("{run}/trl.safetensors")) < 5e-4, "{run}");
    }
    assert!(project.metric("mask", LIMITED).iter().any(|&share| share > 0.0 && share < 1.0));
    for (one, other) in [("top-k", "none"), ("truncate", "mask")] {
        assert!(project.distance(&format!("{one}/model"), &format!("{other}/model")) > 2e-3, "{one}");
    }
}

#[test]
fn the_trainer_scores_what_was_sampled_in_each_layout_of_a_pack() {
    let project = Project::new();
    for family in ["t5", "phi3", "gemma2"] {
        let options = format!("model.path=fixtures/{family} generation.top_k=5 output.dir={family}");
        project.run(&grpo(RULES, &format!("{options} grpo.beta=0.1")));
        let gaps = project.metric(family, "sampling/sampling_logp_difference/max");
        assert!(gaps.len() == 3 && gaps.iter().all(|&gap| gap < 1e-3), "{family}: {gaps:?}");
    }
}
