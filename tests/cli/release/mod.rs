//! Holds today's program to the promises of version 0.1.0: what users stored still opens, and what they wrote against
//! its interface still works.
//!
//! The fixtures of these tests were made by that release, and must never be written again. If a test here fails, mend
//! the program.

#[path = "../../fixtures/interface-v1/api.rs"]
mod api;
mod facts;
mod interface;
mod stored_runs;

use std::process::Command;

use crate::project::*;

/// Makes a project that holds a copy of tests/fixtures/runs-v1, and the model that those runs began with.
fn project_with_stored_runs() -> Project {
    let project = Project::new();
    project.copy(repository("tests/fixtures/runs-v1/."), ".");
    project.copy(repository("tests/fixtures/checkpoint-v1/model"), "model");
    project
}

/// Builds a zrl command with exactly the arguments in `line`. The command computes on the CPU, whatever device the
/// other tests use, since the release's numbers come from a CPU.
fn zrl_command(project: &Project, line: &str) -> Command {
    let mut command = project.program(ZRL);
    command.args(line.split_whitespace());
    command
}

/// Runs a zrl command that must succeed.
#[track_caller]
fn zrl(project: &Project, line: &str) -> Ended {
    Running::new(&mut zrl_command(project, line)).ends_with(0, &[])
}
