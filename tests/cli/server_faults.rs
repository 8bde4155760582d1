//! Faults that one job or one client of a server must bear alone.

use std::io::Write;
use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::json;

use crate::project::*;
use crate::ranks::liveness::with_fault;
use crate::server::*;

#[test]
fn a_damaged_record_fails_its_job_alone() {
    let project = Project::new();
    let server = Server::start(&project, "");
    let file = server.upload_pairs();
    let [damaged, whole] = [(); 2].map(|()| server.submit("supervised", &file, json!({})));
    server.ends_as(&whole, "succeeded");
    let other_file = server.upload_pairs();
    drop(server);

    project.write(&format!("run/jobs/{damaged}/record.json"), "{\"format\": 1, \"id");
    project.write(&format!("run/files/{other_file}/record.json"), "");
    let server = Server::start(&project, "");
    assert_eq!(server.ends_as(&damaged, "failed")["error"]["code"], "damaged_record");
    server.ends_as(&whole, "succeeded");
    server.ends_as(&server.submit("supervised", &file, json!({})), "succeeded");
    assert!(project.path(&format!("run/jobs/{damaged}/run/model")).exists());
}

#[test]
fn a_server_starts_on_a_full_disk_and_only_its_running_job_fails() {
    let project = Project::new();
    let server = Server::start(&project, "");
    let file = server.upload_pairs();
    let running = server.submit("supervised", &file, json!({ "train.max_steps": 10_000 }));
    project.wait_for_steps(&format!("run/jobs/{running}/run"), 1);
    signal(server.process.id(), Signal::KILL);
    drop(server);

    let server = Server::of(&mut with_fault(
        &project,
        "serve --listen 127.0.0.1:0",
        ["full", "write", "0", "*/run/*"],
    ));
    assert!(
        server.ends_as(&running, "failed")["error"]["message"].as_str().unwrap().contains("No space left")
    );
    assert!(!server.process.stderr().contains("starting the ranks again"));

    // Removing the mark frees the disk.
    std::fs::remove_file(project.path("mark")).unwrap();
    server.ends_as(&server.submit("supervised", &file, json!({})), "succeeded");
    wait_until(|| project.json(&format!("run/jobs/{running}/record.json"))["status"] == "failed");
}

#[test]
fn log_prob_clients_that_stall_keep_no_other_waiting() {
    let project = Project::new();
    let server = Server::start(&project, "");
    let stall = |_| {
        let mut stream = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
        stream
            .write_all(b"POST /v1/logprobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n{")
            .unwrap();
        stream
    };
    let _stalled: Vec<_> = (0..32).map(stall).collect();
    server.get("/health");
    succeeded(
        server.post(
            "/v1/logprobs",
            &json!({ "model": "tied", "rows": [{ "prompt": "a", "completion": "b" }] }),
        ),
    );
}

#[test]
fn a_rank_that_runs_out_of_memory_alone_gives_its_reason_within_a_short_timeout() {
    let project = Project::new();
    let line = "serve --listen 127.0.0.1:0 --ranks 2 train.timeout=5s";
    let mut command = with_fault(&project, line, ["error", "allocate", "1", "*"]);
    // This allocation comes some steps into the first job.
    let server = Server::of(command.env("FAULT_AT", "10000"));
    server.submit("supervised", &server.upload_pairs(), json!({ "train.max_steps": 10_000 }));
    wait_until(|| server.process.stderr().contains("starting the ranks again"));
    assert!(server.process.stderr().contains("rank 1 ran out of"), "{}", server.process.stderr());
}
