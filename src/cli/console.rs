//! Progress and messages on standard error, and results on standard output.
//!
//! Nothing here panics on a closed stream: a run must outlive its terminal.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, MultiProgress, ProgressBar, ProgressStyle};

use crate::error::{Error, Result};
use crate::reporter::Reporter;

/// In a log file, a task gets a line this often.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Console {
    /// Only one rank speaks.
    is_enabled: bool,
    bars: Option<MultiProgress>,
    tasks: Mutex<Vec<ProgressTask>>,
    stop: Arc<AtomicBool>,
}

struct ProgressTask {
    name: String,
    /// When it was first heard of, and how much it had done by then, as after a resume.
    first: (Instant, u64),
    last_line: Instant,
    bar: Option<ProgressBar>,
}

impl Console {
    pub fn new(is_enabled: bool) -> Self {
        let bars = io::stderr().is_terminal().then(MultiProgress::new).filter(|bars| !bars.is_hidden());
        Self { is_enabled, bars, tasks: Mutex::default(), stop: Arc::default() }
    }

    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        self.stop.clone()
    }

    fn line(&self, text: &str) {
        match &self.bars {
            _ if !self.is_enabled => {}
            Some(bars) => bars.suspend(|| print_line(text)),
            None => print_line(text),
        }
    }

    fn begin(&self, name: &str, done: u64) -> ProgressTask {
        let style = ProgressStyle::with_template("{prefix} [{bar:14}] {wide_msg}")
            .unwrap_or(ProgressStyle::default_bar());
        let bar =
            || ProgressBar::no_length().with_style(style.progress_chars("=> ")).with_prefix(name.to_owned());
        let now = Instant::now();
        ProgressTask {
            name: name.into(),
            first: (now, done),
            last_line: now,
            bar: self.bars.as_ref().map(|bars| bars.add(bar())),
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
        let (true, Ok(mut tasks)) = (self.is_enabled, self.tasks.lock()) else { return };
        let index = tasks.iter().position(|task| task.name == name).unwrap_or_else(|| {
            tasks.push(self.begin(name, done));
            tasks.len() - 1
        });
        let task = &mut tasks[index];
        let (since, advanced) = (task.first.0.elapsed(), done.saturating_sub(task.first.1));
        let left = Duration::try_from_secs_f64(
            since.as_secs_f64() * total.saturating_sub(done) as f64 / advanced as f64,
        );
        let status = match left {
            _ if total == 0 => format!("{done} {detail}"),
            Ok(left) if done < total => format!(
                "{done}/{total} {detail}, {} left",
                HumanDuration(left.min(Duration::from_secs(1 << 32)))
            ),
            _ => format!("{done}/{total} {detail}"),
        };
        // A quick side task is not worth a line. One that has a loss to show always is.
        let must_log = name == "training" && (advanced == 0 || done == total);
        if let Some(bar) = task.bar.as_ref().filter(|_| done != total) {
            bar.set_length(if total == 0 { u64::MAX } else { total });
            bar.set_position(done);
            bar.set_message(status);
        } else if must_log || task.last_line.elapsed() > LOG_INTERVAL {
            task.last_line = Instant::now();
            self.line(&format!("{name} {status}"));
        }
        if done == total {
            tasks.remove(index).bar.iter().for_each(ProgressBar::finish_and_clear);
        }
    }

    fn wants_stop(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }
}

/// In one write, so that the lines of several ranks do not mix.
pub(super) fn print_line(text: &str) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Control characters but for line ends and tabs are spelt out, so that a model's text cannot drive the terminal.
pub(super) fn printable(text: &str) -> String {
    let is_plain = |letter: char| !letter.is_control() || "\n\t".contains(letter);
    text.chars()
        .map(|letter| if is_plain(letter) { letter.into() } else { letter.escape_default().to_string() })
        .collect()
}

pub(super) fn print_error(error: &Error) {
    print_line(&format!("error: {error}"));
}

/// A reader that has seen enough, such as `head`, is no error.
pub(super) fn print_result(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::Failure(format!("cannot print the result: {error}")))
        }
        _ => Ok(()),
    }
}
