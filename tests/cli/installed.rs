//! What an installation has beside training: completions, the check of libtorch, and the library's example.

use std::fs;
use std::path::Path;

use crate::project::*;

#[test]
fn bash_completes_commands_and_recipes() {
    let project = Project::new();
    project.write("zrl.bash", project.run("completions bash").stdout);
    let script = r#". zrl.bash
        complete_at() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _zrl zrl "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}"; }
        complete_at zrl gr; complete_at zrl init t5"#;
    assert_eq!(
        Running::new(project.program("bash").args(["-c", script])).ends_with(0, &[]).stdout,
        "grpo\nt5-11b\n"
    );
}

#[test]
fn another_libtorch_is_named_and_the_wheel_asks_for_this_one() {
    let project = Project::new();
    project.write("torch/version.py", "__version__ = '2.9.1+cu128'\ncuda = '12.8'\n");
    fs::create_dir(project.path("torch/lib")).unwrap();
    project.copy(repository(".venv/libtorch/lib/libc10.so"), "torch/lib");
    let mut command = project.command("dpo");
    let refusal = Running::new(command.env("LD_PRELOAD", project.path("torch/lib/libc10.so")))
        .ends_with(2, &["has 2.9.1"]);
    let pin = refusal.stderr.split_once("pip install ").unwrap().1.split_once('`').unwrap().0;
    for file in ["pyproject.toml", "requirements/build.txt", "README.md"] {
        assert!(fs::read_to_string(repository(file)).unwrap().contains(pin), "{file} lacks {pin}");
    }
}

#[test]
fn the_example_trains_with_its_own_loss() {
    let project = Project::new();
    project.write("pairs.jsonl", project.run("data --json").stdout);
    let mut example = project.program(Path::new(ZRL).with_file_name("examples/own_loss"));
    Running::new(example.args(["fixtures/tied", "pairs.jsonl", "tuned"])).ends_with(0, &[]);
    let line =
        "eval model.path=tuned reference.path=fixtures/tied data.eval=fixtures/pairs.csv --samples 0 --json";
    let metrics: serde_json::Value = serde_json::from_str(&project.run(line).stdout).unwrap();
    assert!(metrics["eval_rewards/accuracies"].as_f64().unwrap() > 0.9, "{metrics}");
}

#[test]
fn the_example_of_a_loop_trains_an_adapter_that_resumes_and_generates() {
    let project = Project::on(TestDevice::Cpu);
    let start = |model: &str, folder: &str, steps: &str| {
        let mut example = project.program(Path::new(ZRL).with_file_name("examples/own_loop"));
        Running::new(example.args([model, "fixtures/pairs.csv", folder, steps]))
    };
    let unbroken = start("fixtures/tied", "unbroken", "4").ends_with(0, &[]).stdout;
    start("fixtures/tied", "resumed", "2").ends_with(0, &[]);
    let resumed = start("fixtures/tied", "resumed", "4").ends_with(0, &[]).stdout;

    assert!(resumed.starts_with("step 3") && unbroken.ends_with(&resumed), "{unbroken}\n{resumed}");
    let weights = |folder: &str| format!("{folder}/adapter_model.safetensors");
    assert_eq!(project.distance(&weights("unbroken/adapter-4"), &weights("resumed/adapter-4")), 0.0);
    assert!(project.distance(&weights("resumed/adapter-2"), &weights("resumed/adapter-4")) > 1e-4);
    assert_eq!(project.names("resumed/checkpoints"), ["step-3", "step-4"]);

    let mut generate = project.program(ZRL);
    generate.args(["generate", "resumed/adapter-4", "--temperature", "0", "--max-tokens", "32", "--json"]);
    let sample = Running::new(generate.args(["--prompt", "Why is the sky blue?"])).ends_with(0, &[]).stdout;
    let sample: serde_json::Value = serde_json::from_str(&sample).unwrap();
    assert_eq!(resumed.lines().last().unwrap(), format!("{:?}", sample["completion"].as_str().unwrap()));

    project.run("export resumed/checkpoints/step-4 --output exported");
    assert_eq!(project.distance(&weights("exported"), &weights("resumed/adapter-4")), 0.0);
    start("fixtures/untied", "resumed", "5").ends_with(1, &["belongs to another run"]);
}

#[test]
fn imports_point_down_the_layers_and_form_no_cycle() {
    Project::new().python("tests/check_imports.py", [repository("")]);
}

#[test]
fn the_changelog_begins_with_this_version_and_each_is_higher_than_the_one_before() {
    let changelog = fs::read_to_string(repository("CHANGELOG.md")).unwrap();
    let versions: Vec<_> = changelog.lines().filter_map(|line| line.strip_prefix("## ")).collect();
    assert_eq!(versions[0], env!("CARGO_PKG_VERSION"));
    let numbers = |version: &str| version.split('.').map(|part| part.parse().unwrap()).collect::<Vec<u32>>();
    assert!(versions.is_sorted_by(|later, earlier| numbers(later) > numbers(earlier)), "{versions:?}");
}
