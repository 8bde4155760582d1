//! Inputs that expand without bound, and text that tries to be more than text.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::project::*;

/// Runs a command with 4 GiB of address space, and expects it to refuse its input.
#[track_caller]
fn refuses_within_a_cap(project: &Project, line: &str, words: &[&str]) {
    let mut capped = project.program("sh");
    capped.args(["-c", "ulimit -v 4194304; exec \"$@\"", "sh", ZRL]).args(arguments(line));
    Running::new(&mut capped).ends_with(2, words);
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_small_file_that_expands_to_gigabytes_is_refused() {
    let project = Project::new();
    for (filler, words) in
        [(b'\n', "blank lines"), (b',', "expand beyond the limit"), (b'x', "expand beyond the limit")]
    {
        // gzip's members may follow each other.
        project.write(
            "rows.csv.gz",
            [gzip(b"prompt,completion\na,b\n"), gzip(&vec![filler; 1 << 20]).repeat(2048)].concat(),
        );
        refuses_within_a_cap(&project, "data data.train=rows.csv.gz", &["rows.csv.gz", words]);
    }

    let script = "import pyarrow as a, pyarrow.parquet as p; n = 60_000_000; \
        c = a.DictionaryArray.from_arrays(a.repeat(a.scalar(0, a.int8()), n), ['a']); \
        p.write_table(a.table({'prompt': c, 'completion': c}), 'rows.parquet', row_group_size=n); \
        t = a.table({name: a.repeat('a' * 1_000_000, 200) for name in ('prompt', 'completion')}); \
        o = a.ipc.IpcWriteOptions(compression='zstd'); \
        [(w := new(name, t.schema, options=o), w.write(t), w.close()) \
        for new, name in [(a.ipc.new_file, 'file.arrow'), (a.ipc.new_stream, 'stream.arrow')]]";
    Running::new(project.program(repository(".venv/bin/python")).args(["-c", script])).ends_with(0, &[]);
    refuses_within_a_cap(&project, "data data.train=rows.parquet", &["60000000 values", "row_group_size"]);
    for file in ["file.arrow", "stream.arrow"] {
        refuses_within_a_cap(
            &project,
            &format!("data data.train={file}"),
            &[file, "expand beyond the limit"],
        );
    }

    let keys: String = (0..200_000).map(|key| format!(",\"k{key}\":1")).collect();
    project.write("rows.jsonl", format!("{{\"prompt\":\"a\",\"completion\":\"b\"{keys}}}\n"));
    refuses_within_a_cap(&project, "data data.train=rows.jsonl", &["different columns"]);
    refuses_within_a_cap(&project, "data data.train=/dev/zero", &["/dev/zero"]);
}

#[test]
fn a_template_that_would_exhaust_the_stack_or_the_memory_is_refused() {
    let project = Project::new();
    let repeated = |rounds: usize, start: &str, step: &str| {
        format!(
            "{{% set ns = namespace(x={start}) %}}{{% for _ in range({rounds}) %}}{step}{{% endfor %}}{{{{ ns.x }}}}"
        )
    };
    for (template, words) in [
        (format!("{{{{ 1{} }}}}", "+1".repeat(200_000)), "terms"),
        (format!("{{{{ {}1 }}}}", "- ".repeat(200_000)), "terms"),
        (format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(50_000)), "`elif`s"),
        (format!("{{{{ {}{} }}}}", "[".repeat(100_000), "]".repeat(100_000)), "terms"),
        (repeated(100_000, "[]", "{% set ns.x = [ns.x] %}"), "nested deeper"),
        (repeated(40, "[1]", "{% set ns.x = [ns.x, ns.x] %}"), "items"),
        (repeated(40, "'ab'", "{% set ns.x = ns.x ~ ns.x %}"), "longer than"),
        (repeated(40, "'ab'", "{% set ns.x %}{{ ns.x }}{{ ns.x }}{% endset %}"), "longer than"),
        (format!("{{% set x = 'ab' %}}{}", "{% set x = x + x %}".repeat(40)), "longer than"),
        (format!("{{{{ 'a'{} }}}}", "|replace('a', 'aa')".repeat(40)), "longer than"),
        (
            "{% macro f(x, n) %}{{ f(x ~ x, n - 1) if n }}{% endmacro %}{{ f('ab', 40) }}".into(),
            "longer than",
        ),
    ] {
        project.write("template.jinja", template);
        refuses_within_a_cap(&project, "data data.template=template.jinja", &[words]);
    }
}

#[test]
fn deep_nesting_and_numbers_beyond_fp32_are_refused() {
    let project = Project::new();
    let nested = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    project
        .write("rows.jsonl", format!("{{\"prompt\":\"a\",\"completion\":\"b\"}}\n{{\"prompt\":{nested}}}\n"));
    refuses_within_a_cap(&project, "data data.train=rows.jsonl", &["nested deeper"]);
    for key in ["grpo.epsilon_high", "dpo.beta", "kto.desirable_weight", "reward.center", "lora.alpha"] {
        project.refuses(&format!("data {key}=1e39"), &[key, "fp32"]);
    }
    project.write("recipe.toml", format!("[train]\nfreeze = {nested}\n"));
    refuses_within_a_cap(&project, "data", &["recipe.toml"]);
}

#[test]
fn escape_bytes_never_reach_the_terminal() {
    let project = Project::new();
    project.write("header.csv", "\x1b[2Jask,\u{9b}31manswer\na,b\n");
    project.write(
        "role.jsonl",
        r#"{"messages":[{"role":"\u001b[2J","content":"a"},{"role":"assistant","content":"b"}]}"#,
    );
    project.write("raise.jinja", "{{ raise_exception('\x1b[2J') }}");
    project.write(
        "\x1b[2J.jsonl",
        r#"{"messages":[{"role":"user","content":"a","\u001b[2J":1},{"role":"assistant","content":"b"}]}"#,
    );
    for options in [
        "data.train=header.csv",
        "data.train=role.jsonl",
        "data.template=raise.jinja",
        "data.train=?*2J.jsonl",
    ] {
        let output = project.command(&format!("data {options}")).output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(printed.contains("[2J") && !printed.contains(['\x1b', '\u{9b}']), "{options}: {printed:?}");
    }
}

#[test]
fn backticks_in_a_recipe_stay_inside_the_model_cards_code_block() {
    let project = Project::new();
    project.run(r#"sft train.max_steps=1 data.source_prefix="a\n`````\nb""#);
    let card = std::fs::read_to_string(project.path("run/model/README.md")).unwrap();
    let (_, block) = card.split_once("\n``````toml\n").unwrap();
    assert!(block.split_once("\n``````\n").unwrap().0.contains("`````"));
}
