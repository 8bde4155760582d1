//! Ties the lifetime of a user's program to that of zrl.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

/// The Unix process group of a user's program. It is not zrl's, so that a Ctrl-C that is meant to save the run does not
/// reach the program. Dropping it kills the program, with all processes that it has started.
///
/// Its leader is a shell that kills the group when its input closes, which happens even if zrl is killed itself.
pub(crate) struct ProgramGroup(Child);

impl ProgramGroup {
    pub fn start() -> io::Result<Self> {
        let mut leader = Command::new("/bin/sh");
        leader
            .args(["-c", "trap '' HUP INT TERM; read line; kill -KILL 0"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null());
        leader.process_group(0).spawn().map(Self)
    }

    pub fn spawn(&self, program: &mut Command) -> io::Result<Child> {
        program.process_group(self.0.id() as i32).spawn()
    }
}

impl Drop for ProgramGroup {
    fn drop(&mut self) {
        // The leader is reaped only afterwards, so its id cannot have passed to another process.
        let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        let _ = self.0.wait();
    }
}
