//! Each mistake gets one message and status 2, before anything is written.

use std::fs;

use serde_json::json;

use crate::project::*;

#[test]
fn mistakes_in_the_recipe_and_the_data_are_named() {
    let project = Project::new();
    project.write("two.csv", "prompt,chosen\na,b\n");
    let cases: [(_, &[_]); _] = [
        ("dpo data.train=nowhere.csv --ranks 3", &["no file nowhere.csv"]),
        ("dpo data.train=two.csv --ranks 2", &["rejected", "`prompt`, `chosen`"]),
        ("dpo train.batchsize=2", &["`train.batchsize`", "`train.batch_size`"]),
        ("dpo train.lr=1", &["`optimizer.lr`"]),
        ("dpo train.batch_size=0", &["train.batch_size must"]),
        ("dpo optimizer.schedule=steps", &["optimizer.schedule", "`cosine`"]),
        ("dpo train.device=cuda", &["no GPU"]),
        ("dpo train.keep_best=accuracy data.eval=0.2", &["eval_rewards/accuracies"]),
        ("dpo model.path=./nowhere", &["no folder ./nowhere"]),
        ("dpo reference.path=fixtures/llama-class", &["another vocabulary"]),
        ("eval", &["data.eval"]),
        ("logprobs --output scores.txt", &[".parquet"]),
        ("logprobs data.train=two.csv --output two.csv", &["files to be read"]),
    ];
    for (line, words) in cases {
        project.refuses(line, words);
    }
    assert!(!project.path("run/run.json").exists());
    project.write("recipe.toml", "[model]\npath = \"a\"\n[data]\ntrain = \"C:\\data\\a.csv\"\n");
    project.refuses("dpo", &["recipe.toml, line 4", "single quotes"]);
}

#[test]
fn a_recipe_saved_on_windows_works() {
    let project = Project::new();
    let clean = project.run("data --json").stdout;
    let recipe = fs::read_to_string(project.path("recipe.toml")).unwrap().replace('\n', "\r\n");
    let recipe = recipe
        .replace("\"fixtures/pairs.csv\"", "'fixtures\\pairs.csv'")
        .replace("fixtures/tied", "fixtures\\\\tied");
    project.write(
        "recipe.toml",
        format!("\u{feff}{recipe}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    );
    assert_eq!(project.run("data --json").stdout, clean);
    project.write("recipe.toml", recipe.replace("'fixtures\\pairs.csv'", "\"fixtures\\train.csv\""));
    project.refuses("data", &["data.train", "backslash"]);
}

#[test]
fn config_features_that_are_not_implemented_are_refused_by_name() {
    let project = Project::new();
    for (changes, name) in [
        (json!({ "model_type": "mamba" }), "mamba"),
        (json!({ "model_type": "olmo4", "architectures": [] }), "nearest that it reads is olmo"),
        (json!({ "model_type": "aquila" }), "nearest that it reads is llama"),
        (json!({ "hidden_act": "mish" }), "hidden_act"),
        (json!({ "rope_parameters": { "rope_type": "dynamic" } }), "dynamic"),
        (json!({ "quantization_config": { "bits": 4 } }), "quantization_config"),
        (json!({ "attention_dropout": 0.1 }), "attention_dropout"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (json!({ "num_attention_heads": 0 }), "num_attention_heads"),
        (json!({ "intermediate_size": 50 }), "gate_proj"),
        (json!({ "attention_bias": false }), "proj.bias"),
        (json!({ "tie_word_embeddings": true }), "tie_word_embeddings"),
    ] {
        project.model_with("untied", changes);
        project.refuses("sft model.path=model", &[name]);
    }
}

#[test]
fn damaged_model_files_are_named() {
    let project = Project::new();
    let weights = fs::read(project.path("fixtures/tied/model.safetensors")).unwrap();
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n";
    let cases: [(_, &[u8], _); _] = [
        ("model.safetensors", &weights[..weights.len() - 1], "truncated"),
        ("model.safetensors", &weights[..20], "truncated"),
        ("model.safetensors", pointer, "Git LFS"),
        ("tokenizer.json", pointer, "Git LFS"),
        ("config.json", b"{", "cannot read"),
    ];
    for (file, content, cause) in cases {
        project.model_with("tied", json!({}));
        project.write(&format!("model/{file}"), content);
        project.refuses("dpo model.path=model --ranks 2", &[file, cause]);
    }
}
