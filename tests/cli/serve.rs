//! The server: its clients, its limits, and what it survives.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::agreement::numbers::sums;
use crate::project::*;
use crate::server::*;

const KEY: &str = "a-key-for-the-tests";

fn endless() -> serde_json::Value {
    json!({ "train.max_steps": 20_000 })
}

#[test]
fn the_openai_client_works_unchanged() {
    let project = Project::new();
    let server = Server::of(project.command("serve --listen 127.0.0.1:0 --ranks 2").env("ZRL_API_KEY", KEY));
    let mut client = project.program(repository(".venv/bin/python"));
    client.arg(repository("tests/openai_client.py"));
    client.envs([("OPENAI_BASE_URL", &*format!("{}/v1", server.url)), ("OPENAI_API_KEY", KEY)]);
    Running::new(&mut client).ends_with(0, &[]);
    assert_eq!(server.get("/health")["status"], "ready");
    signal(server.process.id(), Signal::TERM);
    server.process.ends_with(0, &[]);
}

#[test]
fn a_job_gives_the_command_lines_adapter_whatever_ran_before_it() {
    let project = Project::new();
    let server = Server::start(&project, "--ranks 2 train.timeout=8s");
    let file = server.upload_pairs();
    let settings = json!({ "lora": { "rank": 4 } });
    let first = server.submit("dpo", &file, settings.clone());
    let broken = id(server.try_upload("../broken.csv", b"prompt,chosen,rejected\na,b\n"));
    let bad = server.submit("dpo", &broken, json!({}));
    let cancelled = server.submit("supervised", &file, endless());
    project.wait_for_steps(&run_of(&cancelled), 2);

    // Scoring goes on between a job's steps.
    let rows = json!([{ "prompt": "Why?", "chosen": "Because.", "rejected": "No." }]);
    let scored = succeeded(server.post("/v1/logprobs", &json!({ "model": first, "rows": rows })));
    assert_refused(
        server.post("/v1/logprobs", &json!({ "model": "tied", "rows": [{ "x": 1 }] })),
        400,
        "rows",
    );
    assert_refused(server.send("DELETE", &format!("/v1/files/{file}"), &[], &[]), 400, "still needs");
    succeeded(server.post(&format!("/v1/fine_tuning/jobs/{cancelled}/cancel"), &json!({})));
    wait_until(|| !project.path(&run_of(&cancelled)).exists());
    let reason = server.ends_as(&bad, "failed")["error"]["message"].to_string();
    assert!(
        reason.starts_with("\"broken.csv") && reason.contains('2') && !reason.contains("files/"),
        "{reason}"
    );

    // It stays idle for longer than a collective may take.
    std::thread::sleep(Duration::from_secs(17));
    let again = server.submit("dpo", &file, settings);
    server.ends_as(&again, "succeeded");
    assert!(!server.process.stderr().contains("again"), "{}", server.process.stderr());
    project.run("dpo --ranks 2 lora.rank=4 output.dir=direct");
    for job in [&first, &again] {
        assert_eq!(project.distance(&format!("{}/model", run_of(job)), "direct/model"), 0.0);
    }
    project.write("rows.json", rows.to_string());
    project.run("logprobs model.adapter=direct/model data.train=rows.json --output direct.jsonl");
    let served =
        ["ref_chosen_logps", "ref_rejected_logps"].map(|side| scored["data"][0][side].as_f64().unwrap());
    assert_close(&served, &sums(&project, "direct.jsonl"), 1e-6);
}

#[test]
fn jobs_survive_a_kill_and_a_stop_and_the_running_one_resumes() {
    let project = Project::new();
    let options = "--ranks 2 train.save_every=5";
    let server = Server::start(&project, options);
    let file = server.upload_pairs();
    let running = server.submit("dpo", &file, json!({ "train.epochs": 50 }));
    let waiting = server.submit("supervised", &file, json!({}));
    project.wait_for_steps(&run_of(&running), 7);
    drop(server);

    // A change to the server's recipe is for later jobs only.
    let server =
        Server::start(&project, &format!("{options} optimizer.lr=0.5 lora.rank=2 data.template=none"));
    wait_until(|| server.events(&running).contains("resuming after step"));
    project.wait_for_steps(&run_of(&running), 20);
    signal(server.process.id(), Signal::TERM);
    server.process.ends_with(0, &[]);
    project.refuses("serve --listen 127.0.0.1:0 model.path=fixtures/other", &["holds jobs on fixtures/tied"]);

    let server = Server::start(&project, options);
    server.ends_as(&waiting, "succeeded");
    assert_eq!(server.events(&running).matches("resuming after step").count(), 2);
    project.run("dpo --ranks 2 lora.rank=16 train.epochs=50 output.dir=direct");
    assert_eq!(project.distance(&format!("{}/model", run_of(&running)), "direct/model"), 0.0);
}

