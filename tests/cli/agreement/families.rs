//! Each family through the commands, and what only experts and encoder-decoders have.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::project::*;

/// Scores the rows with the model that `options` name, for `assert_scored_as_by_transformers`.
fn score(project: &Project, name: &str, options: &str) -> String {
    project.write(&format!("{name}.rows"), project.run(&format!("data {options} --json")).stdout);
    project.run(&format!("logprobs {options} --output {name}.jsonl"));
    name.into()
}

fn assert_scored_as_by_transformers(project: &Project, exports: &[String]) {
    let errors: BTreeMap<String, f64> =
        serde_json::from_str(&project.python("tests/score_exports.py", exports)).unwrap();
    assert!(errors.len() == exports.len() && errors.values().all(|error| *error < 1e-3), "{errors:?}");
}

/// Trains each family in full, with a stop on two ranks and a resume on one, and then with LoRA under these options.
fn assert_resumes_and_exports_load(families: &[&str], lora: &str) {
    let project = Project::new();
    let mut exports = Vec::new();
    for family in families {
        let base = format!("model.path=fixtures/{family}");
        let train = format!("dpo {base} train.max_steps=2");
        project.run(&format!(
            "{train} --overwrite --ranks 2 train.save_every=1 optimizer.offload=disk train.offload_activations=disk"
        ));
        assert_close(&project.metric("run", "loss")[..1], &[2_f64.ln()], 1e-6);
        project.run(&format!("export run --output {family}"));
        assert_eq!(project.distance(family, "run/model"), 0.0);
        exports.push(score(&project, family, &format!("model.path={family}")));

        let losses = project.metric("run", "loss");
        assert!((losses[1] - losses[0]).abs() > 1e-4, "{family} has learned nothing");
        for later in ["run/checkpoints/step-2", "run/model"] {
            std::fs::remove_dir_all(project.path(later)).unwrap();
        }
        assert!(project.run(&train).stderr.contains("step-1"), "{family} has not resumed");
        assert_close(&project.metric("run", "loss"), &losses, 1e-4);
        assert!(project.distance(family, "run/model") < 1e-2, "{family}");

        let adapter = format!("{family}-lora");
        project.run(&format!("{train} --overwrite lora.rank=3 model.offload=disk {lora}"));
        project.run(&format!("export run --output {adapter}"));
        exports.push(score(&project, &adapter, &format!("{base} model.adapter={adapter}")));
    }
    assert_scored_as_by_transformers(&project, &exports);
}

#[test]
fn dense_families_resume_and_transformers_and_peft_load_their_exports() {
    let like_llama = ["qwen2", "qwen3", "mistral", "ministral", "ministral3", "phi3", "smollm3", "granite"];
    assert_resumes_and_exports_load(&like_llama, "");
    assert_resumes_and_exports_load(
        &[
            "olmo2",
            "olmo3-older",
            "gemma2",
            "gemma3",
            "gemma4",
            "qwen3_5",
            "lfm2-older",
            "lfm3",
            "qwen4",
            "t5",
            "flan-t5",
        ],
        "",
    );
}

#[test]
fn mixtures_resume_and_peft_loads_lora_on_their_experts() {
    let families = [
        "mixtral",
        "qwen2-moe",
        "qwen3-moe",
        "qwen3-next",
        "qwen3_5-moe",
        "gemma4-moe-older",
        "gpt-oss",
        "deepseek-v3",
        "glm4-moe",
        "glm4-moe-lite",
        "lfm2-moe",
        "qwen4-moe",
        "nemotron-h",
        "nemotron-h-older",
    ];
    assert_resumes_and_exports_load(&families, "lora.target_parameters=experts");
}

#[test]
fn multimodal_checkpoints_resume_and_their_exports_load_under_the_original_class() {
    let families = [
        "gemma3-vision",
        "gemma4-vision",
        "gemma4-unified",
        "mistral3-vision",
        "muse-glimmer",
        "qwen3_5-vision",
        "qwen3_5-moe-vision",
        "qwen4-vision",
        "qwen4-moe-vision",
    ];
    assert_resumes_and_exports_load(&families, "");
}

