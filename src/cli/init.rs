//! `zrl init`: the bundled recipes and their sample data.

use std::fs;
use std::path::Path;

use super::console::print_result;
use crate::error::{Error, Result, bad_input};
use crate::recipe::Method;
use crate::storage::write_text;

macro_rules! recipes {
    ($($name:literal: $method:ident,)*) => {
        [$(($name, Method::$method, include_str!(concat!("../../recipes/", $name, ".toml"))),)*]
    };
}

/// Each with the command that it is for.
const RECIPES: [(&str, Method, &str); 13] = recipes! {
    "smollm2-135m": Dpo,
    "smollm2-135m-tr-dpo": Dpo,
    "smollm2-135m-simpo": Dpo,
    "smollm2-135m-orpo": Dpo,
    "smollm2-135m-kto": Kto,
    "smollm2-135m-reward": Reward,
    "smollm2-135m-grpo": Grpo,
    "qwen2.5-0.5b": Dpo,
    "llama8b": Dpo,
    "llama8b-lora": Dpo,
    "llama8b-sft": Sft,
    "mixtral-8x7b-qlora": Dpo,
    "t5-11b": Sft,
};

const DATA: [(&str, &str); 3] = [
    ("data/preferences.csv", include_str!("../../data/preferences.csv")),
    ("data/feedback.csv", include_str!("../../data/feedback.csv")),
    ("data/sums.csv", include_str!("../../data/sums.csv")),
];

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    RECIPES.iter().map(|(name, ..)| *name)
}

pub(super) fn write(name: &str) -> Result<()> {
    let found = RECIPES.iter().find(|(known, ..)| *known == name);
    let (_, method, text) = found.ok_or_else(|| Error::Input(format!("there is no recipe {name}")))?;
    let recipe = format!("recipes/{name}.toml");
    let mut report = String::new();
    if fs::read(&recipe).is_ok_and(|there| there != text.as_bytes()) {
        bad_input!("{recipe} exists already, with changes. Move it away to get the original");
    }
    for (file, content) in
        [(&*recipe, *text)].into_iter().chain(DATA.into_iter().filter(|(file, _)| text.contains(file)))
    {
        let path = Path::new(file);
        // The data may have become the user's own.
        if path.exists() {
            report += &format!("kept {file}\n");
            continue;
        }
        write_text(path, content)?;
        report += &format!("wrote {file}\n");
    }
    print_result(|out| writeln!(out, "{report}Now run: zrl {} {recipe}", method.name()))
}
