//! Starts the Python process that runs the functions which a recipe names, or the one that embeds images.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use crate::distributed::ProgramGroup;
use crate::error::{Error, Result};

/// The environment variable that names the interpreter.
const INTERPRETER: &str = "ZRL_PYTHON";
/// How long the process has to run its exit handlers. It is shorter than the launcher's wait for a rank that has failed.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(5);

pub(super) struct WorkerProcess {
    child: Child,
    group: Option<ProgramGroup>,
}

impl WorkerProcess {
    /// Runs a `module` of the package. Returns the process, and the socket whose other end is its standard input.
    pub fn start(module: &str) -> Result<(Self, UnixStream)> {
        let python = interpreter();
        let start = || {
            let (own_end, other_end) = UnixStream::pair()?;
            let mut command = Command::new(&python);
            // A user's `print` goes to standard error, where it cannot spoil a command's result.
            command.args(["-u", "-m", module]).stdin(OwnedFd::from(other_end)).stdout(io::stderr());
            if !cfg!(feature = "wheel") {
                command.env("PYTHONPATH", path_with_checkout()?);
            }
            let group = ProgramGroup::start()?;
            io::Result::Ok((Self { child: group.spawn(&mut command)?, group: Some(group) }, own_end))
        };
        start().map_err(|error| {
            Error::Input(format!(
                "cannot start {}: {error}. Set {INTERPRETER} to the Python that is to run your functions",
                python.display()
            ))
        })
    }

    /// Waits a moment for the process to end, and returns its status if it has.
    pub fn wait_for_exit(&mut self) -> Option<ExitStatus> {
        let began = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && began.elapsed() < EXIT_PATIENCE {
            std::thread::sleep(POLL);
        }
        self.child.try_wait().ok()?
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        self.wait_for_exit();
        self.group = None;
        self.wait_for_exit();
    }
}

/// Returns the Python that `ZRL_PYTHON` names, or that of the environment in which zrl is installed, or the one on the PATH.
pub(crate) fn interpreter() -> PathBuf {
    let beside_program = std::env::current_exe().ok().map(|program| program.with_file_name("python3"));
    let named = std::env::var_os(INTERPRETER).filter(|name| !name.is_empty()).map(PathBuf::from);
    named.or(beside_program.filter(|python| python.exists())).unwrap_or("python3".into())
}

/// A program that cargo built has no installed package, so it adds that of its checkout to the user's `PYTHONPATH`.
fn path_with_checkout() -> io::Result<std::ffi::OsString> {
    let users = std::env::var_os("PYTHONPATH");
    let checkout = PathBuf::from(concat!(env!("CARGO_MANIFEST_DIR"), "/python"));
    std::env::join_paths(users.iter().flat_map(std::env::split_paths).chain([checkout]))
        .map_err(io::Error::other)
}