#[test]
fn a_merge_of_lora_on_experts_scores_as_the_adapter_does() {
    let project = Project::new();
    let mut exports = Vec::new();
    for (family, options) in [
        ("gpt-oss", "lora.target_parameters=experts"),
        ("qwen3_5-moe-vision", "lora.target_parameters=experts.gate_up_proj train.last_layers=2"),
        ("deepseek-v3", "lora.target_parameters=experts.down_proj lora.targets=[]"),
    ] {
        let base = format!("model.path=fixtures/{family}");
        project.run(&format!("sft {base} train.max_steps=2 lora.rank=2 {options} --overwrite"));
        project.run(&format!("export run --output {family}-lora"));
        project.run(&format!("export run --merge --output {family}"));
        exports.push(score(
            &project,
            &format!("{family}-lora"),
            &format!("{base} model.adapter={family}-lora"),
        ));
        exports.push(score(&project, family, &format!("model.path={family}")));
        let [adapted, merged] = [format!("{family}-lora.jsonl"), format!("{family}.jsonl")].map(|file| {
            project
                .lines(&file)
                .iter()
                .map(|row| row["ref_chosen_logps"].as_f64().unwrap())
                .collect::<Vec<_>>()
        });
        assert_close(&merged, &adapted, 1e-3);
        let weights = project.weights(&format!("{family}-lora"));
        assert!(
            weights
                .iter()
                .any(|(name, up)| name.ends_with("experts.lora_B.weight") && up.any().int64_value(&[]) == 1)
        );
    }
    assert_scored_as_by_transformers(&project, &exports);
    project.refuses("sft lora.target_parameters=experts --overwrite", &["this model has none"]);
    project.refuses(
        "sft model.path=fixtures/mixtral lora.target_parameters=experts lora.dropout=0.1 --overwrite",
        &["dropout"],
    );
}

#[test]
fn an_export_carries_towers_prediction_layers_and_processor_files_unchanged() {
    let project = Project::new();
    for (family, further, carried) in [
        ("gemma3-vision", "vision_tower.position_ids", "vision_tower"),
        ("qwen3_5-vision", "mtp.fc.weight", "visual"),
        ("deepseek-v3", "model.layers.3.eh_proj.weight", "e_score_correction_bias"),
        ("gemma4", "model.layers.5.self_attn.k_norm.weight", "layer_scalar"),
    ] {
        project.model_with(family, json!({}));
        project.write("model/preprocessor_config.json", "{ \"size\":  8 }");
        let mut base = project.weights("model");
        base.insert(further.into(), tch::Tensor::from_slice(&[3_i64, 1, 4]));
        std::fs::remove_file(project.path("model/model.safetensors")).unwrap();
        tch::Tensor::write_safetensors(&Vec::from_iter(&base), project.path("model/model.safetensors"))
            .unwrap();

        project.run("sft model.path=model train.max_steps=1 output.dtype=bf16 --overwrite");
        project.run(&format!("export run --dtype bf16 --output {family}"));
        for folder in ["run/model", family] {
            let exported = project.weights(folder);
            assert!(exported.keys().eq(base.keys()), "{family}: {:?}", exported.keys());
            let unchanged: Vec<_> =
                base.keys().filter(|name| name.contains(carried) || *name == further).collect();
            assert!(unchanged.len() > 1);
            for name in unchanged {
                assert!(
                    exported[name].kind() == base[name].kind() && exported[name].equal(&base[name]),
                    "{name}"
                );
            }
            if family.ends_with("vision") {
                let processor =
                    std::fs::read_to_string(project.path(&format!("{folder}/preprocessor_config.json")));
                assert_eq!(processor.unwrap(), "{ \"size\":  8 }");
            }
        }
    }
}

