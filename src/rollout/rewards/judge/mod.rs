//! The reward of the kind `judge`: a language model that says which of two answers is better by the user's rubric.
//!
//! Judges favour one of the two positions, so each pair is shown in both orders. prompt.rs writes the question and reads the verdict,
//! and client.rs makes the requests, with retries and a cache.

mod client;
mod prompt;

use std::collections::HashMap;

use serde_json::Value;

use super::Rollout;
use crate::activity::notify;
use crate::data::data_uri_of;
use crate::error::Result;
use crate::objective::statistics::mean;
use crate::recipe::{Recipe, RewardRule};
use client::JudgeClient;

const OPPONENTS: usize = 4;

pub(crate) struct Judge<'run> {
    rule: &'run RewardRule,
    client: JudgeClient<'run>,
}

/// Two answers to one prompt, which is a text or a list of messages.
pub(crate) struct Question<'texts> {
    pub prompt: &'texts Value,
    /// The path or the data URI of each of the prompt's images.
    pub images: Vec<String>,
    pub answers: [&'texts str; 2],
}

impl<'run> Judge<'run> {
    pub fn new(rule: &'run RewardRule, recipe: &Recipe) -> Self {
        Self { rule, client: JudgeClient::new(rule, recipe) }
    }

    /// Returns the first answer's share of the two verdicts on each question, from 0 to 1. It is `None` if either cannot be read.
    pub fn first_shares(&self, questions: &[Question]) -> Result<Vec<Option<f64>>> {
        let rubric = self.rule.rubric.as_deref().unwrap_or_default();
        let differs = |question: &&Question| question.answers[0] != question.answers[1];
        let mut conversations = Vec::new();
        for Question { prompt, images, answers: [first, second] } in questions.iter().filter(differs) {
            let images = images.iter().map(|image| data_uri_of(image)).collect::<Result<Vec<_>, _>>();
            let images = images.map_err(|reason| self.client.failure(&reason))?;
            let ask =
                |order: [&str; 2]| prompt::with_images(prompt::messages(rubric, prompt, order), &images);
            conversations.extend([[*first, second], [second, first]].map(ask));
        }
        let verdicts = self.client.verdicts(&conversations)?;
        if let unreadable @ 1.. = verdicts.iter().filter(|verdict| verdict.is_none()).count() {
            let fault = format!("{unreadable} of its {} replies end with no verdict", verdicts.len());
            if 2 * unreadable > verdicts.len() {
                return Err(self
                    .client
                    .failure(&format!("{fault}. Choose a stronger model, or raise options.max_tokens")));
            }
            notify(&format!(
                "warning: the judge `{}` leaves out some pairs, since {fault}",
                self.rule.name()
            ));
        }

        let mut both_orders = verdicts.chunks(2);
        let share = |question: &Question| match differs(&question) {
            true => both_orders.next().and_then(|own| Some((own[0]? + 1.0 - own[1]?) / 2.0)),
            false => Some(0.5),
        };
        Ok(questions.iter().map(share).collect())
    }

    /// Returns each sample's share of wins: against its `reference` if the rule has a column, and otherwise against other samples of
    /// its prompt. It is `None` for a sample that has no verdict.
    pub(super) fn grade(
        &self,
        samples: &[Rollout],
        reference: impl Fn(&Rollout) -> String,
    ) -> Result<Vec<Option<f64>>> {
        let question = |index: usize, other| Question {
            prompt: samples[index].prompt(),
            images: samples[index].prompt.images(),
            answers: [&samples[index].completion.text, other],
        };
        if !self.rule.is_pairwise() {
            let references: Vec<_> = samples.iter().map(reference).collect();
            let questions: Vec<_> =
                references.iter().enumerate().map(|(index, text)| question(index, text)).collect();
            return self.first_shares(&questions);
        }

        let mut groups: HashMap<_, Vec<usize>> = HashMap::new();
        for (index, sample) in samples.iter().enumerate() {
            // Each line of a file of completions is a row of its own, so only sampled groups are told apart by their rows.
            let row = sample.trajectory.map(|_| sample.prompt.row);
            groups.entry((row, sample.prompt.prompt(), sample.prompt.images())).or_default().push(index);
        }
        let opponents = self.rule.opponents.unwrap_or(OPPONENTS);
        let pairs: Vec<_> = groups.values().flat_map(|group| pairs_in_ring(group, opponents)).collect();
        let questions: Vec<_> =
            pairs.iter().map(|&[first, second]| question(first, &samples[second].completion.text)).collect();
        let mut shares = vec![Vec::new(); samples.len()];
        for (&[first, second], share) in pairs.iter().zip(self.first_shares(&questions)?) {
            shares[first].extend(share);
            shares[second].extend(share.map(|share| 1.0 - share));
        }
        Ok(shares.iter().map(|own| Some(mean(own)).filter(|mean| !mean.is_nan())).collect())
    }
}

/// Seats `group` in a ring, and pairs each member with its nearest `opponents`, half of them on each side.
fn pairs_in_ring(group: &[usize], opponents: usize) -> Vec<[usize; 2]> {
    let size = group.len();
    let mut pairs = Vec::new();
    for distance in 1..=(opponents / 2).min(size / 2) {
        // Two members that sit opposite each other would otherwise meet twice.
        let seats = if 2 * distance == size { distance } else { size };
        pairs.extend((0..seats).map(|seat| [group[seat], group[(seat + distance) % size]]));
    }
    pairs
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_completion_meets_equally_many_others_once() {
        for size in 1..10 {
            let pairs = pairs_in_ring(&Vec::from_iter(0..size), 4);
            assert_eq!(
                BTreeSet::from_iter(pairs.iter().map(|&pair| BTreeSet::from(pair))).len(),
                pairs.len()
            );
            for member in 0..size {
                assert_eq!(pairs.iter().filter(|pair| pair.contains(&member)).count(), 4.min(size - 1));
            }
        }
    }
}
