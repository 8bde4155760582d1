//! The user's own reward: a program that reads a line of JSON for each completion, and prints a number for each.
//!
//! The program is started anew for each batch and its input is closed, so it need not flush, and keeps no state that a
//! resumed run would lack.

use std::io::{self, Read, Seek, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;

use super::Rollout;
use crate::activity::{Blocker, Stopwatch, blocked_on};
use crate::distributed::ProgramGroup;
use crate::error::{Error, Result};
use crate::python::CALLER;

const MOST_OUTPUT_BYTES_PER_SAMPLE: u64 = 1 << 16;
const POLL: Duration = Duration::from_millis(2);

pub(super) fn grade(command: &[String], timeout: Duration, samples: &[Rollout]) -> Result<Vec<f64>> {
    let about = |what: &str| format!("the reward program `{}` {what}", command.join(" "));
    let fails = |what: &str| Error::Failure(about(what));
    let input = input_file(samples).map_err(|error| fails(&format!("cannot be given its input: {error}")))?;
    let _waiting = blocked_on(Blocker::Unwatched);
    let group = ProgramGroup::start().map_err(|error| fails(&format!("cannot be started: {error}")))?;
    let mut program = Command::new(&command[0]);
    let started =
        group.spawn(program.args(&command[1..]).env_remove(CALLER).stdin(input).stdout(Stdio::piped()));
    let child = started.map_err(|error| Error::Input(about(&format!("cannot be started: {error}"))))?;
    let output_limit = MOST_OUTPUT_BYTES_PER_SAMPLE * samples.len() as u64;
    let (status, output) = match finish(child, group, timeout, output_limit)
        .map_err(|error| fails(&format!("was lost: {error}")))?
    {
        Some((_, output)) if output.len() as u64 == output_limit => return Err(fails("prints far too much")),
        Some(ended) => ended,
        None => {
            return Err(fails(&format!(
                "took more than {} (grpo.timeout)",
                humantime::format_duration(timeout)
            )));
        }
    };
    if !status.success() {
        return Err(fails(&format!("ended with {status}")));
    }

    let read = |line: &str| {
        let value: Value = serde_json::from_str(line).unwrap_or_default();
        let value = value.get("reward").unwrap_or(&value);
        let start: String = line.chars().take(80).collect();
        let number = value.as_f64().or(value.as_bool().map(f64::from));
        number.ok_or_else(|| {
            fails(&format!("printed {start:?}, which is neither a number nor {{\"reward\": number}}"))
        })
    };
    let output = String::from_utf8_lossy(&output);
    let rewards =
        output.lines().filter(|line| !line.trim().is_empty()).map(read).collect::<Result<Vec<_>>>()?;
    if rewards.len() != samples.len() {
        return Err(fails(&format!("printed {} rewards for {} completions", rewards.len(), samples.len())));
    }
    Ok(rewards)
}

/// Writes the program's input to a file, since a pipe would block zrl if the program did not read.
fn input_file(samples: &[Rollout]) -> io::Result<std::fs::File> {
    let mut file = tempfile::tempfile()?;
    for sample in samples {
        let mut line = sample.to_json();
        line.insert("columns".into(), sample.prompt.other_columns().into());
        file.write_all(format!("{}\n", Value::Object(line)).as_bytes())?;
    }
    file.rewind().map(|()| file)
}

/// Returns the program's status and output, or `None` if it took too long. Either way, it is killed with all
/// processes that it has started.
fn finish(
    mut child: Child,
    group: ProgramGroup,
    timeout: Duration,
    output_limit: u64,
) -> io::Result<Option<(ExitStatus, Vec<u8>)>> {
    let mut waited = Stopwatch::start();
    let (sender, printed) = mpsc::channel();
    let mut pipe = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?.take(output_limit);
    std::thread::Builder::new().spawn(move || {
        let mut output = Vec::new();
        let _ = sender.send(pipe.read_to_end(&mut output).map(|_| output));
    })?;

    while child.try_wait()?.is_none() && waited.elapsed() < timeout {
        std::thread::sleep(POLL);
    }
    let in_time = child.try_wait()?.is_some();
    drop(group);
    // A program such as `timeout` leaves the group for one of its own.
    if !in_time {
        let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        let _ = child.kill();
    }
    let status = child.wait()?;
    let output = in_time.then(|| printed.recv_timeout(timeout).ok()).flatten().transpose()?;
    Ok(output.map(|output| (status, output)))
}
