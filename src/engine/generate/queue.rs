//! The interface of anything that completes many prompts at once, in any order.

use super::sequence::{Generated, Prompt};
use crate::error::Result;

pub(crate) trait CompletionQueue {
    /// Queues a prompt, whose completion of at most `max_tokens` tokens a later `step` returns under `id`.
    fn submit_with_limit(&mut self, id: usize, prompt: &Prompt, max_tokens: usize) -> Result<()>;

    /// Returns the most tokens in a completion whose prompt has no limit of its own.
    fn max_tokens(&self) -> usize;

    fn submit(&mut self, id: usize, prompt: &Prompt) -> Result<()> {
        self.submit_with_limit(id, prompt, self.max_tokens())
    }

    fn is_idle(&self) -> bool;

    /// Does a short piece of work, and returns the completions that have ended.
    fn step(&mut self) -> Result<Vec<(usize, Generated)>>;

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
