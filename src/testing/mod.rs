//! Helpers for the unit tests, which find fixtures and run a test's body on real processes as ranks.

mod device;

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

pub use device::TestDevice;

use crate::distributed::World;
use crate::distributed::launcher::nccl_settings_on_a_shared_gpu;
use crate::torch::Store;
use crate::torch::memory::live_tensor_bytes;

const TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(10);
/// The environment variable that names the ranks' shared folder. A process that has it is a rank.
const SCRATCH_VARIABLE: &str = "ZRL_TEST_SCRATCH";

/// Returns the path of a fixture that `tests/oracle` wrote.
pub fn fixture(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/fixtures").join(name);
    assert!(path.exists(), "{} is missing: run `make test`", path.display());
    path
}

/// Runs `body` on every rank, once for each world size in `sizes`, on the device that `ZRL_TEST_DEVICE` names. Each
/// rank is a new process that runs the calling test again. `body` gets a folder that the ranks share.
pub fn on_ranks<Body: FnOnce(&World, &Path)>(sizes: &[usize], body: Body) {
    on_ranks_of(TestDevice::chosen(), sizes, body);
}

/// Runs `body` like [`on_ranks`], but always on `device`.
pub fn on_ranks_of<Body: FnOnce(&World, &Path)>(device: TestDevice, sizes: &[usize], body: Body) {
    if let Some(scratch) = std::env::var_os(SCRATCH_VARIABLE) {
        return run_as_rank(body, scratch.as_ref());
    }
    for &size in sizes {
        let printed = start_ranks::<Body>(device, size, &[]);
        assert_eq!(printed.matches(" 1 passed").count(), size, "on {size} ranks:\n{printed}");
        print!("{printed}");
    }
}

/// Asserts that the simulated GPU catches a mistake, which `body` makes if its second argument is true. `body` must
/// pass without the mistake, and must fail with `words` in its output with it.
pub fn assert_simulator_catches<Body: FnOnce(&World, bool)>(size: usize, words: &str, body: Body) {
    const MISTAKE: &str = "ZRL_TEST_MISTAKE";
    if let Some(scratch) = std::env::var_os(SCRATCH_VARIABLE) {
        return run_as_rank(|world, _| body(world, std::env::var_os(MISTAKE).is_some()), scratch.as_ref());
    }
    let printed = start_ranks::<Body>(TestDevice::Simulator, size, &[]);
    assert_eq!(printed.matches(" 1 passed").count(), size, "without the mistake:\n{printed}");
    let printed = start_ranks::<Body>(TestDevice::Simulator, size, &[(MISTAKE, "1")]);
    assert!(printed.contains(words) && !printed.contains(" 1 passed"), "with the mistake:\n{printed}");
}

fn run_as_rank(body: impl FnOnce(&World, &Path), scratch: &Path) {
    let world = World::from_env(TIMEOUT).unwrap();
    body(&world, scratch);
    world.all_gather_object(Ok(())).unwrap();
}

/// Runs the test in which the closure `Body` is written, and returns all that its ranks print.
fn start_ranks<Body>(device: TestDevice, size: usize, variables: &[(&str, &str)]) -> String {
    let test = std::any::type_name::<Body>().trim_start_matches("zrl::").trim_end_matches("::{{closure}}");
    let scratch = tempfile::tempdir().unwrap();

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let _store = Store::serve(listener, TIMEOUT).unwrap();

    let printed = tempfile::NamedTempFile::new().unwrap();
    let log = || File::options().append(true).open(&printed).unwrap();
    let start = |rank: usize| {
        let numbers =
            [("RANK", rank), ("WORLD_SIZE", size), ("MASTER_PORT", port.into()), ("OMP_NUM_THREADS", 1)];
        let mut command = Command::new(std::env::current_exe().unwrap());
        device.select(&mut command, size);
        if device.is_shared_by(size) {
            command.envs(nccl_settings_on_a_shared_gpu(rank));
        }
        command
            .args(["--exact", test, "--include-ignored", "--nocapture"])
            .envs(numbers.map(|(name, number)| (name, number.to_string())))
            .envs(variables.iter().copied())
            .env("TORCHELASTIC_USE_AGENT_STORE", "True")
            .env(SCRATCH_VARIABLE, scratch.path());
        command.stdout(log()).stderr(log()).spawn().unwrap()
    };
    wait_or_kill_all((0..size).map(start).collect());
    fs::read_to_string(&printed).unwrap()
}

/// Waits for the ranks, and kills the rest once one fails or time runs out. Ranks wait for each other without a
/// timeout, so the survivors would otherwise hang.
fn wait_or_kill_all(mut ranks: Vec<Child>) {
    let began = Instant::now();
    while began.elapsed() < 3 * TIMEOUT {
        let exits: Vec<_> = ranks.iter_mut().map(|rank| rank.try_wait().unwrap()).collect();
        if exits.iter().all(Option::is_some) || exits.iter().flatten().any(|status| !status.success()) {
            break;
        }
        sleep(POLL);
    }
    for mut rank in ranks {
        let _ = rank.kill();
        rank.wait().unwrap();
    }
}

/// Returns the bytes in all CPU tensors, once Gloo's threads have released the buffers of finished collectives.
pub fn settled_tensor_bytes() -> usize {
    let running_threads = || {
        let states =
            fs::read_dir("/proc/self/task").unwrap().flatten().map(|task| task.path().join("status"));
        states.filter(|path| fs::read_to_string(path).is_ok_and(|text| text.contains("State:\tR"))).count()
    };
    let began = Instant::now();
    loop {
        assert!(began.elapsed() < TIMEOUT, "another thread never becomes idle");
        let bytes = live_tensor_bytes();
        sleep(POLL);
        if running_threads() == 1 && bytes == live_tensor_bytes() {
            return bytes;
        }
    }
}
