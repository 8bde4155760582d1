//! A model that has been all-gathered whole, with its KV cache.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use tch::Tensor;

use crate::engine::comm::CommScheduler;
use crate::engine::schedule::{Event, PassKind, schedule};
use crate::engine::{Engine, GenerationSize, Model};
use crate::error::Result;
use crate::model::{ModelSpec, ParamRole};
use crate::ops::{Compute, Graph, OpKind, ParamId, StageCache, StageOutputs, Weights};
use crate::pack::{CommonPrefix, Pack, PreparedPack};

/// All of a model's weights on this rank. Generation needs no collective, and no update can come while this lives.
pub(crate) struct GatheredModel<'model> {
    pub(super) spec: &'model ModelSpec,
    pub(super) compute: Compute,
    pub(super) size: GenerationSize,
    stages: Vec<Weights>,
    /// The tensors of the current pass, which all `stages` share.
    prepared: Rc<RefCell<PreparedPack>>,
    /// Whether there is room for dense copies of the matrices that are quantised or have an adapter.
    has_room_to_merge: bool,
}

impl Engine {
    /// Collective. All-gathers every unit of the model, after which each rank generates alone.
    pub(crate) fn gather<'model>(
        &mut self,
        model: &'model mut Model,
        size: GenerationSize,
    ) -> Result<GatheredModel<'model>> {
        self.require_usable(model)?;
        self.world.enter("the sampling");
        let events = schedule(&model.spec, &model.layouts(), &model.stage_units, PassKind::GatherAll);

        self.interrupted = true;
        let mut comm = CommScheduler::new(self, model);
        let mut stages = Vec::new();
        let prepared = Rc::<RefCell<PreparedPack>>::default();
        for event in events {
            match event {
                Event::Transfer(transfer) => comm.perform(transfer)?,
                Event::Forward(stage) => stages.push(Weights {
                    profile: self.profile.clone(),
                    prepared: prepared.clone(),
                    ..comm.weights(stage)?
                }),
                Event::Loss | Event::Backward(_) => {}
            }
        }
        comm.finish()?;
        self.interrupted = false;
        self.profile.ended(OpKind::Waiting);

        let spec = &model.spec;
        let merged = (0..spec.stages.len()).flat_map(|stage| matrices_to_merge(spec, stage));
        let lengths: Vec<_> = merged.map(|id| spec.params[id.0].len()).collect();
        // Merging one matrix takes three arrays of its size, of four bytes an element.
        let bytes = lengths.iter().sum::<usize>() * self.compute.kind.elt_size_in_bytes()
            + 12 * lengths.iter().max().unwrap_or(&0);
        // A host's memory is shared with other programs, and running out of it kills the process.
        let is_modest = self.compute.device.is_cuda() || bytes as u64 <= self.free_bytes() / 4;
        let has_room_to_merge = bytes > 0 && is_modest && self.has_room_to_generate(model, size, bytes);
        Ok(GatheredModel { spec, compute: self.compute, size, stages, prepared, has_room_to_merge })
    }
}

impl GatheredModel<'_> {
    /// Gives each stage an empty cache. Where there is room, it also dequantises the weights and merges the adapter.
    pub(super) fn prepare(&mut self) -> Result<()> {
        let spec = self.spec;
        for (stage, weights) in self.stages.iter_mut().enumerate() {
            weights.cache = Some(RefCell::new(StageCache::new(self.size.cache())));
            let matrices = matrices_to_merge(spec, stage);
            if self.has_room_to_merge && !matrices.is_empty() {
                weights
                    .make_dense(self.compute, &matrices, |id| spec.params[id.0].role == ParamRole::Linear)?;
            }
        }
        Ok(())
    }

    /// Fills each slot with its prompt, and returns the logits that follow each prompt.
    pub(super) fn prefill(&self, prompts: &[(usize, &[u32])], prefix: CommonPrefix) -> Result<Tensor> {
        self.logits(&Pack::for_prefill(prompts, prefix, self.spec.arrangement))
    }

    /// Returns the logits that follow each of `sequences`, which lie in the first slots. The cache has all their tokens but
    /// the last.
    pub(super) fn decode(&self, sequences: &[&[u32]]) -> Result<Tensor> {
        // A GPU's steps come in a few fixed shapes. The extra rows compute on the free slots, and are dropped.
        let mut rows = sequences.len();
        if self.compute.device.is_cuda() {
            rows = rows.next_power_of_two().min(self.size.sequences);
        }
        let newest = sequences.iter().map(|tokens| (tokens[tokens.len() - 1], tokens.len() - 1));
        let padded = newest.chain(std::iter::repeat((0, 0))).take(rows);
        let slot_lengths: BTreeSet<_> =
            self.spec.cached_layers.iter().map(|&heads| self.size.cache().slot_length(heads)).collect();
        let pack = Pack::for_decoding(padded, slot_lengths.into_iter().collect(), self.spec.arrangement);
        Ok(self.logits(&pack)?.f_narrow(0, 0, sequences.len() as i64)?)
    }

    /// Returns the logits that follow each prompt and its completion so far. An encoder-decoder has no cache, and reads both
    /// anew for each token.
    pub(super) fn decode_without_cache(
        &self,
        sequences: &[(&[u32], &[u32])],
        micro_tokens: usize,
    ) -> Result<Tensor> {
        let longest = sequences.iter().map(|(prompt, completion)| prompt.len() + completion.len() + 1).max();
        let mut parts = Vec::new();
        for part in sequences.chunks((micro_tokens / longest.unwrap_or(1)).max(1)) {
            let mut pack = Pack::of_logits();
            for &(prompt, completion) in part {
                pack.push_scoring(prompt, &[completion, &[0]].concat(), |index| index == completion.len())?;
            }
            parts.push(self.logits(&self.spec.arranged(&pack).unwrap_or(pack))?);
        }
        Ok(Tensor::f_cat(&parts, 0)?)
    }

    /// Copies a sequence of so many `tokens` into another slot.
    pub(super) fn copy_slot(&self, from: usize, to: usize, tokens: usize) -> Result<()> {
        for cache in self.stages.iter().filter_map(|weights| weights.cache.as_ref()) {
            cache.borrow().copy_slot(from, to, tokens)?;
        }
        Ok(())
    }

    fn logits(&self, pack: &Pack) -> Result<Tensor> {
        self.prepared.replace(self.spec.prepare(self.compute, pack, None)?);
        let mut outputs = StageOutputs::Hidden(Vec::new());
        for ((stage, _), weights) in self.spec.stages.iter().zip(&self.stages) {
            let inputs = outputs.into_hidden()?;
            (outputs, _) = Graph::run(self.compute, weights, &inputs, false, |graph, inputs| {
                stage.forward(graph, pack, inputs)
            })?;
        }
        Ok(outputs.into_head()?.per_target)
    }
}

/// Returns the matrices of a stage that are worth a dense copy. They are all of a kind or none, since they share matmuls.
fn matrices_to_merge(spec: &ModelSpec, stage: usize) -> Vec<ParamId> {
    let mut matrices = Vec::new();
    for role in [ParamRole::Linear, ParamRole::Expert] {
        let own = spec.stages[stage].1.iter().copied().filter(|id| spec.params[id.0].role == role);
        // An adapter on experts stays apart, since merging it would touch every expert for the few that a token reads.
        let is_slow = |id: ParamId| {
            spec.params[id.0].quantized || (role == ParamRole::Linear && spec.lora.contains_key(&id))
        };
        if own.clone().any(is_slow) {
            matrices.extend(own.filter(|&id| spec.read_as(id) == id));
        }
    }
    matrices
}
