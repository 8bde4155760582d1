//! Signals, dead and frozen ranks, and a disk that takes no more.

use rustix::process::Signal;

use super::liveness::with_fault;
use crate::project::*;

const ENDLESS: &str = "dpo train.max_steps=1000000 optimizer.lr=1e-5";

#[test]
fn each_signal_finishes_the_step_and_saves() {
    let project = Project::new();
    // To one process, to the launcher, to one rank, and to all as a terminal or a scheduler does.
    let cases: [(_, _, &[usize]); _] = [
        (1, Signal::TERM, &[0]),
        (2, Signal::TERM, &[0]),
        (2, Signal::USR1, &[2]),
        (2, Signal::INT, &[0, 1, 2]),
    ];
    for (ranks, sent, receivers) in cases {
        let before = project.metric("run", "loss").len();
        let running = project.start(&format!("{ENDLESS} --ranks {ranks}"));
        project.wait_for_steps("run", before + 2);
        let processes = [vec![running.id()], running.ranks()].concat();
        receivers.iter().for_each(|&receiver| signal(processes[receiver], sent));
        running.ends_with(75, &["The same command resumes"]);
        let steps = project.metric("run", "step");
        assert!(steps.iter().zip(1..).all(|(&step, expected)| step == f64::from(expected)));
        assert!(project.path(&format!("run/checkpoints/step-{}", steps.len())).exists());
    }
}

#[test]
fn a_second_ctrl_c_stops_at_once() {
    let project = Project::new();
    let running = project.start(&format!("{ENDLESS} --ranks 2"));
    project.wait_for_steps("run", 1);
    let ranks = running.ranks();
    // The step can now never finish.
    signal(ranks[1], Signal::STOP);
    signal(running.id(), Signal::INT);
    wait_until(|| running.stderr().contains("Ctrl-C again"));
    signal(running.id(), Signal::INT);
    running.ends_with(130, &[]);
    wait_until(|| !ranks.iter().copied().any(is_alive));
}

#[test]
fn ctrl_c_before_the_first_step_leaves_the_old_run_alone() {
    let project = Project::new();
    project.run("dpo");
    // The new run's first read is held until the mark is removed, and it catches signals by then.
    let running =
        Running::new(&mut with_fault(&project, "sft --overwrite", ["held", "read", "0", "*/pairs.csv"]));
    wait_until(|| project.path("mark").exists());
    signal(running.id(), Signal::INT);
    wait_until(|| running.stderr().contains("Ctrl-C again"));
    std::fs::remove_file(project.path("mark")).unwrap();
    running.ends_with(75, &["nothing changed"]);
    assert_eq!(project.json("run/run.json")["status"], "finished");
}

#[test]
fn no_rank_outlives_a_killed_launcher() {
    let project = Project::new();
    let running = project.start(&format!("{ENDLESS} --ranks 3"));
    project.wait_for_steps("run", 1);
    let ranks = running.ranks();
    assert_eq!(ranks.len(), 3);
    signal(running.id(), Signal::KILL);
    wait_until(|| !ranks.iter().copied().any(is_alive));
}

#[test]
fn a_dead_or_frozen_rank_is_named_and_ends_the_others() {
    for (rank, sent, words) in [
        (1, Signal::KILL, "rank 1 was killed by SIGKILL"),
        (2, Signal::STOP, "rank 2 has been silent for 8s"),
        (0, Signal::STOP, "rank 0 has been silent for 8s"),
    ] {
        let project = Project::new();
        let running = project.start(&format!("{ENDLESS} --ranks 3 train.timeout=8s"));
        project.wait_for_steps("run", 1);
        let ranks = running.ranks();
        signal(ranks[rank], sent);
        running.ends_with(1, &[words]);
        assert!(!ranks.into_iter().any(is_alive));
    }
}

#[test]
fn a_save_that_fails_leaves_the_last_checkpoint_whole() {
    let project = Project::new();
    let line = "dpo train.save_every=1 train.keep_last=1 --ranks 2";
    project.run(&format!("{line} output.dir=unbroken"));
    project.start(&format!("{line} train.max_time=1ms")).ends_with(75, &[]);
    // A limit on the size of files stands in for a full disk, which takes privileges to set up.
    let mut limited = project.program("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 100; exec \"$@\"", "sh", ZRL]).args(arguments(line));
    Running::new(&mut limited).ends_with(1, &["step 2 was not saved", "File too large", "step 1 is intact"]);
    assert_eq!(project.names("run/checkpoints"), ["step-1"]);
    project.run(line);
    assert_eq!(project.distance("run/model", "unbroken/model"), 0.0);
}
