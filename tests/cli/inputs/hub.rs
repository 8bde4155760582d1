//! Tests of models and datasets that come from a mock Hub on loopback.

use std::fs;

use crate::mock_hub::{MockHub, socks_proxy};
use crate::project::*;

const FIRST: &str = "1111111111111111111111111111111111111111";
const SECOND: &str = "2222222222222222222222222222222222222222";

#[test]
fn a_model_is_downloaded_into_the_cache_that_python_reads() {
    let hub = MockHub::new();
    hub.publish("gated", FIRST, "fixtures/untied");
    let project = &hub.project;
    let line = "sft model.path=owner/gated train.max_steps=1 --overwrite --ranks 2";
    project.refuses(line, &["HF_HUB_OFFLINE"]);
    hub.start(line, "").ends_with(2, &["gated", "HF_TOKEN"]);
    hub.start("sft model.path=owner/none", "").ends_with(2, &["owner/none"]);
    hub.start(line, "secret").ends_with(0, &[]);
    let online = project.history("run");
    project.run(line);
    assert_eq!(project.history("run"), online);

    let script = "import huggingface_hub as h; print(h.hf_hub_download('owner/gated', 'config.json'))";
    let found = Running::new(project.program(repository(".venv/bin/python")).args(["-c", script]))
        .ends_with(0, &[])
        .stdout;
    assert_eq!(
        fs::read(found.trim()).unwrap(),
        fs::read(project.path("fixtures/untied/config.json")).unwrap()
    );
}

#[test]
fn a_dataset_is_read_by_file_or_glob_and_again_offline() {
    let hub = MockHub::new();
    hub.publish("rows", FIRST, "fixtures/tables");
    let expected = hub.project.run("data --json").stdout;
    for address in ["rows/extras.parquet", "rows@main/saved/*.arrow"] {
        let line = format!("data --json data.train=hf://datasets/owner/{address}");
        assert_eq!(hub.start(&line, "").ends_with(0, &[]).stdout, expected);
        assert_eq!(hub.project.run(&line).stdout, expected);
    }
    hub.start("data data.train=hf://datasets/owner/rows/none.csv", "").ends_with(2, &["none.csv"]);
    hub.start("data data.train=hf://datasets/owner", "").ends_with(2, &["OWNER/NAME"]);
}

#[test]
fn a_run_resumes_with_the_commit_that_it_began_with() {
    let hub = MockHub::new();
    let line = "dpo model.path=owner/moving";
    hub.publish("moving", FIRST, "fixtures/tied");
    hub.project.run("dpo output.dir=unbroken");
    hub.start(&format!("{line} train.max_time=1ms"), "").ends_with(75, &[]);
    hub.publish("moving", SECOND, "fixtures/other");
    fs::remove_dir_all(hub.project.path(".cache")).unwrap();
    hub.start(line, "").ends_with(0, &["resuming after step 1", FIRST]);
    assert_eq!(hub.project.history("run"), hub.project.history("unbroken"));
}

/// Publishes a data set whose every file has as many rows as its entry says.
fn publish_rows(hub: &MockHub, commit: &str, card: &str, files: &[(&str, usize)]) {
    hub.project.write(&format!("{commit}/README.md"), card);
    for (name, rows) in files {
        hub.project
            .write(&format!("{commit}/{name}"), format!("{{\"text\": \"One of {rows}\"}}\n").repeat(*rows));
    }
    hub.publish("rows", commit, commit);
}

