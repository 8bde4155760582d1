//! `zrl init`, which writes a bundled recipe and its sample data into the current folder.

use std::path::Path;

use super::console::print_result;
use crate::error::{Result, bad_input};
use crate::recipe::Method;
use crate::storage::{read_bytes, write_text};

/// A recipe from `recipes/` that is compiled into the program.
struct BundledRecipe {
    name: &'static str,
    /// The training command that the recipe is for.
    method: Method,
    text: &'static str,
}

macro_rules! recipes {
    ($($name:literal: $method:ident,)*) => {
        [$(BundledRecipe {
            name: $name,
            method: Method::$method,
            text: include_str!(concat!("../../recipes/", $name, ".toml")),
        },)*]
    };
}

const RECIPES: [BundledRecipe; 28] = recipes! {
    "smollm2-135m": Dpo,
    "smollm2-135m-chat": Sft,
    "smollm2-135m-tr-dpo": Dpo,
    "smollm2-135m-simpo": Dpo,
    "smollm2-135m-orpo": Dpo,
    "smollm2-135m-kto": Kto,
    "smollm2-135m-reward": Reward,
    "smollm2-135m-grpo": Grpo,
    "smollm2-135m-distill": Distill,
    "smolvlm-256m": Dpo,
    "qwen2.5-0.5b": Dpo,
    "llama8b": Dpo,
    "llama8b-lora": Dpo,
    "llama8b-long": Dpo,
    "llama8b-one-gpu": Dpo,
    "llama8b-sft": Sft,
    "llama70b": Dpo,
    "mixtral-8x7b-qlora": Dpo,
    "gemma3-4b-lora": Dpo,
    "mistral3-24b": Dpo,
    "qwen3.5-0.8b": Dpo,
    "qwen3.5-35b-a3b-lora": Dpo,
    "gemma4-e2b-lora": Dpo,
    "gemma4-31b": Dpo,
    "gpt-oss-20b-qlora": Dpo,
    "gpt-oss-120b-lora": Dpo,
    "deepseek-v3-lora": Dpo,
    "t5-11b": Sft,
};

/// The path and content of each sample data file.
const DATA: [(&str, &str); 5] = [
    ("data/preferences.csv", include_str!("../../data/preferences.csv")),
    ("data/feedback.csv", include_str!("../../data/feedback.csv")),
    ("data/sums.csv", include_str!("../../data/sums.csv")),
    ("data/shapes.csv", include_str!("../../data/shapes.csv")),
    ("data/shapes-held-out.csv", include_str!("../../data/shapes-held-out.csv")),
];

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    RECIPES.iter().map(|recipe| recipe.name)
}

/// Writes the recipe `name`, and the data files that it mentions. No existing file is overwritten.
pub(super) fn write(name: &str) -> Result<()> {
    let Some(&BundledRecipe { method, text, .. }) = RECIPES.iter().find(|recipe| recipe.name == name) else {
        bad_input!("there is no recipe {name}");
    };
    let recipe = format!("recipes/{name}.toml");
    if read_bytes(Path::new(&recipe)).is_ok_and(|existing| existing != text.as_bytes()) {
        bad_input!("{recipe} exists already, with changes. Move it away to get the original");
    }

    let mut files = vec![(recipe.as_str(), text)];
    files.extend(DATA.into_iter().filter(|(file, _)| text.contains(file)));
    let mut report = String::new();
    for (file, content) in files {
        let path = Path::new(file);
        // The user may have replaced the sample data with their own.
        if path.exists() {
            report += &format!("kept {file}\n");
            continue;
        }
        write_text(path, content)?;
        report += &format!("wrote {file}\n");
    }
    print_result(|out| writeln!(out, "{report}Now run: zrl {} {recipe}", method.name()))
}