#[test]
fn a_job_that_brings_the_ranks_down_twice_fails_and_the_next_one_runs() {
    let project = Project::new();
    let server = Server::start(&project, "--ranks 2");
    let file = server.upload_pairs();
    let doomed = server.submit("dpo", &file, endless());
    let next = server.submit("dpo", &file, json!({}));
    for (start, victim) in [(1, 1), (2, 0)] {
        wait_until(|| server.process.stderr().matches(&format!("{doomed}: started")).count() == start);
        signal(server.process.ranks()[victim], Signal::KILL);
    }
    assert_eq!(server.ends_as(&doomed, "failed")["error"]["code"], "crashed");
    server.ends_as(&next, "succeeded");
}

#[test]
fn a_job_whose_losses_are_not_finite_fails_alone() {
    let project = Project::new();
    project.copy("fixtures/poisoned", "tied");
    let server = Server::start(&project, "--ranks 2 model.path=tied");
    let poison = id(server.try_upload("poison.csv", b"prompt,completion\n~,~\n"));
    let reason =
        server.ends_as(&server.submit("supervised", &poison, endless()), "failed")["error"].to_string();
    assert!(reason.contains("not finite"), "{reason}");
    server.ends_as(&server.submit("supervised", &poison, json!({ "train.max_steps": 2 })), "failed");
    server.ends_as(&server.submit("supervised", &server.upload_pairs(), json!({})), "succeeded");
    assert!(!server.process.stderr().contains("ranks again"));
}

#[test]
fn limits_and_paths_are_refused_at_once() {
    let project = Project::new();
    project.refuses("serve --listen 0.0.0.0:0", &["ZRL_API_KEY"]);
    project.refuses("serve --listen 127.0.0.1:0 reference.adapter=", &["[reference]"]);
    let server = Server::start(
        &project,
        "serve.max_upload=12KB serve.max_stored=22KB serve.max_queue=1 serve.max_steps=20000 data.max_length=1024",
    );
    project.refuses("serve --listen 127.0.0.1:0", &["another server"]);
    assert_refused(server.try_upload("large.csv", &[b'a'; 13_000]), 413, "serve.max_upload");
    let file = server.upload_pairs();
    id(server.try_upload("large.csv", &[b'a'; 11_000]));
    assert_refused(server.try_upload("large.csv", &[b'a'; 11_000]), 413, "serve.max_stored");
    assert_eq!(project.names("run/files").len(), 2);

    let settings = [
        (json!({ "lora": { "rank": 257 } }), "serve.max_rank"),
        (json!({ "train.batch_size": 257 }), "serve.max_batch_size"),
        (json!({ "train.epochs": 51 }), "serve.max_epochs"),
        (json!({ "data.max_length": 1025 }), "data.max_length"),
        (json!({ "data.max_length": "auto" }), "data.max_length"),
        (json!({ "lora.rank": "many" }), "lora.rank"),
        (json!({ "data.train": "recipe.toml" }), "cannot set data.train"),
        (json!({ "output": { "dir": "elsewhere" } }), "cannot set output.dir"),
        (json!({ format!("lora{}", ".a".repeat(30_000)): 1 }), "cannot set"),
        (json!({ "data.eval": "recipe.toml" }), "fraction"),
        (json!({ "data.template": "recipe.toml" }), "data.template"),
    ];
    for (settings, words) in settings {
        assert_refused(server.try_submit("dpo", &file, settings), 400, words);
    }
    assert_refused(server.try_submit("reinforcement", &file, json!({})), 400, "dpo");
    assert_refused(server.try_submit("dpo", "fixtures/pairs.csv", json!({})), 404, "no file");
    assert_refused(
        server.send("GET", "/v1/adapters/..%2F..%2Ffixtures%2Ftied-adapter", &[], &[]),
        404,
        "no model",
    );
    assert_refused(server.send("POST", "/v1/fine_tuning/jobs", &[], b"{"), 400, "JSON");
    for header in [("origin", "http://page.example"), ("host", "page.example")] {
        assert_refused(server.send("GET", "/v1/files", &[header], &[]), 403, "localhost");
    }

    let long = server.submit(
        "dpo",
        &id(server
            .try_upload("long.csv", format!("prompt,chosen,rejected\n{}", "a,b,c\n".repeat(999)).as_bytes())),
        json!({ "train.batch_size": 1, "train.epochs": 21 }),
    );
    assert!(server.ends_as(&long, "failed")["error"].to_string().contains("serve.max_steps"));
    project.wait_for_steps(&run_of(&server.submit("dpo", &file, endless())), 1);
    server.submit("dpo", &file, json!({}));
    assert_refused(server.try_submit("dpo", &file, json!({})), 429, "serve.max_queue");
}

