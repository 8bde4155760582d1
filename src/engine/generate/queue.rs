//! The interface of anything that completes many prompts at once, in any order.

use super::sequence::{Generated, Prompt};
use crate::error::{Error, Result};

pub(crate) trait CompletionQueue {
    /// Queues a prompt, whose completion a later `step` returns under `id`.
    fn submit(&mut self, id: usize, prompt: &Prompt) -> Result<()>;

    /// Queues a turn of at most `max_tokens` tokens of the episode `id`. The prompt of its next turn will begin with this one's
    /// prompt and completion, so their cache is worth keeping until `end_episode`.
    fn submit_turn(&mut self, id: usize, prompt: &Prompt, max_tokens: usize) -> Result<()>;

    fn end_episode(&mut self, _id: usize) {}

    fn is_idle(&self) -> bool;

    /// Returns whether `step` has work that it need not wait for.
    fn is_ready(&mut self) -> bool {
        !self.is_idle()
    }

    /// Does a short piece of work, and returns the completions that have ended.
    fn step(&mut self) -> Result<Vec<(usize, Generated)>>;

    /// Returns whether other ranks cannot sample without this one, which must then call `stand_by` where it would wait.
    fn is_needed_by_other_ranks(&self) -> bool {
        false
    }

    /// Runs this rank's experts for one pass of the other ranks, or pauses briefly if they have none.
    fn stand_by(&self) -> Result<()> {
        Ok(())
    }

    /// Lets the ranks that need this one's experts finish their work. Every rank must call this before it waits for the others, with its
    /// own `failure` if it has had one. An error from here cannot be shared with them, since they are in the middle of a pass.
    fn serve_other_ranks(&self, _failure: Option<&Error>) -> Result<()> {
        Ok(())
    }

    /// Completes all `prompts`, and returns the completions in their order.
    fn complete(&mut self, prompts: &[Prompt]) -> Result<Vec<Generated>> {
        for (id, prompt) in prompts.iter().enumerate() {
            self.submit(id, prompt)?;
        }
        let mut completions = vec![Generated::default(); prompts.len()];
        while !self.is_idle() {
            for (id, generated) in self.step()? {
                completions[id] = generated;
            }
        }
        Ok(completions)
    }
}
