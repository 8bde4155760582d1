//! A model that has been all-gathered whole, with its KV cache.

use std::cell::{OnceCell, RefCell};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use tch::{Kind, Tensor};

use crate::distributed::ProcessGroup;
use crate::engine::comm::CommScheduler;
use crate::engine::decoder::{Decoder, DecodingStep, StepOutputs};
use crate::engine::schedule::{Event, PassKind, schedule};
use crate::engine::{Engine, Model};
use crate::error::{Error, Result};
use crate::model::{GenerationSize, ModelSpec, ParamRole};
use crate::ops::{
    Compute, DeviceCopies, FastPath, Graph, KvPool, OpKind, ParamId, Profile, SampledRows, SampledToken,
    StageCache, StageOutputs, TokenSampler, Weights,
};
use crate::pack::{
    CacheSize, CachedSequence, DecodingShape, HeadOutput, Pack, PageAllocator, PrefilledSequence,
    PreparedPack, Upload,
};

/// All of a model's weights on this rank, but for the experts that other ranks own. Without those, generation needs no collective.
/// With them, the ranks of a group make each forward pass together, and one that has nothing to sample calls `serve_other_ranks`.
///
/// A unit that is whole on this rank is not copied, so the model must not be updated while this lives.
pub(crate) struct GatheredModel {
    pub(super) spec: Rc<ModelSpec>,
    pub(super) size: GenerationSize,
    pub(super) pages: PageAllocator,
    compute: Compute,
    stages: Vec<Weights>,
    expert_group: Option<Rc<ProcessGroup>>,
    /// The tensors of the current pass, which all `stages` share.
    prepared: Rc<RefCell<PreparedPack>>,
    profile: Rc<Profile>,
    decoder: Rc<RefCell<Decoder>>,
    /// The first step allocates the pool, and the memory goes back to training when this is dropped.
    pool: Option<KvPool>,
    /// The `DecodingStep::signature` of this pool, which is known once a prefill has allocated the recurrent states.
    signature: OnceCell<u64>,
    /// The bytes that the cache may take.
    room: u64,
    /// Whether there is room for dense copies of the matrices that are quantised or have an adapter.
    has_room_to_merge: bool,
}

/// A roll call is the collective by which ranks that divide a model's experts stay in step while they generate. It comes before each
/// forward pass, since a rank that has no sequence left must still run its experts on the tokens of the others.
pub(super) struct RollCall {
    /// Whether any rank of the group makes a forward pass now.
    pub has_pass: bool,
    /// Whether any rank of the group may make a forward pass later.
    may_go_on: bool,
}

impl Engine {
    /// Collective. All-gathers every unit of the model.
    pub(crate) fn gather(&mut self, model: &mut Model, size: GenerationSize) -> Result<GatheredModel> {
        self.require_usable(model)?;
        self.world.enter("the sampling");
        let events = schedule(&model.spec, &model.layouts(), &model.stage_units, PassKind::GatherAll);

        self.interrupted = true;
        let expert_group = self.expert_group(model);
        // Tiles would have to be as many on every rank, and a decoding step cannot be split.
        let tiles = expert_group.as_ref().map(|_| 1);
        let mut comm = CommScheduler::new(self, model);
        let mut stages = Vec::new();
        let prepared = Rc::<RefCell<PreparedPack>>::default();
        for event in events {
            match event {
                Event::Transfer(transfer) => comm.perform(transfer)?,
                Event::Forward(stage) => stages.push(Weights {
                    profile: self.profile.clone(),
                    prepared: prepared.clone(),
                    tiles,
                    ..comm.weights(stage)?
                }),
                Event::Loss | Event::Backward(_) => {}
            }
        }
        comm.finish()?;
        self.interrupted = false;
        self.profile.ended(OpKind::Waiting);

        // Decoding is bound by reading the weights, which a cast to FP8 would only add to.
        let (spec, compute) = (model.spec.clone(), Compute { uses_fp8: false, ..self.compute });
        let size = model.decoder.borrow_mut().size_for(size);
        let largest_prefill =
            expert_group.as_ref().map_or(Ok(0), |group| group.max(size.prefill_tokens()))?;
        let mut room = self.room_for_cache(model, size, largest_prefill);
        let merged_bytes = bytes_to_merge(&spec, &stages, compute);
        let mut has_room_to_merge = merged_bytes + size.cache_bytes_within(&spec, compute, u64::MAX) <= room;
        // A host's memory is shared with other programs, and running out of it kills the process.
        if !compute.device.is_cuda() {
            has_room_to_merge &= merged_bytes <= self.free_bytes() / 4;
            room -= room / 4;
        }
        Ok(GatheredModel {
            pages: PageAllocator::new(&CacheSize { pages: Vec::new(), states: 0 }),
            spec,
            size,
            compute,
            stages,
            expert_group,
            prepared,
            profile: self.profile.clone(),
            decoder: model.decoder.clone(),
            pool: None,
            signature: OnceCell::new(),
            room: if has_room_to_merge { room.saturating_sub(merged_bytes) } else { room },
            has_room_to_merge,
        })
    }
}

