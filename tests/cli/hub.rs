//! Tests of models and datasets that come from a mock Hub on loopback.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::project::*;

const FIRST: &str = "1111111111111111111111111111111111111111";
const SECOND: &str = "2222222222222222222222222222222222222222";

/// A mock Hub that serves `hub/NAME/COMMIT/FILE`. The file `hub/NAME/main` holds the commit of the main branch, and
/// the repository `gated` needs a token.
struct MockHub {
    project: Project,
    endpoint: String,
}

impl MockHub {
    fn new() -> Self {
        let project = Project::new();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let root = project.path("hub");
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                respond(&root, stream);
            }
        });
        Self { project, endpoint }
    }

    fn publish(&self, name: &str, commit: &str, folder: &str) {
        self.project.write(&format!("hub/{name}/main"), commit);
        self.project.copy(folder, &format!("hub/{name}/{commit}"));
    }

    fn start(&self, line: &str, token: &str) -> Running {
        let mut command = self.project.command(line);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint).env("HF_TOKEN", token);
        Running::new(&mut command)
    }
}

/// Serves one HTTP request, with the headers and error codes that the Hub uses.
fn respond(root: &Path, mut stream: TcpStream) {
    let request: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let [method, url, _] = request[0].split(' ').collect::<Vec<_>>()[..] else { return };
    let [name, action, revision, file @ ..] =
        &url.split_once("/owner/").unwrap().1.split('/').collect::<Vec<_>>()[..]
    else {
        return;
    };
    let commit = if *revision == "main" {
        fs::read_to_string(root.join(name).join("main")).unwrap_or_default()
    } else {
        revision.to_string()
    };
    let folder = root.join(name).join(&commit);
    let found = match *action {
        _ if commit.is_empty() || url.contains("datasets/") != (*name == "rows") => {
            Err((401, "RepoNotFound"))
        }
        _ if *name == "gated" && !request.iter().any(|line| line.ends_with("Bearer secret")) => {
            Err((401, "GatedRepo"))
        }
        "revision" => {
            let paths = glob::glob(folder.join("**/*.*").to_str().unwrap()).unwrap().flatten();
            let siblings: Vec<_> =
                paths.map(|path| json!({ "rfilename": path.strip_prefix(&folder).unwrap() })).collect();
            Ok(json!({ "sha": commit, "siblings": siblings }).to_string().into_bytes())
        }
        _ => fs::read(folder.join(PathBuf::from_iter(file))).map_err(|_| (404, "EntryNotFound")),
    };
    let (status, code) = found.as_ref().err().copied().unwrap_or((200, ""));
    let body = found.unwrap_or_default();
    let mut etag = DefaultHasher::new();
    body.hash(&mut etag);
    let head = format!(
        "HTTP/1.1 {status} -\r\nconnection: close\r\nx-error-code: {code}\r\nx-repo-commit: {commit}\r\netag: \"{:x}\"\r\ncontent-length: {}\r\n\r\n",
        etag.finish(),
        body.len()
    );
    let _ = stream.write_all(&[head.as_bytes(), if method == "GET" { &body } else { &[] }].concat());
}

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
    hub.start("data data.train=hf://datasets/owner/rows", "").ends_with(2, &["OWNER/NAME"]);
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
