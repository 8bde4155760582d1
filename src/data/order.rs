//! Chooses the held-out examples, and the order in which the rest are trained on.
//!
//! Both come from hashes of the seed, so they need no saved state and are the same in every version.

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Dataset, Example};
use crate::error::{Result, bad_input};
use crate::recipe::Recipe;

/// A subset of a dataset's examples, in file order. An example with a weight may appear several times.
pub(crate) struct Split {
    pub dataset: Rc<Dataset>,
    /// The indices of the examples in the dataset.
    members: Vec<usize>,
}

impl Split {
    pub fn whole(dataset: Dataset) -> Self {
        Self { members: (0..dataset.len()).collect(), dataset: Rc::new(dataset) }
    }

    /// Splits off about `fraction` of the examples, and returns the training split and the held-out split. Rows with
    /// the same prompt stay together.
    pub fn hold_out(self, fraction: f64, seed: u64) -> Result<(Self, Self)> {
        let Self { dataset, members } = self;
        let sort_key = |index: usize| xxh3_64_with_seed(&dataset.prompt_key(index).to_le_bytes(), seed);
        let mut sort_keys: Vec<_> = members.iter().map(|&index| sort_key(index)).collect();
        sort_keys.sort_unstable();
        let wanted = ((fraction * sort_keys.len() as f64).round() as usize).clamp(1, sort_keys.len());
        // The last prompt is always left to train on.
        let Some(&last_held) =
            sort_keys[..wanted].iter().rfind(|&sort_key| Some(sort_key) != sort_keys.last())
        else {
            bad_input!("data.eval cannot hold out a fraction, since every row has the same prompt");
        };
        let (held, left) = members.into_iter().partition(|&index| sort_key(index) <= last_held);
        Ok((Self { dataset: dataset.clone(), members: left }, Self { dataset, members: held }))
    }

    /// Returns those examples that came from the recipe's sources with these indices.
    pub fn of_sources(&self, sources: Range<usize>) -> Self {
        let ends = &self.dataset.summary.source_ends;
        let indices = sources.start.checked_sub(1).map_or(0, |before| ends[before])..ends[sources.end - 1];
        let members = self.members.iter().copied().filter(|index| indices.contains(index)).collect();
        Self { dataset: self.dataset.clone(), members }
    }

    /// Repeats each source's examples by its weight. For a weight of 2.5, all appear twice, and half of them, chosen by
    /// the seed, a third time.
    pub fn weighted(self, weights: &[f64], seed: u64) -> Self {
        let mut members = Vec::new();
        for (source, weight) in weights.iter().enumerate() {
            let mut own = self.of_sources(source..source + 1).members;
            if weight.fract() > 0.0 {
                own.sort_by_cached_key(|&index| xxh3_64_with_seed(&(index as u64).to_le_bytes(), seed));
            }
            let count = ((own.len() as f64 * weight).round() as usize).max(1);
            members.extend(own.into_iter().cycle().take(count));
        }
        members.sort_unstable();
        Self { members, ..self }
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn get(&self, index: usize) -> Example {
        self.dataset.get(self.members[index])
    }

    pub fn iter(&self) -> impl Iterator<Item = Example> {
        self.members.iter().map(|&index| self.dataset.get(index))
    }

    pub fn batches(&self, size: usize) -> impl ExactSizeIterator<Item = Vec<Example>> {
        self.members.chunks(size).map(|batch| batch.iter().map(|&index| self.dataset.get(index)).collect())
    }

    /// Yields examples at random, which may repeat. They depend on `key` alone.
    pub fn draws(&self, key: u64) -> impl Iterator<Item = Example> {
        // After so many draws, nearly every example has come up.
        let draws = 0..8 * self.len() as u64;
        draws.map(move |draw| {
            self.get((xxh3_64_with_seed(&draw.to_le_bytes(), key) % self.len() as u64) as usize)
        })
    }

    /// Returns those of these examples whose prompt does not occur in `other`.
    pub fn without_prompts_of(&self, other: &Self) -> Self {
        let theirs: BTreeSet<_> =
            other.members.iter().map(|&index| other.dataset.prompt_key(index)).collect();
        let is_own = |index: &usize| !theirs.contains(&self.dataset.prompt_key(*index));
        Self { dataset: self.dataset.clone(), members: self.members.iter().copied().filter(is_own).collect() }
    }
}

/// Chooses the batch of each step. An epoch's last batch may be smaller.
pub(crate) struct BatchSampler {
    examples: usize,
    batch_size: usize,
    /// The seed for shuffling, or `None` to keep the file's order.
    seed: Option<u64>,
    /// The most recent epoch with its order of examples, which is kept so that it is computed once.
    epoch: Option<(u64, Vec<usize>)>,
}

impl BatchSampler {
    pub fn new(examples: usize, batch_size: usize, seed: Option<u64>) -> Self {
        Self { examples, batch_size: batch_size.min(examples), seed, epoch: None }
    }

    /// Returns the sampler with which a recipe trains on `split`.
    pub fn of_recipe(recipe: &Recipe, split: &Split) -> Self {
        Self::new(split.len(), recipe.train.batch_size, recipe.data.shuffle.then_some(recipe.train.seed))
    }

    pub fn steps_per_epoch(&self) -> u64 {
        self.examples.div_ceil(self.batch_size) as u64
    }

    /// Returns the examples of `step`, which counts from 1.
    pub fn batch(&mut self, step: u64, split: &Split) -> Vec<Example> {
        let epoch = (step - 1) / self.steps_per_epoch();
        let index = ((step - 1) % self.steps_per_epoch()) as usize;
        self.epoch.take_if(|(known, _)| *known != epoch);
        let (_, order) = self.epoch.get_or_insert_with(|| {
            let mut order: Vec<_> = (0..self.examples).collect();
            if let Some(seed) = self.seed {
                order.sort_by_cached_key(|&index| {
                    xxh3_64_with_seed(&[epoch, index as u64].map(u64::to_le_bytes).concat(), seed)
                });
            }
            (epoch, order)
        });
        order
            .iter()
            .skip(index * self.batch_size)
            .take(self.batch_size)
            .map(|&index| split.get(index))
            .collect()
    }
}