#[test]
fn an_adapter_of_a_multimodal_checkpoint_is_read_in_any_spelling_unless_it_has_trained_a_tower() {
    let project = Project::new();
    let base = "model.path=fixtures/gemma4-vision";
    project.run(&format!("sft {base} train.max_steps=2 lora.rank=2 lora.modules_to_save=['q_norm']"));
    project.copy("run/model", "adapter");
    let options = format!("{base} model.adapter=adapter");
    assert_scored_as_by_transformers(&project, &[score(&project, "adapter", &options)]);

    let original = project.weights("run/model");
    let rewrite = |prefix: &str, of_tower: f32| {
        let renamed = |name: &String| name.replace("model.language_model.", prefix);
        let mut tensors: Vec<_> =
            original.iter().map(|(name, values)| (renamed(name), values.copy())).collect();
        let tower = "base_model.model.model.vision_tower.q_proj.lora_B.weight";
        tensors.push((tower.into(), tch::Tensor::from_slice(&[0.0, of_tower])));
        tch::Tensor::write_safetensors(&tensors, project.path("adapter/adapter_model.safetensors")).unwrap();
    };
    for (name, prefix) in [("text", "model."), ("older", "language_model.model.")] {
        rewrite(prefix, 0.0);
        score(&project, name, &options);
        assert_eq!(project.lines(&format!("{name}.jsonl")), project.lines("adapter.jsonl"));
    }
    rewrite("model.language_model.", 0.5);
    project.refuses(
        &format!("logprobs {options} --output none.jsonl"),
        &["vision_tower", "outside the language model"],
    );
}

#[test]
fn a_full_fine_tune_needs_its_base_only_for_tensors_that_it_carries() {
    let project = Project::new();
    project.model_with("qwen3_5", json!({}));
    project.run("sft model.path=model train.max_steps=1");
    std::fs::remove_dir_all(project.path("model")).unwrap();
    project.run("export run --output text");
    assert_eq!(project.distance("text", "run/model"), 0.0);

    // Mistral 3's outer config says that the head is tied even where the files have one of its own.
    project.model_with("mistral3-vision", json!({ "tie_word_embeddings": true }));
    project.run("sft model.path=model train.max_steps=1 --overwrite");
    assert_eq!(project.json("run/model/config.json")["tie_word_embeddings"], false);
    project.run("sft model.path=run/model train.init_from=run train.max_steps=1 output.dir=later");
    std::fs::rename(project.path("model"), project.path("moved")).unwrap();
    project.refuses("export run --output whole", &["--base"]);
    project.run("export run --output whole --base moved");
    assert_eq!(project.distance("whole", "run/model"), 0.0);
}

#[test]
fn a_quantised_checkpoint_trains_as_its_dequantised_form_and_exports_plain_weights() {
    let project = Project::new();
    let mut exports = Vec::new();
    for (name, format) in
        [("fp8", "FP8"), ("fp8-per-tensor", "FP8"), ("mxfp4", "MXFP4"), ("nf4-nested", "NF4")]
    {
        let train = "sft train.max_steps=1 --overwrite";
        let said = project.run(&format!("{train} model.path=fixtures/{name} --ranks 2")).stderr;
        assert!(
            said.contains(&format!("stored in {format}")) && said.contains("unquantised weights"),
            "{said}"
        );
        project.run(&format!("{train} model.path=fixtures/{name}-dequantized output.dir=plain --ranks 2"));
        project.run(&format!("export run --output {name}"));
        assert_eq!(project.distance(name, "plain/model"), 0.0);
        exports.push(score(&project, name, &format!("model.path={name}")));
    }
    assert_scored_as_by_transformers(&project, &exports);
}

#[test]
fn frozen_mxfp4_and_fp8_weights_keep_their_size_and_give_the_results_of_their_dequantised_form() {
    let project = Project::new();
    for name in ["mxfp4", "fp8-aligned"] {
        let of_model = |model: &str| {
            let line = format!(
                "dpo model.path=fixtures/{model} train.max_steps=2 lora.target_parameters=experts model.persist_below=0 --ranks 3"
            );
            let said = project.run(&format!("{line} output.dir={model}")).stderr;
            project.run(&format!("export {model} --merge --output {model}-merged"));
            let plan: Value =
                serde_json::from_str(&project.run(&line.replace("dpo", "plan --json")).stdout).unwrap();
            let places = plan["models"]["policy"]["shards"].as_object().unwrap().values();
            (said, places.map(|bytes| bytes.as_f64().unwrap()).sum::<f64>())
        };
        let plain = format!("{name}-dequantized");
        let ((said, bytes), (_, plain_bytes)) = (of_model(name), of_model(&plain));
        assert!(
            said.contains("stays so in memory") && bytes < plain_bytes * 0.7,
            "{bytes} of {plain_bytes}: {said}"
        );
        assert_close(&project.metric(name, "grad_norm"), &project.metric(&plain, "grad_norm"), 1e-5);
        assert!(project.distance(&format!("{name}-merged"), &format!("{plain}-merged")) < 1e-3);
    }
}

