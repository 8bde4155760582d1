//! The examples at the end of each command's `--help`.

use clap::Command;

/// Each command's name, with its example command lines.
const EXAMPLES: [(&str, &[&str]); 22] = [
    ("init", &["zrl init smollm2-135m"]),
    (
        "import",
        &["zrl import dpo.yaml zero3.yaml > recipe.toml", "zrl import sft.yaml ds_config.json --ranks 8"],
    ),
    (
        "dpo",
        &[
            "zrl dpo recipes/smollm2-135m.toml --ranks 2",
            "zrl dpo recipes/llama8b.toml --set data.train=pairs.csv --set dpo.loss=ipo",
        ],
    ),
    ("sft", &["zrl sft recipes/llama8b-sft.toml --set data.train=chats.jsonl --set lora.rank=16"]),
    ("kto", &["zrl kto recipes/smollm2-135m-kto.toml --set kto.undesirable_weight=1.5"]),
    ("reward", &["zrl reward recipes/smollm2-135m-reward.toml --set output.dir=runs/judge"]),
    ("grpo", &["zrl grpo recipes/smollm2-135m-grpo.toml --set grpo.beta=0.04"]),
    ("distill", &["zrl distill recipes/smollm2-135m-distill.toml --set distill.beta=0.5"]),
    (
        "generate",
        &[
            "zrl generate runs/demo --prompt 'Why is the sky blue?' --temperature 0.7",
            "zrl generate runs/demo --input prompts.csv --samples 8 --output samples.jsonl",
        ],
    ),
    ("score", &["zrl score recipe.toml --set data.train=samples.jsonl --pairs --output pairs.jsonl"]),
    ("logprobs", &["zrl logprobs recipes/smollm2-135m.toml --output scores.parquet"]),
    (
        "eval",
        &[
            "zrl eval runs/demo",
            "zrl eval runs/demo --data math=sums.jsonl --json",
            "zrl eval recipe.toml --for sft",
        ],
    ),
    ("compare", &["zrl compare owner/base runs/one runs/another --data prompts.csv --recipe judge.toml"]),
    ("data", &["zrl data recipe.toml --samples 10", "zrl data recipe.toml --for sft --json"]),
    ("plan", &["zrl plan recipes/llama8b.toml --ranks 3 --gpu h100-80gb"]),
    ("doctor", &["zrl doctor --ranks 8", "zrl doctor --model Qwen/Qwen3-8B"]),
    ("cache", &["zrl cache", "zrl cache prune --keep 10GiB"]),
    ("serve", &["zrl serve runs/demo", "zrl serve recipe.toml --listen 127.0.0.1:8080"]),
    (
        "export",
        &[
            "zrl export runs/demo/checkpoints/step-100 --output tuned",
            "zrl export runs/lora --merge --output merged",
            "zrl export runs/demo --for ollama --converter ../llama.cpp --output for-ollama",
        ],
    ),
    ("report", &["zrl report runs/one runs/another --output report.html"]),
    ("schema", &["zrl schema > recipe.schema.json"]),
    ("completions", &["zrl completions bash > zrl.bash && . ./zrl.bash"]),
];

/// Appends the examples to the help of each of `program`'s commands.
pub(super) fn with_examples(mut program: Command) -> Command {
    for (name, lines) in EXAMPLES {
        program = program.mut_subcommand(name, |command| {
            let existing = command.get_after_help().map(|text| format!("{text}\n\n")).unwrap_or_default();
            command.after_help(format!("{existing}Examples:\n  {}", lines.join("\n  ")))
        });
    }
    program
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::args::Cli;

    #[test]
    fn every_command_has_examples_that_parse() {
        let program = Cli::command_with_examples();
        assert!(
            program
                .get_subcommands()
                .all(|command| command.is_hide_set() || command.get_after_help().is_some())
        );
        for line in EXAMPLES.iter().flat_map(|(_, lines)| *lines) {
            let command = line.split(" > ").next().unwrap();
            let mut words = Vec::new();
            for (index, part) in command.split('\'').enumerate() {
                let is_quoted = index % 2 == 1;
                if is_quoted {
                    words.push(part);
                } else {
                    words.extend(part.split_whitespace());
                }
            }
            assert!(Cli::command_with_examples().try_get_matches_from(words).is_ok(), "{line}");
        }
    }
}
