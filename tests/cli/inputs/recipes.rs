//! The bundled recipes: `zrl init`, their plans, and their schema.

use std::fs;

use serde_json::{Value, json};

use crate::project::*;

fn llama(width: u32, intermediate_size: u32, layers: u32, tied: bool) -> Value {
    json!({
        "model_type": "llama", "vocab_size": 128_256, "hidden_size": width, "intermediate_size": intermediate_size,
        "num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": tied,
    })
}

/// The sizes of the model that a recipe is named after, and its number of parameters.
pub fn config_for(recipe: &str) -> (Value, u64) {
    let smol = json!({
        "model_type": "llama", "vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
        "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": true,
    });
    let qwen = json!({
        "model_type": "qwen2", "vocab_size": 151_936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24,
        "num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": true,
    });
    let mixtral = json!({
        "model_type": "mixtral", "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 14_336,
        "num_hidden_layers": 32, "num_attention_heads": 32,
    });
    let t5 = json!({
        "model_type": "t5", "vocab_size": 32_128, "d_model": 1024, "d_kv": 128, "d_ff": 65_536, "num_layers": 24, "num_heads": 128,
    });
    match recipe.split('-').next().unwrap() {
        "smollm2" => (smol, 134_515_008),
        "qwen2.5" => (qwen, 494_032_768),
        "llama8b" => (llama(4096, 14_336, 32, false), 8_030_261_248),
        "llama70b" => {
            let mut config = llama(8192, 28_672, 80, false);
            config["num_attention_heads"] = json!(64);
            (config, 70_553_706_496)
        }
        "mixtral" => (mixtral, 46_702_792_704),
        "t5" => (t5, 11_307_321_344),
        _ => recent_config(recipe),
    }
}

/// Does what `config_for` does, for the families whose default configs give most of the keys.
fn recent_config(recipe: &str) -> (Value, u64) {
    let sizes = |[vocabulary, width, intermediate_size, layers, heads]: [u32; 5], mut config: Value| {
        config["vocab_size"] = json!(vocabulary);
        config["hidden_size"] = json!(width);
        config["intermediate_size"] = json!(intermediate_size);
        config["num_hidden_layers"] = json!(layers);
        config["num_attention_heads"] = json!(heads);
        config
    };
    let multimodal =
        |model_type: &str, all, text| json!({ "model_type": model_type, "text_config": sizes(all, text) });
    let gpt_oss = |layers, experts: u32| {
        sizes(
            [201_088, 2880, 2880, layers, 64],
            json!({ "model_type": "gpt_oss", "num_local_experts": experts, "quantization_config": { "quant_method": "mxfp4" } }),
        )
    };
    match recipe {
        "smolvlm-256m" => {
            let text = json!({ "num_key_value_heads": 3, "tie_word_embeddings": false });
            (multimodal("idefics3", [49_280, 576, 1536, 30, 9], text), 162_974_016)
        }
        "gemma3-4b-lora" => (
            multimodal("gemma3", [262_208, 2560, 10_240, 34, 8], json!({ "sliding_window": 1024 })),
            3_880_263_168,
        ),
        "mistral3-24b" => {
            let text = json!({ "head_dim": 128, "sliding_window": null });
            (multimodal("mistral3", [131_072, 5120, 32_768, 40, 32], text), 23_572_403_200)
        }
        "qwen3.5-0.8b" => {
            let text = json!({ "num_key_value_heads": 2, "linear_num_value_heads": 16, "tie_word_embeddings": true });
            (multimodal("qwen3_5", [248_320, 1024, 3584, 24, 8], text), 752_393_024)
        }
        "qwen3.5-35b-a3b-lora" => {
            (multimodal("qwen3_5_moe", [248_320, 2048, 1, 40, 16], json!({})), 34_660_610_688)
        }
        "gemma4-e2b-lora" => {
            let kinds = [&["sliding_attention"; 4][..], &["full_attention"]].concat().repeat(7);
            let text = json!({
                "num_key_value_heads": 1, "num_kv_shared_layers": 20, "use_double_wide_mlp": true, "layer_types": kinds,
            });
            (multimodal("gemma4", [262_144, 1536, 6144, 35, 8], text), 4_628_569_344)
        }
        "gemma4-31b" => {
            let text = json!({
                "num_key_value_heads": 16, "num_global_key_value_heads": 4, "attention_k_eq_v": true,
                "hidden_size_per_layer_input": 0, "sliding_window": 1024,
            });
            (multimodal("gemma4", [262_144, 5376, 21_504, 60, 32], text), 30_697_345_280)
        }
        "deepseek-v3-lora" => {
            let in_fp8 = json!({ "quant_method": "fp8", "weight_block_size": [128, 128] });
            let config = json!({ "model_type": "deepseek_v3", "quantization_config": in_fp8 });
            (sizes([129_280, 7168, 18_432, 61, 128], config), 671_026_404_352)
        }
        "gpt-oss-20b-qlora" => (gpt_oss(24, 32), 20_914_757_184),
        "gpt-oss-120b-lora" => (gpt_oss(36, 128), 116_829_156_672),
        other => panic!("give {other} a config"),
    }
}