#[test]
fn a_dataset_is_read_by_name_with_its_subsets_and_splits() {
    let hub = MockHub::new();
    let count = |keys: &str| {
        let line = format!("data --json data.train=owner/rows {keys}");
        let online = hub.start(&line, "").ends_with(0, &[]).stdout;
        assert_eq!(hub.project.run(&line).stdout, online);
        online.lines().count()
    };
    let shards = [
        ("data/train-00000-of-00002.jsonl", 1),
        ("data/train-00001-of-00002.jsonl", 2),
        ("data/test_sft-00000-of-00001.jsonl", 4),
    ];
    publish_rows(&hub, FIRST, "# Rows", &shards);
    assert_eq!(["", "data.split=test_sft", "data.eval_split=test_sft --held-out"].map(count), [3, 4, 4]);
    hub.start("data data.train=owner/rows data.split=dev", "").ends_with(2, &["\"test_sft\", \"train\""]);

    let card = "---\nconfigs:\n- config_name: main\n  data_files:\n  - split: train\n    path: main/a*\n  - split: test\n    \
        path: [main/b.jsonl]\n- config_name: other\n  data_dir: other\n---\n# Rows";
    publish_rows(
        &hub,
        SECOND,
        card,
        &[("main/a.jsonl", 5), ("main/b.jsonl", 6), ("other/my_train.jsonl", 7), ("other/dev.jsonl", 8)],
    );
    hub.start("data data.train=owner/rows", "").ends_with(2, &["\"main\", \"other\"", "data.subset"]);
    let cases = [
        "data.subset=main",
        "data.subset=main data.eval=owner/rows --held-out",
        "data.subset=other",
        "data.subset=other data.split=validation",
    ];
    assert_eq!(cases.map(count), [5, 6, 7, 8]);
    assert_eq!(
        count(r#"data.train=[{path="owner/rows",subset="main",limit=2},{path="owner/rows",subset="other"}]"#),
        9
    );
}

#[test]
fn a_converted_revision_is_read_and_so_is_pythons_snapshot_offline() {
    let hub = MockHub::new();
    publish_rows(&hub, FIRST, "", &[("default/train/0.jsonl", 1), ("default/train/1.jsonl", 2)]);
    let line = "data --json data.train=hf://datasets/owner/rows@refs/convert/parquet/default/train/*.jsonl";
    assert_eq!(hub.start(line, "").ends_with(0, &[]).stdout.lines().count(), 3);

    // Python's cache has the snapshot and its ref, and not zrl's list of files.
    fs::remove_dir_all(hub.project.path(".cache/huggingface/hub/datasets--owner--rows/.zrl-listings"))
        .unwrap();
    assert_eq!(hub.project.run(line).stdout.lines().count(), 3);
}

#[test]
fn a_download_gets_its_name_only_if_it_matches_its_hash() {
    let hub = MockHub::new();
    hub.publish("model", FIRST, "fixtures/tied");
    let line = "logprobs model.path=owner/model --output scores.jsonl";
    hub.start(line, "").ends_with(0, &[]);

    // Two downloads that were killed have left a partial file with mixed content.
    let snapshot =
        hub.project.path(&format!(".cache/huggingface/hub/models--owner--model/snapshots/{FIRST}"));
    let blob = snapshot.join("model.safetensors").canonicalize().unwrap();
    let whole = fs::read(&blob).unwrap();
    fs::remove_file(&blob).unwrap();
    fs::write(blob.with_extension("incomplete"), [&whole[..5000], &whole[..5000]].concat()).unwrap();
    hub.start(line, "").ends_with(0, &[]);
    assert!(fs::read(&blob).unwrap() == whole);

    hub.publish("corrupt", FIRST, "fixtures/tied");
    hub.start("data model.path=owner/corrupt", "").ends_with(1, &["does not match its hash"]);
    assert_eq!(hub.project.names(".cache/huggingface/hub/models--owner--corrupt/blobs"), [""; 0]);
}

#[test]
fn rate_limits_redirects_and_tokens_are_handled_as_in_python() {
    let hub = MockHub::new();
    for name in ["model", "gated", "busy"] {
        hub.publish(name, FIRST, "fixtures/tied");
    }
    let start = |name: &str, variables: &[(&str, &str)]| {
        let _ = fs::remove_dir_all(hub.project.path(".cache"));
        Running::new(hub.command(&format!("data model.path=owner/{name}")).envs(variables.iter().copied()))
    };
    start("busy", &[]).ends_with(0, &["trying again in 1.0 s"]);
    for name in ["moved-absolute", "moved-relative"] {
        start(name, &[]).ends_with(0, &[]);
        start(name, &[("HF_ENDPOINT", &format!("{}/mirror/", hub.endpoint))]).ends_with(0, &[]);
    }
    start("gated", &[("HUGGING_FACE_HUB_TOKEN", "secret")]).ends_with(0, &[]);
    start("model", &[("HF_TOKEN", "old")]).ends_with(2, &["hf auth login", "OAuth token has expired"]);

    let (proxy, connections) = socks_proxy(&hub);
    start("model", &[("all_proxy", &proxy)]).ends_with(0, &[]);
    assert!(connections.try_iter().count() > 3);
}

#[test]
fn a_hub_that_drops_a_request_or_is_away_for_a_moment_is_asked_again() {
    let hub = MockHub::new();
    hub.publish("flaky", FIRST, "fixtures/tied");
    let line = "logprobs model.path=owner/flaky --output scores.jsonl";
    Running::new(hub.command(line).env("TRANSFORMERS_OFFLINE", "1")).ends_with(2, &["TRANSFORMERS_OFFLINE"]);
    let ended = hub.start(line, "").ends_with(0, &["status 408"]);
    assert_eq!(ended.stderr.matches("the Hub does not respond").count(), 2, "{}", ended.stderr);
    let snapshot = format!(".cache/huggingface/hub/models--owner--flaky/snapshots/{FIRST}");
    assert_eq!(hub.project.distance(&snapshot, "fixtures/tied"), 0.0);
}

#[test]
fn a_file_of_over_fifty_gigabytes_is_asked_for_in_ranges() {
    let hub = MockHub::new();
    hub.publish("huge", FIRST, "fixtures/tied");
    hub.start("logprobs model.path=owner/huge --output scores.jsonl", "").ends_with(1, &["status 400"]);
    let expected =
        [0_u64, 1000, 2000].map(|first| format!("Some((\"{first}\", \"{}\"))\n", first + 9_999_999_999));
    assert_eq!(fs::read_to_string(hub.project.path("hub/ranges")).unwrap(), expected.concat());
}

#[test]
fn a_token_that_a_mirror_repeats_is_hidden() {
    let ended = MockHub::new().start("sft model.path=owner/echo", "hf_private").ends_with(2, &["Bearer ***"]);
    assert!(!ended.stderr.contains("hf_private"));
}

#[test]
fn offline_a_file_that_is_not_cached_is_not_taken_for_absent() {
    let hub = MockHub::new();
    let project = &hub.project;
    let remove =
        |path: String| fs::remove_file(project.path(&format!(".cache/huggingface/hub/{path}"))).unwrap();
    publish_rows(&hub, FIRST, "", &[("train-00000-of-00002.jsonl", 1), ("train-00001-of-00002.jsonl", 2)]);
    hub.start("data data.train=owner/rows", "").ends_with(0, &[]);
    remove(format!("datasets--owner--rows/snapshots/{FIRST}/train-00001-of-00002.jsonl"));
    project.refuses("data data.train=owner/rows", &["train-00001-of-00002", "Hub cache"]);
    remove(format!("datasets--owner--rows/.zrl-listings/{FIRST}"));
    project.refuses("data data.train=owner/rows", &["train-00001-of-00002", "Hub cache"]);

    hub.publish("model", FIRST, "fixtures/tied");
    let line = "sft model.path=owner/model train.max_steps=1 --overwrite";
    for file in ["chat_template.jinja", "generation_config.json"] {
        hub.start(line, "").ends_with(0, &[]);
        remove(format!("models--owner--model/snapshots/{FIRST}/{file}"));
        project.refuses(line, &[file, "not in the Hub cache"]);
    }
}

#[test]
fn a_quantised_model_from_the_hub_and_its_copy_in_a_folder_serve_as_each_others_reference() {
    let hub = MockHub::new();
    hub.publish("packed", FIRST, "fixtures/mxfp4");
    for [policy, reference] in [["owner/packed", "fixtures/mxfp4"], ["fixtures/mxfp4", "owner/packed"]] {
        let line = format!(
            "dpo model.path={policy} reference.path={reference} lora.rank=2 train.max_steps=1 --overwrite"
        );
        hub.start(&line, "").ends_with(0, &[]);
        assert_close(&hub.project.metric("run", "loss"), &[2_f64.ln()], 1e-5);
    }
}
