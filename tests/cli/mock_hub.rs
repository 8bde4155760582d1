//! A mock of the Hugging Face Hub on loopback, and a SOCKS proxy that leads only to it.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::{Duration, Instant};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

use crate::project::*;

/// Serves `hub/NAME/COMMIT/FILE` as the repository `owner/NAME`. The file `hub/NAME/main` holds the commit of every
/// branch. These names have a behaviour of their own:
///
/// - `rows` is a data set, and `gated` needs the token `secret`;
/// - `busy` refuses its first request with status 429, and `corrupt` sends files that differ from their hashes;
/// - `flaky` drops its first request and answers the second with status 408. It breaks its first download of weights halfway,
///   and is then away for half a second;
/// - `huge` says that its weights have 60 GB, and serves only the first two ranges, 1,000 bytes of each. It logs the
///   ranges in `hub/ranges`;
/// - `echo` repeats the token in an error;
/// - `moved-absolute` and `moved-relative` redirect to `model`.
pub struct MockHub {
    pub project: Project,
    pub endpoint: String,
}

impl MockHub {
    pub fn new() -> Self {
        let project = Project::new();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let mut server = Server {
            root: project.path("hub"),
            origin: endpoint.clone(),
            was_busy: false,
            flaky_requests: 0,
            broken_at: None,
        };
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                server.serve(stream);
            }
        });
        Self { project, endpoint }
    }

    pub fn publish(&self, name: &str, commit: &str, folder: &str) {
        self.project.write(&format!("hub/{name}/main"), commit);
        self.project.copy(folder, &format!("hub/{name}/{commit}"));
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = self.project.command(line);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint);
        command
    }

    pub fn start(&self, line: &str, token: &str) -> Running {
        Running::new(self.command(line).env("HF_TOKEN", token))
    }
}

struct Server {
    root: PathBuf,
    origin: String,
    was_busy: bool,
    flaky_requests: usize,
    broken_at: Option<Instant>,
}

/// A response's status, its headers as lines, and its body.
struct Response(u16, String, Vec<u8>);

fn refusal(status: u16, headers: &str) -> Response {
    Response(status, format!("{headers}\r\n"), Vec::new())
}