/// The machines that its first lines name.
fn machines_for(recipe: &str) -> Vec<String> {
    let three = |size: &str| format!("--ranks 3 --host-memory 128GiB --device-memory {size}");
    let one = |size: &str| format!("--device-memory {size}");
    match recipe {
        "llama8b" => ["40GB", "40GiB", "80GiB"].map(three).into(),
        "llama8b-one-gpu" => vec!["--gpu h100-80gb optimizer.offload=none".into()],
        "llama8b-long" => vec!["--ranks 8 --gpu h100-80gb --host-memory 2TB".into()],
        "deepseek-v3-lora" => {
            vec!["--ranks 32 --gpu h200 optimizer.offload=none train.offload_activations=none".into()]
        }
        "llama8b-sft" => vec![three("40GiB")],
        "llama70b" => ["h100-80gb", "a100-80gb"]
            .map(|gpu| format!("--ranks 32 --gpu {gpu} optimizer.offload=none"))
            .into(),
        "llama8b-lora" => ["22GiB", "11GiB model.quantize=nf4"].map(one).into(),
        "qwen2.5-0.5b" => vec![one("15GiB")],
        "mixtral-8x7b-qlora" => ["40GB", "22GiB --ranks 2"].map(one).into(),
        "gemma3-4b-lora" | "qwen3.5-0.8b" | "gemma4-e2b-lora" | "gpt-oss-20b-qlora" => vec![one("22GiB")],
        "qwen3.5-35b-a3b-lora" => vec!["--ranks 4 --gpu h100-80gb".into()],
        "mistral3-24b" | "gpt-oss-120b-lora" => {
            vec!["--ranks 8 --gpu h100-80gb optimizer.offload=none".into()]
        }
        "gemma4-31b" => vec!["--ranks 16 --gpu h100-80gb optimizer.offload=none".into()],
        "t5-11b" => vec![one("40GB --ranks 4 --host-memory 192GiB")],
        _ => vec!["train.device=cpu --host-memory 8GiB".into()],
    }
}

/// Makes a project with the config of the recipe's model in `model`, and that of a smaller Llama in `1b`.
pub fn with_recipe(name: &str) -> Project {
    let project = Project::new();
    project.copy(repository(&format!("recipes/{name}.toml")), "recipe.toml");
    project.write("model/config.json", config_for(name).0.to_string());
    project.write("1b/config.json", llama(2048, 8192, 16, true).to_string());
    project
}

pub fn plan(project: &Project, options: &str) -> Value {
    serde_json::from_str(&project.run(&format!("plan --json model.path=model {options}")).stdout).unwrap()
}

fn bundled() -> Vec<String> {
    let files = fs::read_dir(repository("recipes")).unwrap().map(|entry| entry.unwrap().path());
    files.map(|path| path.file_stem().unwrap().to_str().unwrap().into()).collect()
}

