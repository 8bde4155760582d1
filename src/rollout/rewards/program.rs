//! The user's own reward: a program that reads a line of JSON for each answer, and prints a number for each.
//!
//! It is started anew for each batch and its input is closed, so it need not flush, and keeps no state that a
//! resumed run would lack.

use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use serde_json::Value;

use super::Graded;
use crate::error::{Error, Result};

/// Of output, for each answer.
const MOST_BYTES: u64 = 1 << 16;
const POLL: Duration = Duration::from_millis(2);

pub(super) fn grade(command: &[String], timeout: Duration, completions: &[Graded]) -> Result<Vec<f64>> {
    let about = |what: &str| format!("the reward program `{}` {what}", command.join(" "));
    let fails = |what: &str| Error::Failure(about(what));
    let input =
        input_file(completions).map_err(|error| fails(&format!("cannot be given its input: {error}")))?;
    // In a group of its own, a Ctrl-C that is meant to save the run does not reach it.
    let started = Command::new(&command[0])
        .args(&command[1..])
        .stdin(input)
        .stdout(Stdio::piped())
        .process_group(0)
        .spawn();
    let child = started.map_err(|error| Error::Input(about(&format!("cannot be started: {error}"))))?;
    let most = MOST_BYTES * completions.len() as u64;
    let (status, output) =
        match finish(child, timeout, most).map_err(|error| fails(&format!("was lost: {error}")))? {
            Some((_, output)) if output.len() as u64 == most => return Err(fails("prints far too much")),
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
    match rewards.len() == completions.len() {
        true => Ok(rewards),
        false => Err(fails(&format!("printed {} rewards for {} answers", rewards.len(), completions.len()))),
    }
}

/// A file never blocks its writer, as a pipe would if the program did not read.
fn input_file(completions: &[Graded]) -> io::Result<std::fs::File> {
    let mut file = tempfile::tempfile()?;
    for graded in completions {
        let mut line = graded.without_columns();
        let columns = graded.fields.clone().into_iter().filter(|(name, _)| name != "prompt");
        line.insert("columns".into(), columns.collect());
        file.write_all(format!("{}\n", Value::Object(line)).as_bytes())?;
    }
    file.rewind().map(|()| file)
}

/// `None` if it took too long. Either way, it ends with all that it has started.
fn finish(mut child: Child, timeout: Duration, most: u64) -> io::Result<Option<(ExitStatus, Vec<u8>)>> {
    let (began, id, (sender, printed)) = (Instant::now(), Pid::from_child(&child), mpsc::channel());
    let mut pipe = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?.take(most);
    std::thread::Builder::new().spawn(move || {
        let mut output = Vec::new();
        let _ = sender.send(pipe.read_to_end(&mut output).map(|_| output));
    })?;
    // It is not reaped until its group has been killed, so the id cannot have passed to another.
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