#[test]
fn qwen4s_last_layer_is_trained_with_its_ngram_embedding_and_without_its_indexer() {
    let project = Project::new();
    let line =
        "sft model.path=fixtures/qwen4-moe train.max_steps=2 train.last_layers=1 optimizer.weight_decay=0.1";
    project.run(line);
    let (before, after) = (project.weights("fixtures/qwen4-moe"), project.weights("run/model"));
    let has_changed = |name: &str| !before[name].allclose(&after[name], 0.0, 0.0, false);
    assert!(has_changed("model.layers.2.ple.key_proj.weight"));
    assert!(!has_changed("model.layers.0.ple.key_proj.weight"));

    let line = "sft model.path=fixtures/qwen4-moe --overwrite";
    project.refuses(&format!("{line} lora.targets=index_qk_proj"), &["nothing to train"]);
    let trained = |options: &str| {
        project.run(&format!("{line} train.max_steps=1 lora.targets=q_proj {options}"));
        project.json("run/run.json")["models"]["policy"]["trained_parameters"].clone()
    };
    assert_eq!(trained(r#"lora.modules_to_save=["indexer"]"#), trained(""));
}

#[test]
fn a_quantised_model_is_planned_before_its_weights_have_been_fetched() {
    let project = Project::new();
    project.model_with("mxfp4", json!({}));
    project.write("model/model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    let planned = |model: &str| project.run(&format!("plan --json lora.rank=2 model.path={model}")).stdout;
    let shards =
        |model| serde_json::from_str::<Value>(&planned(model)).unwrap()["models"]["policy"]["shards"].take();
    assert_eq!(shards("model"), shards("fixtures/mxfp4"));
}

#[test]
fn a_missing_shard_of_the_ngram_table_and_lora_on_mambas_output_are_refused() {
    let project = Project::new();
    project.model_with("qwen4-moe", json!({}));
    let mut weights = project.weights("fixtures/qwen4-moe");
    assert!(weights.remove("model.layers.2.ple.ple_embedding.ngram_embedding.shard_2.weight").is_some());
    std::fs::remove_file(project.path("model/model.safetensors")).unwrap();
    tch::Tensor::write_safetensors(&Vec::from_iter(&weights), project.path("model/model.safetensors"))
        .unwrap();
    project.refuses("sft model.path=model", &["n-gram table", "layers.2", "shard"]);
    project.refuses(
        "sft model.path=fixtures/nemotron-h lora.targets=out_proj --overwrite",
        &["out_proj", "PEFT"],
    );
}

#[test]
fn the_plan_counts_the_parameters_of_each_default_config() {
    let project = Project::new();
    for (family, count) in project.json("fixtures/default-configs.json").as_object().unwrap() {
        let line = format!(
            "plan --json --for sft --device-memory 100TB model.path=fixtures/default-configs/{family}"
        );
        let plan: Value = serde_json::from_str(&project.run(&line).stdout).unwrap();
        assert_eq!(&plan["models"]["policy"]["parameters"], count, "{family}");
    }
}

#[test]
fn a_multimodal_checkpoint_becomes_a_reward_model_only_where_transformers_has_a_class() {
    let project = Project::new();
    project.run("reward model.path=fixtures/qwen3_5-vision train.max_steps=1");
    assert_eq!(
        project.json("run/model/config.json")["architectures"],
        json!(["Qwen3_5ForSequenceClassification"])
    );
    project.refuses("reward model.path=fixtures/gemma4-vision --overwrite", &["cannot be a reward model"]);
}

fn assert_same_on_any_ranks(project: &Project, line: &str) {
    project.run(line);
    project.run(&format!("{line} output.dir=split --ranks 3 train.micro_tokens=50 train.recompute=true"));
    for name in ["loss", "grad_norm"] {
        assert_close(&project.metric("split", name), &project.metric("run", name), 1e-4);
    }
}

#[test]
fn the_balancing_loss_adds_to_the_objective_on_any_ranks_and_experts_can_be_quantised() {
    let project = Project::new();
    let line = "dpo model.path=fixtures/mixtral train.max_steps=2 train.router_aux_loss=0.5";
    assert_same_on_any_ranks(&project, line);
    let balancing = project.metric("run", "aux_loss")[0];
    // Two experts for each token make it 2 when all is even.
    assert!((2.0..3.0).contains(&balancing));
    assert_close(&project.metric("run", "loss")[..1], &[2_f64.ln() + 0.5 * balancing], 1e-6);
    project.run(&format!("{line} --overwrite lora.rank=2 model.quantize=nf4 --ranks 2"));
    assert!((1e-5..0.1).contains(&(project.metric("run", "aux_loss")[0] - balancing).abs()));
    project.refuses("dpo train.router_aux_loss=0.5", &["no mixture of experts"]);
}

#[test]
fn t5s_dropout_is_the_same_on_any_ranks_and_can_be_turned_off() {
    let project = Project::new();
    let line = "sft model.path=fixtures/t5 train.max_steps=2 lora.dropout=0.2";
    assert_same_on_any_ranks(&project, line);
    project.run(&format!("{line} output.dir=plain train.dropout=false"));
    assert!((project.metric("plain", "loss")[0] - project.metric("run", "loss")[0]).abs() > 1e-4);
}

#[test]
fn translations_become_sources_and_targets_that_are_cut_apart() {
    let project = Project::new();
    let tokens = |options: &str| -> Value {
        serde_json::from_str(&project.run(&format!("data model.path=fixtures/t5 --json {options}")).stdout)
            .unwrap()
    };
    project.write("plain.csv", "source,target\nGerman:^^^^,@@@@@@\n");
    project.write(
        "nested.jsonl",
        json!({ "translation": { "de": "@@@@@@", "en": "^^^^", "fr": "" } }).to_string(),
    );
    project.write("nested.csv", "id,translation\n1,\"{'en': '^^^^', 'de': '@@@@@@'}\"\n");
    let plain = tokens("data.train=plain.csv");
    for file in ["nested.jsonl", "nested.csv"] {
        assert_eq!(
            tokens(&format!("data.train={file} data.languages=['en','de'] data.source_prefix=German:")),
            plain
        );
    }
    let cut = tokens("data.train=plain.csv data.max_length=4");
    for part in ["prompt_ids", "completion_ids"] {
        let whole = plain[part].as_array().unwrap();
        assert_eq!(cut[part], json!([whole[0], whole[1], whole[2], 2]));
    }
    project.refuses("data data.train=nested.jsonl", &["data.languages"]);
    project.refuses("data data.train=nested.jsonl data.languages=['en','ro']", &["line 1", "`ro`"]);
    project.refuses("dpo model.path=fixtures/t5 reference.path=fixtures/tied", &["encoder"]);
}

#[test]
fn lfm3s_attention_gate_is_read_and_exported_under_either_name() {
    let project = Project::new();
    let published = project.weights("fixtures/lfm3");
    assert!(published.keys().any(|name| name.contains("self_attn.gate_proj")));
    let renamed: Vec<_> = published
        .iter()
        .map(|(name, values)| (name.replace("self_attn.gate_proj", "self_attn.g_proj"), values))
        .collect();
    project.model_with("lfm3", json!({}));
    tch::Tensor::write_safetensors(&renamed, project.path("model/model.safetensors")).unwrap();
    for model in ["fixtures/lfm3", "model"] {
        project.run(&format!("sft model.path={model} train.max_steps=1 optimizer.lr=0 --overwrite"));
        assert_eq!(project.distance("run/model", model), 0.0);
    }
}

#[test]
fn pickled_weights_get_a_way_to_convert_them() {
    let project = Project::new();
    project.model_with("tied", json!({}));
    std::fs::rename(project.path("model/model.safetensors"), project.path("model/pytorch_model.bin"))
        .unwrap();
    project.refuses("dpo model.path=model", &["pytorch_model.bin", "save_pretrained"]);
}
