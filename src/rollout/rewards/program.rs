//! The user's own reward: a program that reads a line of JSON for each completion, and prints a number for each.
//!
//! The program is started anew for each batch and its input is closed, so it need not flush, and keeps no state that a
//! resumed run would lack.

use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use serde_json::Value;

use super::Rollout;
use crate::error::{Error, Result};

const MOST_OUTPUT_BYTES_PER_SAMPLE: u64 = 1 << 16;
const POLL: Duration = Duration::from_millis(2);

pub(super) fn grade(command: &[String], timeout: Duration, samples: &[Rollout]) -> Result<Vec<f64>> {
    let about = |what: &str| format!("the reward program `{}` {what}", command.join(" "));
    let fails = |what: &str| Error::Failure(about(what));
    let input = input_file(samples).map_err(|error| fails(&format!("cannot be given its input: {error}")))?;
    // The program gets its own process group, so that a Ctrl-C that is meant to save the run does not reach it.
    let started = Command::new(&command[0])
        .args(&command[1..])
        .stdin(input)
        .stdout(Stdio::piped())
        .process_group(0)
        .spawn();
    let child = started.map_err(|error| Error::Input(about(&format!("cannot be started: {error}"))))?;
    let output_limit = MOST_OUTPUT_BYTES_PER_SAMPLE * samples.len() as u64;
    let (status, output) = match finish(child, timeout, output_limit)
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
        let columns = sample.prompt.columns.clone().into_iter().filter(|(name, _)| name != "prompt");
        line.insert("columns".into(), columns.collect());
        file.write_all(format!("{}\n", Value::Object(line)).as_bytes())?;
    }
    file.rewind().map(|()| file)
}

/// Returns the program's status and output, or `None` if it took too long. Either way, it is killed with all
/// processes that it has started.
fn finish(
    mut child: Child,
    timeout: Duration,
    output_limit: u64,
) -> io::Result<Option<(ExitStatus, Vec<u8>)>> {
    let began = Instant::now();
    let id = Pid::from_child(&child);
    let (sender, printed) = mpsc::channel();
    let mut pipe = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?.take(output_limit);
    std::thread::Builder::new().spawn(move || {
        let mut output = Vec::new();
        let _ = sender.send(pipe.read_to_end(&mut output).map(|_| output));
    })?;

    // The program is not reaped until its group has been killed, so its id cannot have passed to another process.
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let has_ended = || !matches!(waitid(WaitId::Pid(id), options), Ok(None));
    while !has_ended() && began.elapsed() < timeout {
        std::thread::sleep(POLL);
    }
    let in_time = has_ended();
    let _ = kill_process_group(id, Signal::KILL);
    let status = child.wait()?;
    let output = in_time.then(|| printed.recv_timeout(timeout).ok()).flatten().transpose()?;
    Ok(output.map(|output| (status, output)))
}
