//! Prints progress and messages on standard error, and results on standard output.
//!
//! Nothing here panics on a closed stream, because a run must outlive its terminal.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, MultiProgress, ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use crate::activity::{Blocker, blocked_on};
use crate::error::{Error, Result};
use crate::python::Caller;
use crate::reporter::Reporter;

/// The time between two progress lines of a task, when there is no terminal to draw a bar on.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// Estimates of the time left are capped, so that formatting them cannot overflow.
const MAX_TIME_LEFT: Duration = Duration::from_secs(1 << 32);

/// The command line's `Reporter`. It draws progress bars on a terminal, and otherwise prints lines that suit a log.
pub(super) struct Console {
    /// Whether this console prints anything. Only rank 0's does.
    is_enabled: bool,
    /// There are bars only if standard error is a terminal.
    bars: Option<MultiProgress>,
    /// A Python program that has started zrl draws the bars itself.
    caller: Option<Caller>,
    tasks: Mutex<Vec<ProgressTask>>,
    stop: Arc<AtomicBool>,
}

/// A task that has reported progress and has not ended yet.
struct ProgressTask {
    name: String,
    started_at: Instant,
    /// The count in the task's first report, which is above 0 after a resume.
    done_at_start: u64,
    last_logged_at: Instant,
    bar: Option<ProgressBar>,
}

impl Console {
    pub fn new(is_enabled: bool) -> Self {
        let bars = io::stderr().is_terminal().then(MultiProgress::new).filter(|bars| !bars.is_hidden());
        Self { is_enabled, bars, caller: Caller::connect(), tasks: Mutex::default(), stop: Arc::default() }
    }

    /// Returns the flag that a signal handler sets to make the run save and stop.
    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        self.stop.clone()
    }

    /// Sends a call to the Python program that has started zrl, if one has.
    pub fn notify_caller(&self, name: &str, arguments: Value) {
        if let Some(caller) = &self.caller {
            caller.notify(name, arguments);
        }
    }

    /// Prints a line above any progress bars.
    fn line(&self, text: &str) {
        if !self.is_enabled {
            return;
        }
        match &self.bars {
            Some(bars) => bars.suspend(|| print_line(text)),
            None => print_line(text),
        }
    }

    fn begin_task(&self, name: &str, done: u64) -> ProgressTask {
        let now = Instant::now();
        ProgressTask {
            name: name.into(),
            started_at: now,
            done_at_start: done,
            last_logged_at: now,
            bar: self.bars.as_ref().map(|bars| bars.add(new_bar(name))),
        }
    }
}

fn new_bar(name: &str) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} [{bar:14}] {wide_msg}")
        .unwrap_or(ProgressStyle::default_bar());
    ProgressBar::no_length().with_style(style.progress_chars("=> ")).with_prefix(printable(name))
}

impl ProgressTask {
    /// Describes the task's progress, with the time left once that can be estimated.
    fn status(&self, done: u64, total: u64, detail: &str) -> String {
        if total == 0 {
            return format!("{done} {detail}");
        }
        let advanced = done.saturating_sub(self.done_at_start);
        let seconds_left =
            self.started_at.elapsed().as_secs_f64() * total.saturating_sub(done) as f64 / advanced as f64;
        match Duration::try_from_secs_f64(seconds_left) {
            Ok(left) if done < total => {
                format!("{done}/{total} {detail}, {} left", HumanDuration(left.min(MAX_TIME_LEFT)))
            }
            _ => format!("{done}/{total} {detail}"),
        }
    }
}

impl Reporter for Console {
    fn note(&self, text: &str) {
        self.line(text);
    }

    fn warn(&self, text: &str) {
        self.line(&format!("warning: {text}"));
    }

    fn progress(&self, name: &str, done: u64, total: u64, detail: &str) {
        if !self.is_enabled {
            return;
        }
        if let Some(caller) = &self.caller {
            return caller
                .notify("progress", json!({ "task": name, "done": done, "total": total, "detail": detail }));
        }
        let Ok(mut tasks) = self.tasks.lock() else { return };
        let index = tasks.iter().position(|task| task.name == name).unwrap_or_else(|| {
            tasks.push(self.begin_task(name, done));
            tasks.len() - 1
        });
        let task = &mut tasks[index];
        let status = task.status(done, total, detail);
        let is_finished = done == total;

        // Training always logs its first and last step, which show the loss. Other tasks log only if they are slow.
        let must_log = name == "training" && (done <= task.done_at_start || is_finished);
        if let Some(bar) = &task.bar
            && !is_finished
        {
            bar.set_length(if total == 0 { u64::MAX } else { total });
            bar.set_position(done);
            bar.set_message(printable(&status));
        } else if must_log || task.last_logged_at.elapsed() > LOG_INTERVAL {
            task.last_logged_at = Instant::now();
            self.line(&format!("{name} {status}"));
        }

        if is_finished && let Some(bar) = tasks.remove(index).bar {
            bar.finish_and_clear();
        }
    }

    fn wants_stop(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }
}

/// Prints a line on standard error with a single write, so that the lines of several ranks do not mix.
pub(super) fn print_line(text: &str) {
    let _blocked = blocked_on(Blocker::Resource("standard error".into()));
    let _ = io::stderr().write_all(format!("{}\n", printable(text)).as_bytes());
}

/// Escapes all control characters except newlines and tabs, so that the text of a file or a model cannot control the terminal.
pub(super) fn printable(text: &str) -> String {
    text.chars()
        .map(|letter| if is_plain(letter) { letter.into() } else { letter.escape_default().to_string() })
        .collect()
}

pub(super) fn print_error(error: &Error) {
    print_line(&format!("error: {error}"));
}

/// Lets `write` print a command's result on standard output. A pipe that closes early, as with `head`, is not an error.
pub(super) fn print_result(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    // A reader such as `less` may take any time.
    let _printing = blocked_on(Blocker::Unwatched);
    let mut out = WithoutControls(BufWriter::new(io::stdout().lock()));
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::Failure(format!("cannot print the result: {error}")))
        }
        _ => Ok(()),
    }
}

/// A writer of text that escapes control characters as JSON does, so that a result in JSON keeps its meaning.
struct WithoutControls<W>(W);

impl<W: Write> Write for WithoutControls<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(bytes);
        let mut start = 0;
        for (index, control) in text.char_indices().filter(|&(_, letter)| !is_plain(letter)) {
            write!(self.0, "{}\\u{:04x}", &text[start..index], control as u32)?;
            start = index + control.len_utf8();
        }
        self.0.write_all(&text.as_bytes()[start..]).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn is_plain(letter: char) -> bool {
    !letter.is_control() || "\n\t".contains(letter)
}
