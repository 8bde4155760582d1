//! Makes all ranks agree on the fast paths that have passed their checks.

use std::io::Write;

use super::Engine;
use super::kernels::{Checker, CheckerSettings, Rejection, Verdict, refusal};
use crate::error::Result;
use crate::ops::FastPaths;
use crate::ops::check::{ModelSizes, Scope};
use crate::torch::catch_out_of_memory;

impl Engine {
    /// Collective. Runs the short check, since a wrong kernel would waste a run without a sign.
    pub(super) fn require_valid_kernels(&mut self) -> Result<()> {
        if let Some(error) = &self.kernel_failure {
            self.warn(&format!(
                "zrl's fused kernels are not available, so libtorch's slower operators are used: {error}"
            ));
        }
        self.keep_valid_paths(Scope::StartUp)?;
        self.world.agree(catch_out_of_memory(|| {
            let copies = self.check_copies(false);
            copies.require_memory()?;
            if copies.is_good() {
                Ok(())
            } else {
                Err(refusal(&format!("{}: {}", copies.name, copies.describe())))
            }
        }))
    }

    /// Collective. Checks the fused kernels at a model's own widths, which decide the shapes of their launches.
    pub(super) fn check_kernels_at(&mut self, widths: ModelSizes) -> Result<()> {
        if self.compute.fast_paths() != FastPaths::NONE && !self.checked_widths.contains(&widths) {
            self.keep_valid_paths(Scope::Fused(widths))?;
            self.checked_widths.push(widths);
        }
        Ok(())
    }

    /// Collective. Turns off each fast path that fails the check on any rank. A device that fails it without any is refused.
    fn keep_valid_paths(&mut self, scope: Scope) -> Result<()> {
        self.world.enter("the check of the device");
        let settings = CheckerSettings::of(self.compute, &self.world.rank_info, scope);
        // The checks choose their own sizes of tiles, as they do in a helper process.
        let compute = self.compute.with_tiles(None, 0);
        let checker = Checker { settings, compute, time_limit: self.world.time_limit_of_a_helper() };
        let verdicts =
            self.world.all_gather_object(catch_out_of_memory(|| Verdict::recall_or_find(&checker)))?;

        for (rank, verdict) in verdicts.iter().enumerate() {
            for Rejection { path, reason } in &verdict.rejections {
                if self.compute.takes(*path) {
                    self.compute = self.compute.with_fast_paths(self.compute.fast_paths().without(*path));
                    let place = if verdicts.len() > 1 { format!(" on rank {rank}") } else { String::new() };
                    let way_back = verdict
                        .file
                        .as_ref()
                        .map(|file| format!(". To check again, delete {}", file.display()));
                    self.warn(&format!(
                        "the {} fail the check of {reason}{place}. All ranks use libtorch's slower operators in their place{}",
                        path.name(),
                        way_back.unwrap_or_default()
                    ));
                }
            }
        }
        Ok(())
    }

    /// An engine has no reporter, and a program that uses it as a library must learn of this too.
    fn warn(&mut self, text: &str) {
        if self.world.rank() == 0 {
            let _ = writeln!(std::io::stderr(), "warning: {text}");
        }
        self.warnings.push(text.into());
    }
}
