//! A user's folder with a recipe in it, and ways to run zrl there and read what it wrote.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde_json::Value;
use tch::Tensor;
use tempfile::{NamedTempFile, TempDir};

pub use crate::device::TestDevice;
use crate::script_server::run_script;

pub const ZRL: &str = env!("CARGO_BIN_EXE_zrl");
/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(180);

const RECIPE: &str = r#"
[model]
path = "fixtures/tied"
persist_below = 100
[data]
train = "fixtures/pairs.csv"
[train]
batch_size = 7
precision = "fp32"
[optimizer]
lr = 3e-3
[output]
dir = "run"
"#;

pub fn repository(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    assert!(path.exists(), "{} is missing: run `make test`", path.display());
    path
}

/// The metrics of a step that depend on the clock.
pub const TIMED_METRICS: [&str; 3] = ["seconds", "tokens_per_second", "mfu"];

pub struct Project(TempDir, TestDevice);

impl Project {
    /// Makes a project whose commands run on the device that `ZRL_TEST_DEVICE` names.
    pub fn new() -> Self {
        Self::on(TestDevice::chosen())
    }

    pub fn on(device: TestDevice) -> Self {
        let project = Self(TempDir::new().unwrap(), device);
        std::os::unix::fs::symlink(repository("target/fixtures"), project.path("fixtures")).unwrap();
        project.write("recipe.toml", RECIPE);
        project
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn copy(&self, from: impl AsRef<Path>, to: &str) {
        assert!(self.program("cp").arg("-r").arg(from.as_ref()).arg(to).status().unwrap().success());
    }

    /// Makes `model` a copy of a fixture, with these keys of its config changed.
    pub fn model_with(&self, fixture: &str, changes: Value) {
        let _ = fs::remove_dir_all(self.path("model"));
        self.copy(format!("fixtures/{fixture}"), "model");
        let mut config = self.json("model/config.json");
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.write("model/config.json", config.to_string());
    }

    /// Builds a command whose environment has only what keeps it inside this folder.
    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .current_dir(self.0.path())
            .env_clear()
            .env("HOME", self.0.path())
            .env("PATH", "/usr/bin:/bin");
        command.envs([("HF_HUB_OFFLINE", "1"), ("CUDA_VISIBLE_DEVICES", ""), ("OMP_NUM_THREADS", "1")]);
        command
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = self.program(ZRL);
        let arguments = arguments(line);
        let flag = arguments.iter().position(|&argument| argument == "--ranks");
        let ranks = flag.map_or(1, |flag| arguments[flag + 1].parse().unwrap());
        self.1.select(command.args(arguments), ranks);
        if self.1 != TestDevice::Cpu {
            self.share_compiled_kernels();
        }
        command
    }

    /// Links the cache of CUDA kernels to one for all tests, which would otherwise each spend seconds compiling them.
    fn share_compiled_kernels(&self) {
        let shared = Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels");
        fs::create_dir_all(&shared).unwrap();
        fs::create_dir_all(self.path(".cache/zrl")).unwrap();
        let _ = std::os::unix::fs::symlink(shared, self.path(".cache/zrl/kernels"));
    }