impl GatheredModel {
    /// Returns the model such that, on a CPU, a sequence's logits do not depend on the size of its batch.
    ///
    /// libtorch's bf16 matmuls sum in an order that depends on the number of rows, and rounding to bf16 makes that difference
    /// large enough to change tokens. zrl's own matmul sums every row alike.
    pub(crate) fn with_independent_rows(mut self) -> Self {
        if self.compute.cpu().is_some() {
            self.compute.matmul_kind = Kind::Float;
        }
        self
    }

    /// Dequantises the weights and merges the adapter, where there is room.
    pub(super) fn merge_weights(&mut self) -> Result<()> {
        let spec = &self.spec;
        for (stage, weights) in self.stages.iter_mut().enumerate() {
            let matrices = matrices_to_merge(spec, stage, weights);
            if self.has_room_to_merge && !matrices.is_empty() {
                weights
                    .make_dense(self.compute, &matrices, |id| spec.params[id.0].role == ParamRole::Linear)?;
            }
        }
        Ok(())
    }

    fn cache_size(&self) -> CacheSize {
        self.size.cache_within(&self.spec, self.compute, self.room)
    }

    pub(super) fn cache_bytes(&self) -> u64 {
        self.size.cache_bytes_within(&self.spec, self.compute, self.room)
    }

    /// Returns the most sequences that should hold a part of the cache at once.
    pub(super) fn most_held(&self) -> usize {
        self.size.held.min(self.pages.state_slots().unwrap_or(usize::MAX))
    }

    /// Gives each stage an empty cache, unless they have one.
    pub(super) fn allocate_cache(&mut self) -> Result<()> {
        if self.pool.is_some() {
            return Ok(());
        }
        let size = self.cache_size();
        let heads: Vec<_> = self.spec.cached_layers.iter().map(|layer| layer.heads).collect();
        let (pool, views) = KvPool::new(self.compute, &size, &heads)?;
        let mut views = self.spec.cached_layers.iter().zip(views).peekable();
        for (stage, weights) in self.stages.iter_mut().enumerate() {
            let attention = std::iter::from_fn(|| views.next_if(|(layer, _)| layer.stage == stage));
            let attention = attention.map(|(_, view)| view).collect();
            weights.cache = Some(RefCell::new(StageCache::new(attention, size.states)));
        }
        self.pages = PageAllocator::new(&size);
        self.pool = Some(pool);
        Ok(())
    }

    /// Frees the cache, so that the next one has room for a sequence of so many `tokens`. No sequence may hold a part of it.
    pub(super) fn grow_for(&mut self, tokens: usize) {
        self.size = self.decoder.borrow_mut().size_for(self.size.grown_for(tokens));
        self.pool = None;
        self.signature.take();
        self.stages.iter_mut().for_each(|weights| weights.cache = None);
    }

    /// Computes and caches the sequences' new tokens, and returns the logits that follow each sequence.
    pub(super) fn prefill(&self, sequences: &[PrefilledSequence]) -> Result<Tensor> {
        self.logits(&Pack::for_prefill(sequences, &self.pages, self.spec.arrangement))
    }