impl Server {
    fn serve(&mut self, mut stream: TcpStream) {
        let request: Vec<_> = BufReader::new(&stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let Some([method, url, _]) =
            request.first().and_then(|line| <[_; 3]>::try_from(line.split(' ').collect::<Vec<_>>()).ok())
        else {
            return;
        };
        let header = |name: &str| request.iter().find_map(|line| line.strip_prefix(name));
        let Response(mut status, headers, mut body) = self.respond(url, header("authorization: Bearer "));
        let range = header("range: bytes=").and_then(|range| range.split_once('-'));
        let is_download = method == "GET" && url.ends_with(".safetensors");
        if let Some((first, _)) = range {
            status = 206;
            body.drain(..body.len().min(first.parse().unwrap()));
        }
        let mut length = body.len();
        if url.contains("/flaky/") {
            self.flaky_requests += 1;
            if self.flaky_requests == 1
                || self.broken_at.is_some_and(|at| at.elapsed() < Duration::from_millis(500))
            {
                return;
            } else if self.flaky_requests == 2 {
                status = 408;
            } else if is_download && self.broken_at.is_none() {
                self.broken_at = Some(Instant::now());
                body.truncate(length / 2);
            }
        } else if url.contains("/huge/") && url.ends_with(".safetensors") {
            body.truncate(1000);
            length = if is_download { body.len() } else { 60_000_000_000 };
            if is_download {
                let mut log =
                    fs::File::options().create(true).append(true).open(self.root.join("ranges")).unwrap();
                writeln!(log, "{range:?}").unwrap();
                status = if range.is_some_and(|(first, _)| first != "2000") { 206 } else { 400 };
            }
        }
        let head =
            format!("HTTP/1.1 {status} -\r\nconnection: close\r\n{headers}content-length: {length}\r\n\r\n");
        let _ = stream.write_all(&[head.as_bytes(), if method == "GET" { &body } else { &[] }].concat());
    }

    /// Responds with the headers and error codes that the Hub uses.
    fn respond(&mut self, url: &str, token: Option<&str>) -> Response {
        let (prefix, rest) = url.split_once("/owner/").unwrap();
        let [name, action, revision, file @ ..] = &rest.split('/').collect::<Vec<_>>()[..] else {
            return refusal(400, "x: x");
        };
        let branch = || fs::read_to_string(self.root.join(name).join("main")).unwrap_or_default();
        let commit = if ["main", "refs%2Fconvert%2Fparquet"].contains(revision) {
            branch()
        } else {
            revision.to_string()
        };
        let folder = self.root.join(name).join(&commit);
        let moved = url.replace(name, "model");
        let body = match (*name, *action) {
            _ if prefix.matches("/mirror").count() > 1 => {
                return refusal(404, "x-error-message: No such route");
            }
            _ if token == Some("old") => return refusal(401, "x-error-message: OAuth token has expired"),
            ("echo", _) => {
                return refusal(
                    500,
                    &format!("x-error-message: Bearer {}\r\nretry-after: 9999", token.unwrap()),
                );
            }
            ("moved-absolute", _) => return refusal(307, &format!("location: {}{moved}", self.origin)),
            ("moved-relative", _) => return refusal(307, &format!("location: {moved}")),
            ("busy", _) if !std::mem::replace(&mut self.was_busy, true) => {
                return refusal(429, "retry-after: 1");
            }
            _ if commit.is_empty() || prefix.ends_with("datasets") != (*name == "rows") => {
                return refusal(401, "x-error-code: RepoNotFound");
            }
            ("gated", _) if token != Some("secret") => return refusal(401, "x-error-code: GatedRepo"),
            (_, "revision") => Ok(listing(&folder, &commit)),
            _ => fs::read(folder.join(PathBuf::from_iter(file))),
        };
        let Ok(mut body) = body else { return refusal(404, "x-error-code: EntryNotFound") };
        let headers = format!("x-repo-commit: {commit}\r\netag: \"{}\"\r\n", etag(url, &body));
        if *name == "corrupt" {
            body.reverse();
        }
        Response(200, headers, body)
    }
}

fn listing(folder: &Path, commit: &str) -> Vec<u8> {
    let paths = glob::glob(folder.join("**/*.*").to_str().unwrap()).unwrap().flatten();
    let siblings: Vec<_> =
        paths.map(|path| json!({ "rfilename": path.strip_prefix(folder).unwrap() })).collect();
    json!({ "sha": commit, "siblings": siblings }).to_string().into_bytes()
}

/// Returns the SHA-256 of weights, which the Hub stores as large files, and Git's blob id of any other file.
fn etag(url: &str, content: &[u8]) -> String {
    let hash = if url.ends_with(".safetensors") {
        digest(&SHA256, content)
    } else {
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", content.len()).as_bytes(), content].concat())
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Starts a SOCKS5 proxy that connects every client to `hub`. Returns its URL, and a signal for each connection.
pub fn socks_proxy(hub: &MockHub) -> (String, Receiver<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("socks5://{}", listener.local_addr().unwrap());
    let target = hub.endpoint.trim_start_matches("http://").to_owned();
    let (signal, connections) = channel();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let _ = signal.send(());
            let _ = relay(client, &target);
        }
    });
    (url, connections)
}

fn relay(mut client: TcpStream, target: &str) -> io::Result<()> {
    // The greeting and the request each come as one small write, and each waits for its reply.
    for reply in [&[5, 0][..], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]] {
        let _ = client.read(&mut [0; 512])?;
        client.write_all(reply)?;
    }
    let mut server = TcpStream::connect(target)?;
    let mut from_client = client.try_clone()?;
    let mut to_server = server.try_clone()?;
    thread::spawn(move || io::copy(&mut from_client, &mut to_server));
    io::copy(&mut server, &mut client)?;
    client.shutdown(Shutdown::Both)
}
