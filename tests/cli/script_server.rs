//! The client of tests/script_server.py, which spares each check in Python the seconds that its imports take.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::process::{self, Child, Command, Stdio};
use std::sync::OnceLock;

use serde_json::{Value, json};

/// Runs `argv` in `folder`, and returns what it prints. The first call starts the server with `server_command`.
#[track_caller]
pub fn run_script(server_command: impl FnOnce() -> Command, folder: &Path, argv: &[String]) -> String {
    static SERVER: OnceLock<(SocketAddr, Child)> = OnceLock::new();
    let (address, _) = SERVER.get_or_init(|| {
        let name = format!("zrl-tests-{:x}", getrandom::u64().unwrap());
        let address = SocketAddr::from_abstract_name(name).unwrap();
        let listener = OwnedFd::from(UnixListener::bind_addr(&address).unwrap());
        // The server outlives the test that starts it, and ends when this process does.
        let home = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let mut command = server_command();
        command.arg(process::id().to_string()).current_dir(home).env("HOME", home);
        command.env("TRANSFORMERS_VERBOSITY", "error");
        (address, command.stdin(listener).stdout(Stdio::null()).spawn().unwrap())
    });
    let mut connection = UnixStream::connect_addr(address).unwrap();
    writeln!(connection, "{}", json!({ "folder": folder, "argv": argv })).unwrap();
    let reply: Value = serde_json::from_reader(connection).expect("the script has crashed or hung");
    if let Some(failure) = reply["failure"].as_str() {
        panic!("{argv:?} has failed:\n{failure}");
    }
    reply["stdout"].as_str().unwrap().into()
}