    /// Caches each sequence's newest token, and samples the next.
    pub(super) fn decode(
        &self,
        sequences: &[(&[u32], &CachedSequence)],
        sampler: &TokenSampler,
        rows: SampledRows,
    ) -> Result<Vec<SampledToken>> {
        let table = self.decoding_step(sequences, sampler, rows)?.table;
        sampler.read(&table.f_narrow(0, 0, sequences.len() as i64)?, self.spec.vocabulary)
    }

    /// Caches each sequence's newest token, and returns the logits that follow it. One CUDA graph then serves any samplers.
    pub(super) fn decode_to_logits(
        &self,
        sequences: &[(&[u32], &CachedSequence)],
        rows: SampledRows,
    ) -> Result<Tensor> {
        let logits = self.decoding_step(sequences, &TokenSampler::GREEDY, rows)?.logits;
        Ok(logits.f_narrow(0, 0, sequences.len() as i64)?)
    }

    fn decoding_step(
        &self,
        sequences: &[(&[u32], &CachedSequence)],
        sampler: &TokenSampler,
        mut rows: SampledRows,
    ) -> Result<StepOutputs> {
        let mut decoder = self.decoder.borrow_mut();
        // After an image, an indexer needs a position for each group of keys, and those change their shape with every step.
        let has_indexer = self.spec.cached_layers.iter().any(|layer| layer.is_indexer);
        let uses_graphs = self.compute.takes(FastPath::Graphs)
            && self.expert_group.is_none()
            && decoder.can_capture()
            && !(has_indexer && self.spec.reads_images());
        let mut shape = DecodingShape { rows: sequences.len(), longest: rows.longest };
        if uses_graphs {
            let most_rows = self.size.sequences.min(self.most_held());
            shape = DecodingShape {
                rows: Decoder::padded(shape.rows).min(most_rows).max(shape.rows),
                longest: self.size.longest,
            };
            rows.uniforms.resize(shape.rows, 0.0);
            rows.histories.resize(shape.rows, &[0]);
            rows.longest = shape.longest;
        }
        let pack = Pack::for_decoding(sequences, shape, &self.pages, self.spec.arrangement);
        self.make_copies()?;

        let mut step = SampledStep { model: self, pack, sampler, rows };
        let outputs = if uses_graphs { decoder.run(&mut step)? } else { step.run_eagerly()? };
        self.profile.ended(OpKind::Elementwise);
        Ok(outputs)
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

    /// Copies the pages and the states that sequences have forked or moved since the last pass.
    fn make_copies(&self) -> Result<()> {
        let (of_pages, of_states) = self.pages.take_copies();
        if let Some(pool) = &self.pool {
            pool.copy_pages(self.compute, of_pages)?;
        }
        if let Some(copies) = DeviceCopies::new(self.compute, of_states)? {
            for cache in self.stages.iter().filter_map(|weights| weights.cache.as_ref()) {
                cache.borrow().copy_states(&copies)?;
            }
        }
        Ok(())
    }

    fn logits(&self, pack: &Pack) -> Result<Tensor> {
        self.make_copies()?;
        self.prepared.replace(self.spec.prepare(self.compute, pack, None)?);
        self.forward(pack)
    }

    /// Runs this rank's experts for the other ranks of its group, until none of them has a further pass to make. If this rank has had a
    /// `failure` in the middle of a pass, the others cannot go on, and that failure is returned.
    pub(super) fn serve_other_ranks(&self, failure: Option<&Error>) -> Result<()> {
        let Some(group) = &self.expert_group else { return Ok(()) };
        if let Some(failure) = failure.filter(|_| !group.is_idle()) {
            return Err(failure.clone());
        }
        while self.answer_roll_call(false)?.may_go_on {}
        Ok(())
    }

    /// Tells the group that this rank has no pass to make now, and whether it `may_go_on` later. It runs its experts if another has one.
    pub(super) fn answer_roll_call(&self, may_go_on: bool) -> Result<RollCall> {
        let Some(group) = &self.expert_group else { return Ok(RollCall { has_pass: false, may_go_on }) };
        group.in_lockstep(|| {
            let [has_pass, may_go_on] = group.any([false, may_go_on])?;
            if has_pass {
                let mut pack = Pack::placeholder();
                pack.head_output = HeadOutput::Logits;
                self.prepared.replace(self.spec.prepare(self.compute, &pack, None)?);
                let _ = self.run_stages(&pack)?;
            }
            Ok(RollCall { has_pass, may_go_on })
        })
    }

    pub(super) fn has_expert_group(&self) -> bool {
        self.expert_group.is_some()
    }

    /// Runs all stages on the tensors in `prepared`, together with the ranks that own the other experts.
    fn forward(&self, pack: &Pack) -> Result<Tensor> {
        let Some(group) = &self.expert_group else { return self.run_stages(pack) };
        group.in_lockstep(|| {
            group.any([true, true])?;
            self.run_stages(pack)
        })
    }

    fn run_stages(&self, pack: &Pack) -> Result<Tensor> {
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

/// A decoding step of a whole model, with the sampling of its tokens.
struct SampledStep<'step> {
    model: &'step GatheredModel,
    pack: Pack,
    sampler: &'step TokenSampler,
    rows: SampledRows<'step>,
}

impl DecodingStep for SampledStep<'_> {
    fn compute(&self) -> Compute {
        self.model.compute
    }

    fn rows(&self) -> usize {
        self.pack.tokens.len()
    }

    fn uploads(&self) -> Vec<Upload<'_>> {
        let mut uploads = self.model.spec.uploads(self.model.compute, &self.pack);
        uploads.push(self.sampler.upload(&self.rows));
        uploads
    }