#[test]
fn every_recipe_is_written_by_init_reads_its_data_and_fits_the_machines_that_it_names() {
    for name in bundled() {
        let project = with_recipe(&name);
        let printed = project.run(&format!("init {name}")).stdout;
        let (command, recipe) =
            printed.trim().split_once("Now run: zrl ").unwrap().1.split_once(' ').unwrap();
        assert_eq!(fs::read(project.path(recipe)).unwrap(), fs::read(project.path("recipe.toml")).unwrap());
        // These models have no vision tower, so tests/python/images reads the pictures themselves.
        for file in ["data/shapes.csv", "data/shapes-held-out.csv"] {
            project.write(file, format!("prompt,chosen,rejected\nHow many are in {file}?,One.,Two.\n"));
        }
        let rows = project.run(&format!("data --for {command} model.path=fixtures/tied")).stdout;
        assert!(rows.contains("Nothing is truncated or dropped"), "{name}: {rows}");
        let teacher = if command == "distill" { "teacher.path=model" } else { "" };
        assert!(
            project
                .run(&format!("plan model.path=model {teacher}"))
                .stdout
                .starts_with(&format!("zrl {command} on"))
        );
        for machine in machines_for(&name) {
            let plan = plan(&project, &format!("{machine} {teacher}"));
            assert_eq!(plan["fits"], true, "{name} {machine}: {plan}");
        }
        let plain = plan(&project, "--for kto --device-memory 1TB");
        assert_eq!(plain["models"]["reference"]["parameters"], config_for(&name).1, "{name}");
    }
    let models = &plan(&with_recipe("llama8b"), "reference.path=1b --device-memory 80GiB")["models"];
    assert_eq!(
        [&models["policy"]["parameters"], &models["reference"]["parameters"]],
        [8_030_261_248_u64, 1_235_814_400]
    );
    assert_eq!(models["policy"]["persistent_parameters"], 65 * 4096);
}

#[test]
fn init_replaces_nothing() {
    let project = Project::new();
    project.write("data/preferences.csv", "mine");
    (0..2)
        .for_each(|_| assert!(project.run("init smollm2-135m").stdout.contains("kept data/preferences.csv")));
    project.write("recipes/smollm2-135m.toml", "mine");
    project.refuses("init smollm2-135m", &["exists already"]);
    for file in ["data/preferences.csv", "recipes/smollm2-135m.toml"] {
        assert_eq!(fs::read_to_string(project.path(file)).unwrap(), "mine");
    }
}

/// Returns a recipe that spells out each default of the schema, from which the manual's page of keys is written.
fn spelled_out_defaults(project: &Project) -> String {
    let schema: Value = serde_json::from_str(&project.run("schema").stdout).unwrap();
    let mut recipe = json!({});
    for (section, node) in schema["properties"].as_object().unwrap() {
        for (key, default) in node["default"].as_object().into_iter().flatten() {
            recipe[section][key] = default.clone();
        }
    }
    for (key, node) in schema["definitions"]["LoraSettings"]["properties"].as_object().unwrap() {
        recipe["lora"][key] = node["default"].clone();
    }
    remove_nulls(&mut recipe);
    toml::to_string(&recipe).unwrap()
}

fn remove_nulls(value: &mut Value) {
    if let Value::Object(table) = value {
        table.retain(|_, entry| !entry.is_null());
        table.values_mut().for_each(remove_nulls);
    }
}

#[test]
fn the_schema_takes_every_recipe_and_no_mistake() {
    let project = Project::new();
    project.write("schema.json", project.run("schema").stdout);
    let mut recipes: Vec<_> = bundled()
        .iter()
        .map(|name| fs::read_to_string(repository(&format!("recipes/{name}.toml"))).unwrap())
        .collect();
    recipes.push(spelled_out_defaults(&project));
    let mistakes = [
        "train.batchsize = 1",
        "dpo.loss = ['sigmod']",
        "train.recompute = 'yes'",
        "data.eval = 1.5",
        "grpo.rewards = [{}]",
    ];
    let all = recipes.iter().map(String::as_str).chain(mistakes);
    project.write(
        "recipes.json",
        all.map(|text| json!(text.parse::<toml::Table>().unwrap())).collect::<Value>().to_string(),
    );
    let valid: Vec<bool> =
        serde_json::from_str(&project.python("tests/validate.py", ["schema.json", "recipes.json"])).unwrap();
    assert_eq!(valid, [vec![true; recipes.len()], vec![false; mistakes.len()]].concat());
}

#[test]
fn the_defaults_that_the_schema_states_are_those_that_a_run_takes() {
    let project = Project::new();
    let listed = spelled_out_defaults(&project);
    assert!(listed.lines().count() > 100, "{listed}");
    let resolved = |recipe: &str| {
        project.write("recipe.toml", recipe);
        project.run("dpo model.path=fixtures/tied data.train=fixtures/pairs.csv train.max_steps=1 output.dir=run --overwrite");
        let mut resolved = project.json("run/run.json");
        resolved["recipe"]["lora"].take();
        [resolved["recipe"].take(), resolved["identity"].take()]
    };
    assert_eq!(resolved(&listed), resolved("[lora]"));
}
