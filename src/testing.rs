//! What the tests share: the fixtures, and real processes as ranks.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::torch::{Store, World};

const TIMEOUT: Duration = Duration::from_secs(120);
const SCRATCH: &str = "ZRL_TEST_SCRATCH";

/// Something that `scripts/fixtures` wrote.
pub fn fixture(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/fixtures").join(name);
    assert!(path.exists(), "{} is missing: run `make test`", path.display());
    path
}

/// Runs the calling test again in processes of its own, once for each number of ranks. `body` gets a shared folder.
pub fn on_ranks<Body: FnOnce(&World, &Path)>(sizes: &[usize], body: Body) {
    if let Some(scratch) = std::env::var_os(SCRATCH) {
        let world = World::from_env(TIMEOUT).unwrap();
        body(&world, scratch.as_ref());
        world.share(Ok(())).unwrap();
        return;
    }
    let test = std::any::type_name::<Body>().trim_start_matches("zrl::").trim_end_matches("::{{closure}}");
    for &size in sizes {
        let (scratch, listener) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let port = listener.local_addr().unwrap().port();
        let _store = Store::serve(listener, TIMEOUT).unwrap();
        let start = |rank: usize| {
            let numbers =
                [("RANK", rank), ("WORLD_SIZE", size), ("MASTER_PORT", port.into()), ("OMP_NUM_THREADS", 1)];
            Command::new(std::env::current_exe().unwrap())
                .args(["--exact", test])
                .envs(numbers.map(|(name, number)| (name, number.to_string())))
                .envs([("TORCHELASTIC_USE_AGENT_STORE", "True"), ("CUDA_VISIBLE_DEVICES", "")])
                .env(SCRATCH, scratch.path())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap()
        };
        let ranks: Vec<_> = (0..size).map(start).collect();
        let outputs =
            ranks.into_iter().map(|rank| String::from_utf8(rank.wait_with_output().unwrap().stdout).unwrap());
        let failures: Vec<_> = outputs.filter(|output| !output.contains("1 passed")).collect();
        assert!(failures.is_empty(), "on {size} ranks:\n{}", failures.concat());
    }
}