    fn launch(&self, inputs: &mut PreparedPack) -> Result<StepOutputs> {
        let model = self.model;
        model.stages.iter().for_each(|weights| weights.depends_on_host.set(false));
        let of_sampler = inputs.get(self.sampler.upload(&self.rows), model.compute.device)?;
        model.prepared.replace(std::mem::take(inputs));
        let logits = model.forward(&self.pack);
        *inputs = model.prepared.take();
        let logits = logits?;
        Ok(StepOutputs { table: self.sampler.draw(&logits, &of_sampler)?, logits })
    }

    fn launch_for_capture(&self, inputs: &mut PreparedPack) -> Result<StepOutputs> {
        self.model.profile.paused(|| self.launch(inputs))
    }

    fn depends_on_host(&self) -> bool {
        self.model.stages.iter().any(|weights| weights.depends_on_host.get())
    }

    fn signature(&self) -> u64 {
        *self.model.signature.get_or_init(|| {
            let mut hasher = DefaultHasher::new();
            self.model.stages.iter().for_each(|weights| weights.hash_addresses(&mut hasher));
            (format!("{:?}", self.sampler), self.model.size.longest, self.model.compute.arithmetic())
                .hash(&mut hasher);
            hasher.finish()
        })
    }

    fn advance_states(&mut self, advances: bool) {
        self.pack.advance_states(advances);
    }
}

/// Returns the bytes that dense copies of the matrices take, with the three fp32 arrays that merging the largest needs.
fn bytes_to_merge(spec: &ModelSpec, stages: &[Weights], compute: Compute) -> u64 {
    let merged =
        stages.iter().enumerate().flat_map(|(stage, weights)| matrices_to_merge(spec, stage, weights));
    let lengths: Vec<_> = merged.map(|id| spec.params[id.0].len()).collect();
    (lengths.iter().sum::<usize>() * compute.kind.elt_size_in_bytes()
        + 12 * lengths.iter().max().unwrap_or(&0)) as u64
}

/// Returns the matrices of a stage that are worth a dense copy. They are all of a kind or none, since they share matmuls.
fn matrices_to_merge(spec: &ModelSpec, stage: usize, weights: &Weights) -> Vec<ParamId> {
    let mut matrices = Vec::new();
    for role in [ParamRole::Linear, ParamRole::Expert] {
        let own = spec.stages[stage].1.iter().copied().filter(|id| spec.params[id.0].role == role);
        // An adapter on experts stays apart, since merging it would touch every expert for the few that a token reads.
        let is_slow = |id: ParamId| {
            spec.params[id.0].quantized.is_some()
                || (role == ParamRole::Linear && spec.lora.contains_key(&id))
        };
        if own.clone().any(is_slow) {
            matrices.extend(own.filter(|&id| spec.read_as(id) == id && weights.values.contains_key(&id)));
        }
    }
    matrices
}
