//! Fits an example into `max_length`: the prompt's start goes first, and the answers' ends last.

use crate::data::Example;
use crate::data::summary::Fate;
use crate::recipe::{DataSettings, Overlong};

pub(in crate::data) struct Limits {
    max_length: usize,
    min_prompt: usize,
    overlong: Overlong,
    bos: Option<u32>,
}

impl Limits {
    pub fn new(settings: &DataSettings, bos: Option<u32>) -> Self {
        let min_prompt = settings.min_prompt_length.unwrap_or(settings.max_length / 4).max(1);
        Self { max_length: settings.max_length, min_prompt, overlong: settings.overlong, bos }
    }

    /// Adds to `fates` what was cut, or says why the example is dropped.
    pub fn fit(&self, example: &mut Example, fates: &mut Vec<Fate>) -> Result<(), Fate> {
        let Example { prompt, answers, unscored, .. } = example;
        let longest = answers.iter().map(Vec::len).max().unwrap_or(0);
        if prompt.len() + longest <= self.max_length {
            return Ok(());
        }
        if self.overlong == Overlong::Drop {
            return Err(Fate::TooLong);
        }
        let room =
            self.max_length - self.max_length.saturating_sub(longest).max(self.min_prompt).min(prompt.len());
        // Context that no answer follows is of no use, so its room goes back to the prompt.
        let room = unscored
            .iter()
            .find(|range| range.start < room && room <= range.end)
            .map_or(room, |range| range.start);
        if longest > room {
            unscored.retain(|range| range.end < room);
            answers.iter_mut().for_each(|answer| answer.truncate(room));
            fates.push(Fate::AnswerCut);
        }
        if let excess @ 1.. = (prompt.len() + longest.min(room)).saturating_sub(self.max_length) {
            let start = usize::from(prompt.first() == self.bos.as_ref());
            prompt.drain(start..start + excess);
            fates.push(Fate::PromptCut);
        }
        Ok(())
    }
}
