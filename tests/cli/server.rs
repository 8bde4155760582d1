//! A running `zrl serve`, and a client for it.

use std::process::Command;

use serde_json::{Value, json};

use crate::project::*;

pub struct Server {
    pub process: Running,
    pub url: String,
    agent: ureq::Agent,
}

impl Server {
    pub fn start(project: &Project, options: &str) -> Self {
        Self::of(&mut project.command(&format!("serve --listen 127.0.0.1:0 {options}")))
    }

    pub fn of(command: &mut Command) -> Self {
        let process = Running::new(command);
        wait_until(|| ["ready for jobs", "error: "].iter().any(|words| process.stderr().contains(words)));
        let stderr = process.stderr();
        let url = stderr
            .split_once("listening on ")
            .and_then(|(_, rest)| rest.split(',').next())
            .expect(&stderr)
            .into();
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .max_idle_connections(0)
            .timeout_global(Some(PATIENCE));
        Self { process, url, agent: config.build().into() }
    }

    /// `None` if the connection broke.
    pub fn try_send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Option<(u16, Vec<u8>)> {
        let request = ureq::http::Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let mut response = self.agent.run(request.body(body).unwrap()).ok()?;
        Some((response.status().as_u16(), response.body_mut().read_to_vec().ok()?))
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> (u16, Value) {
        let (status, body) = self.try_send(method, path, headers, body).unwrap();
        (status, serde_json::from_slice(&body).unwrap())
    }

    pub fn get(&self, path: &str) -> Value {
        succeeded(self.send("GET", path, &[], &[]))
    }

    pub fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        self.send("POST", path, &[], body.to_string().as_bytes())
    }

    pub fn try_upload(&self, name: &str, content: &[u8]) -> (u16, Value) {
        let head =
            format!("--cut\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{name}\"\r\n\r\n");
        let form = [head.as_bytes(), content, b"\r\n--cut--\r\n"].concat();
        self.send("POST", "/v1/files", &[("content-type", "multipart/form-data; boundary=cut")], &form)
    }

    pub fn upload_pairs(&self) -> String {
        id(self.try_upload("pairs.csv", &std::fs::read(repository("target/fixtures/pairs.csv")).unwrap()))
    }

    pub fn try_submit(&self, method: &str, file: &str, settings: Value) -> (u16, Value) {
        let job = json!({ "model": "tied", "training_file": file, "method": { "type": method }, "settings": settings });
        self.post("/v1/fine_tuning/jobs", &job)
    }

    pub fn submit(&self, method: &str, file: &str, settings: Value) -> String {
        id(self.try_submit(method, file, settings))
    }

    /// The job once it has ended. It asks on through restarts of the ranks.
    #[track_caller]
    pub fn ends_as(&self, job: &str, status: &str) -> Value {
        let mut found = Value::Null;
        wait_until(|| {
            let answer = self.try_send("GET", &format!("/v1/fine_tuning/jobs/{job}"), &[], &[]);
            found = answer.map_or(Value::Null, |(_, body)| serde_json::from_slice(&body).unwrap());
            found["finished_at"].is_u64()
        });
        assert_eq!(found["status"], status, "{found}\n{}", self.process.stderr());
        found
    }

    pub fn events(&self, job: &str) -> String {
        self.get(&format!("/v1/fine_tuning/jobs/{job}/events?limit=5000")).to_string()
    }
}

#[track_caller]
pub fn succeeded((status, body): (u16, Value)) -> Value {
    assert_eq!(status, 200, "{body}");
    body
}

#[track_caller]
pub fn id(answer: (u16, Value)) -> String {
    succeeded(answer)["id"].as_str().unwrap().into()
}

#[track_caller]
pub fn assert_refused((status, body): (u16, Value), expected: u16, words: &str) {
    assert!(
        status == expected && body["error"]["message"].as_str().unwrap().contains(words),
        "{status} {body}"
    );
}

pub fn run_of(job: &str) -> String {
    format!("run/jobs/{job}/run")
}