#[test]
fn idle_connections_leave_a_job_its_file_descriptors() {
    let project = Project::new();
    let line =
        format!("ulimit -n 128; exec {ZRL} serve recipe.toml --listen 127.0.0.1:0 --set train.save_every=2");
    let server = Server::of(project.program("sh").args(["-c", &line]));
    let job = server.submit("dpo", &server.upload_pairs(), json!({ "train.max_steps": 60 }));
    let idle: Vec<_> =
        (0..130).map(|_| std::net::TcpStream::connect(&server.url["http://".len()..]).unwrap()).collect();
    wait_until(|| server.process.stderr().matches(&job).count() == 2);
    drop(idle);
    server.ends_as(&job, "succeeded");
}

#[test]
fn a_job_that_does_not_fit_is_refused_and_a_smaller_one_runs() {
    let project = Project::new();
    project.copy("fixtures/deep", "tied");
    let planned = project.run("plan --json model.path=tied lora.rank=8 data.max_length=64 train.recompute=true train.micro_tokens=128").stdout;
    let memory = &serde_json::from_str::<serde_json::Value>(&planned).unwrap()["peak_host_bytes"];
    let server =
        Server::start(&project, &format!("model.path=tied data.max_length=64 train.memory={memory}"));
    let file = server.upload_pairs();
    let large = server.submit("dpo", &file, json!({ "lora.rank": 256 }));
    assert!(server.ends_as(&large, "failed")["error"].to_string().contains("does not fit"));
    server
        .ends_as(&server.submit("dpo", &file, json!({ "lora.rank": 8, "train.max_steps": 1 })), "succeeded");
}

/// tests/fixtures/server-v1 must never be written again: it stands for what users have on disk.
#[test]
fn a_server_folder_of_format_1_keeps_its_adapter_and_finishes_its_jobs() {
    let project = Project::new();
    project.copy(repository("tests/fixtures/server-v1/."), ".");
    project.copy(repository("tests/fixtures/checkpoint-v1/model"), "model");
    let server = Server::start(&project, "");
    let jobs = server.get("/v1/fine_tuning/jobs")["data"].take();
    let [queued, stopped, finished] = [0, 1, 2].map(|index| jobs[index]["id"].as_str().unwrap());
    for (job, unbroken) in [(finished, "finished"), (stopped, "stopped"), (queued, "queued")] {
        server.ends_as(job, "succeeded");
        assert!(
            project.distance(&format!("{}/model", run_of(job)), &format!("unbroken/{unbroken}.safetensors"))
                < 1e-4
        );
    }
    assert!(server.events(stopped).contains("resuming after step"));
    let rows = json!([{ "prompt": "sky?", "chosen": "blue", "rejected": "green" }]);
    let scored = succeeded(server.post("/v1/logprobs", &json!({ "model": finished, "rows": rows })));
    let expected = project.json("unbroken/scores.json");
    let sides = |row: &serde_json::Value| {
        ["ref_chosen_logps", "ref_rejected_logps"].map(|side| row[side].as_f64().unwrap())
    };
    assert_close(&sides(&scored["data"][0]), &sides(&expected["data"][0]), 1e-5);
}

#[test]
fn without_a_key_another_user_of_the_machine_is_refused() {
    // Only root can act as another user. The reading of the sockets' owners has unit tests, which run for anyone.
    if !rustix::process::geteuid().is_root() {
        return eprintln!("this test needs root, and did not run");
    }
    let project = Project::new();
    let server = Server::start(&project, "");
    let port = server.url.rsplit(':').next().unwrap();
    let script = "import os, socket, sys; os.setuid(int(sys.argv[2])); client = socket.socket(); \
        client.connect(('127.0.0.1', int(sys.argv[1]))); client.sendall(b'GET /v1/files HTTP/1.0\\r\\n\\r\\n'); print(client.recv(12))";
    for (user, status) in [("65534", "403"), ("0", "200")] {
        let mut client = project.program(repository(".venv/bin/python"));
        let answer = Running::new(client.args(["-c", script, port, user])).ends_with(0, &[]).stdout;
        assert!(answer.contains(status), "{answer}");
    }
}