    pub fn start(&self, line: &str) -> Running {
        Running::new(&mut self.command(line))
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> Ended {
        self.start(line).ends_with(0, &[])
    }

    #[track_caller]
    pub fn refuses(&self, line: &str, words: &[&str]) {
        self.start(line).ends_with(2, words);
    }

    /// Runs a script of the repository, and returns what it prints.
    #[track_caller]
    pub fn python(&self, script: &str, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> String {
        let server_command = || {
            let mut command = self.program(repository(".venv/bin/python"));
            command.arg(repository("tests/script_server.py"));
            command
        };
        let mut argv = vec![repository(script).display().to_string()];
        argv.extend(arguments.into_iter().map(|argument| argument.as_ref().display().to_string()));
        run_script(server_command, self.0.path(), &argv)
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    pub fn lines(&self, name: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.path(name)).unwrap_or_default();
        text.split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// A metric of a run, from each line that has it.
    pub fn metric(&self, run: &str, name: &str) -> Vec<f64> {
        self.lines(&format!("{run}/metrics.jsonl")).iter().filter_map(|line| line[name].as_f64()).collect()
    }

    /// A run's metrics without their times.
    pub fn history(&self, run: &str) -> Vec<Value> {
        let mut lines = self.lines(&format!("{run}/metrics.jsonl"));
        for line in &mut lines {
            line.as_object_mut().unwrap().retain(|name, _| !TIMED_METRICS.contains(&name.as_str()));
        }
        lines
    }

    pub fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Reads the tensors of a safetensors file, or of all those in a folder.
    pub fn weights(&self, name: &str) -> BTreeMap<String, Tensor> {
        let files = self.names(name).into_iter().map(|file| format!("{name}/{file}")).chain([name.into()]);
        let files = files.filter(|file| file.ends_with(".safetensors"));
        let weights: BTreeMap<_, _> =
            files.flat_map(|file| Tensor::read_safetensors(self.path(&file)).unwrap()).collect();
        assert!(!weights.is_empty());
        weights
    }

    /// Returns the largest difference between two models' weights.
    pub fn distance(&self, one: &str, other: &str) -> f64 {
        let one = self.weights(one);
        let other = self.weights(other);
        assert!(one.keys().eq(other.keys()));
        // Equal infinities, which Gemma 4 stores as limits, have no gap.
        let gaps: Vec<_> = one
            .values()
            .zip(other.values())
            .map(|(one, other)| (one - other).masked_fill(&one.eq_tensor(other), 0).abs().max())
            .collect();
        Tensor::stack(&gaps, 0).max().double_value(&[])
    }

    pub fn wait_for_steps(&self, run: &str, steps: usize) {
        wait_until(|| self.metric(run, "loss").len() >= steps);
    }
}

/// Splits a command line. The command gets the recipe, and each `key=value` becomes a `--set`.
pub fn arguments(line: &str) -> Vec<&str> {
    let mut words = line.split_whitespace();
    let command = words.next().unwrap();
    let rest = words.flat_map(|word| word.contains('=').then_some("--set").into_iter().chain([word]));
    [command]
        .into_iter()
        .chain(
            (!["cache", "doctor", "export", "generate", "init", "report", "schema", "completions"]
                .contains(&command))
            .then_some("recipe.toml"),
        )
        .chain(rest)
        .collect()
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn assert_close(ours: &[f64], theirs: &[f64], tolerance: f64) {
    let is_close = |(ours, theirs): (&f64, &f64)| (ours - theirs).abs() <= tolerance * theirs.abs().max(1.0);
    assert!(
        !ours.is_empty() && ours.len() == theirs.len() && ours.iter().zip(theirs).all(is_close),
        "{ours:?}\n{theirs:?}"
    );
}

pub struct Running {
    child: Child,
    streams: [NamedTempFile; 2],
}

pub struct Ended {
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn new(command: &mut Command) -> Self {
        let streams = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let [stdout, stderr] =
            streams.each_ref().map(|file| File::options().append(true).open(file).unwrap());
        Self { child: command.stdout(stdout).stderr(stderr).spawn().unwrap(), streams }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The processes that it started, by rank.
    pub fn ranks(&self) -> Vec<u32> {
        let rank = |process: u32| {
            let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
            status.contains(&format!("PPid:\t{}\n", self.id())).then_some(())?;
            let environment = fs::read_to_string(format!("/proc/{process}/environ")).ok()?;
            Some((environment.split('\0').find_map(|pair| pair.strip_prefix("RANK="))?.to_owned(), process))
        };
        let processes =
            fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        processes.filter_map(rank).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.streams[1]).unwrap()
    }

    /// Waits for the end, and returns the exit status and standard error.
    pub fn end(mut self) -> (Option<i32>, String) {
        wait_until(|| self.child.try_wait().unwrap().is_some());
        (self.child.wait().unwrap().code(), self.stderr())
    }

    /// A failure must also come as exactly one message, with no trace.
    #[track_caller]
    pub fn ends_with(mut self, status: i32, words: &[&str]) -> Ended {
        wait_until(|| self.child.try_wait().unwrap().is_some());
        let stderr = self.stderr();
        assert_eq!(self.child.wait().unwrap().code(), Some(status), "{stderr}");
        assert!(words.iter().all(|word| stderr.contains(word)), "{stderr}");
        if [1, 2].contains(&status) {
            assert_eq!(stderr.lines().filter(|line| line.starts_with("error: ")).count(), 1, "{stderr}");
            assert!(
                ["panicked", "frame #", "Exception"].iter().all(|trace| !stderr.contains(trace)),
                "{stderr}"
            );
        }
        Ended { stdout: fs::read_to_string(&self.streams[0]).unwrap(), stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// One signal may have ended the process that the next is for.
pub fn signal(process: u32, signal: rustix::process::Signal) {
    let sent = rustix::process::kill_process(rustix::process::Pid::from_raw(process as i32).unwrap(), signal);
    assert!(matches!(sent, Ok(()) | Err(rustix::io::Errno::SRCH)));
}

pub fn is_alive(process: u32) -> bool {
    fs::read_to_string(format!("/proc/{process}/status")).is_ok_and(|status| !status.contains("State:\tZ"))
}
