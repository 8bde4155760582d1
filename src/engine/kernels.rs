//! Chooses the fast paths of a GPU. All ranks take those that compile and pass their checks on every rank.

use std::io::Write;

use super::Engine;
use crate::error::{Error, Result};
use crate::ops::FastPaths;
use crate::ops::check::{CheckResult, Scope, Widths};
use crate::torch::catch_out_of_memory;

impl Engine {
    /// Collective. Runs the short check, since a wrong kernel would waste a run without a sign.
    pub(super) fn require_valid_kernels(&mut self) -> Result<()> {
        if let Some(error) = &self.kernel_failure {
            self.warn(&format!(
                "zrl's fused kernels are not available, so libtorch's slower operators are used: {error}"
            ));
        }
        let copies = self.check_copies(false);
        self.world.agree(if copies.is_good() {
            Ok(())
        } else {
            copies.require_memory().and(Err(refusal(&copies, false)))
        })?;
        self.keep_valid_paths(Scope::StartUp)
    }

    /// Collective. Checks the fused kernels at a model's own widths, which decide the shapes of their launches.
    pub(super) fn check_kernels_at(&mut self, widths: Widths) -> Result<()> {
        if self.compute.fast_paths() != FastPaths::NONE && !self.checked_widths.contains(&widths) {
            self.keep_valid_paths(Scope::Fused(widths))?;
            self.checked_widths.push(widths);
        }
        Ok(())
    }

    /// Turns off each fast path that fails the check. A device that fails it without any is refused.
    fn keep_valid_paths(&mut self, scope: Scope) -> Result<()> {
        let wanted = self.compute.fast_paths();
        if self.first_mismatch(wanted, scope)?.is_none() {
            return Ok(());
        }
        if let Some(result) = self.first_mismatch(FastPaths::NONE, scope)? {
            return Err(refusal(&result, wanted != FastPaths::NONE));
        }

        let mut valid = FastPaths::NONE;
        for path in wanted.iter() {
            match self.first_mismatch(valid.with(path), scope)? {
                None => valid = valid.with(path),
                Some(result) => self.warn(&format!(
                    "the {} fail the check of {}: {}. All ranks use libtorch's slower operators in their place",
                    path.name(),
                    result.name,
                    result.describe()
                )),
            }
        }
        self.compute = self.compute.with_fast_paths(valid);
        Ok(())
    }

    /// Collective. Switches to `paths`, and returns the first check that then fails on any rank.
    fn first_mismatch(&mut self, paths: FastPaths, scope: Scope) -> Result<Option<CheckResult>> {
        self.compute = self.compute.with_fast_paths(paths);
        Ok(catch_out_of_memory(|| self.check_itself(scope))?.into_iter().find(|result| !result.is_good()))
    }

    /// An engine has no reporter, and a program that uses it as a library must learn of this too.
    fn warn(&self, text: &str) {
        if self.world.rank() == 0 {
            let _ = writeln!(std::io::stderr(), "warning: {text}");
        }
    }
}

fn refusal(result: &CheckResult, ran_fused_kernels: bool) -> Error {
    // After a fault such as an illegal address, CUDA fails every later call of the process.
    let way_out =
        if ran_fused_kernels { ", and train.kernels = \"libtorch\" rules out zrl's own kernels" } else { "" };
    Error::Failure(format!(
        "this device fails the check of {}: {}. Nothing was trained; `zrl doctor` shows all checks{way_out}",
        result.name,
        result.describe()
    ))
}
