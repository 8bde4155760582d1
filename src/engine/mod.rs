//! The coordinator: it gathers, computes, reduces and updates for any number of models.

mod buffer;
mod check;
mod checkpointed;
mod comm;
mod export;
mod follow;
mod generate;
mod layout;
mod logprobs;
mod model;
mod optimizer;
mod pass;
mod plan;
mod rates;
mod state;
mod unit;

#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use tch::Tensor;

pub(crate) use export::{export_kind, kind_of};
pub(crate) use generate::{Prompt, Sampling};
pub use layout::Placement;
pub use logprobs::LogProbs;
pub(crate) use model::LoadRequest;
pub use model::Model;
pub use optimizer::AdamW;
use pass::Pass;
pub(crate) use plan::{MemoryBytes, ModelPlan, RolloutSize, Scenario, TransferBytes, TransientMemory};
pub(crate) use rates::Rates;
pub(crate) use state::{RankFile, SavedState};
use unit::Unit;

use crate::data::Pack;
use crate::distributed::{ProcessGroup, World};
use crate::error::{Error, Result, bad_input};
use crate::model::ModelSource;
use crate::ops::{Compute, Profile};
use crate::recipe::{DeviceChoice, Offload, Precision};
use crate::storage::default_cache_dir;
use crate::torch::{Hardware, catch_out_of_memory, memory};

/// How an engine computes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The kind of device.
    pub device: DeviceChoice,
    /// The precision of passes. Master weights and gradient sums are always fp32.
    pub precision: Precision,
    /// Whether the backward pass recomputes activations. `None` keeps them when they fit.
    pub recompute: Option<bool>,
    /// Where a recomputed stage's inputs wait for the backward pass.
    pub offload_activations: Offload,
    /// The folder for all that is offloaded to disk.
    pub offload_dir: PathBuf,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            device: DeviceChoice::Auto,
            precision: Precision::Auto,
            recompute: None,
            offload_activations: Offload::None,
            offload_dir: default_cache_dir(),
        }
    }
}

/// Owns every transfer between ranks. Each method is collective: all ranks call the same ones in the same order,
/// and a rank with nothing to compute passes an empty pack.
pub struct Engine {
    pub(crate) group: ProcessGroup,
    /// It comes after the group, which must be retired before the last handle to the world closes it.
    pub(crate) world: World,
    pub(crate) compute: Compute,
    pub(crate) recompute: Option<bool>,
    pub(crate) profile: Rc<Profile>,
    offload_activations: Offload,
    offload_dir: PathBuf,
    device_memory: u64,
    /// The bytes that this engine's models hold. Sharing it is also what marks a model as this engine's.
    held: Rc<Cell<usize>>,
    /// A pass was cut short, so the ranks may be out of step.
    interrupted: bool,
}

impl Engine {
    /// Picks this rank's device and connects to the other ranks. On GPUs it first checks its kernels and collectives.
    pub fn new(world: &World, options: &EngineOptions) -> Result<Self> {
        let engine = Self::unchecked(world, options)?;
        if engine.compute.device.is_cuda() {
            engine.require_valid_kernels()?;
            memory::reset_gpu_peak(engine.compute.device)?;
        }
        Ok(engine)
    }

    pub(crate) fn unchecked(world: &World, options: &EngineOptions) -> Result<Self> {
        memory::use_caching_allocator();
        let hardware =
            Hardware::select(options.device, world.rank_info.local_rank, world.rank_info.local_size)?;
        let group = world.new_group(hardware.device)?;
        // Machines of different kinds must still compute in one precision.
        let fast_bf16 = world.all_gather_object(Ok(hardware.fast_bf16))?.into_iter().all(|fast| fast);
        let compute = Compute::new(&Hardware { fast_bf16, ..hardware }, options.precision);
        let (EngineOptions { recompute, offload_activations, offload_dir, .. }, device_memory) =
            (options.clone(), hardware.memory);
        Ok(Self {
            group,
            world: world.handle(),
            compute,
            recompute,
            offload_activations,
            offload_dir,
            device_memory,
            profile: Rc::new(Profile::new(compute.device)),
            held: Rc::default(),
            interrupted: false,
        })
    }

    /// Loads this rank's shards of a model that is only scored.
    pub fn add_frozen(&mut self, source: &ModelSource, placement: &Placement) -> Result<Model> {
        self.add(LoadRequest { source, placement, trains: false, base: None })
    }

    /// Loads this rank's shards of a model, with fp32 master weights, gradients and AdamW state.
    pub fn add_trainable(&mut self, source: &ModelSource, placement: &Placement) -> Result<Model> {
        self.add(LoadRequest { source, placement, trains: true, base: None })
    }

    pub(crate) fn add(&mut self, request: LoadRequest) -> Result<Model> {
        let (spec, values) = (&request.source.spec, request.source.values());
        self.load(request, |unit| unit.load(spec, |param, elements| values.read(param, elements)))
    }

    /// Makes a model whose new units get their values from `fill`. If it fails on one rank, it fails on all.
    fn load(&self, request: LoadRequest, fill: impl Fn(&Unit) -> Result<()>) -> Result<Model> {
        self.world.enter("the loading of weights");
        self.world.agree(catch_out_of_memory(|| Model::new(self, request, fill)))
    }

    /// One forward pass.
    pub fn logprobs(&mut self, model: &mut Model, pack: &Pack) -> Result<LogProbs> {
        self.pass(model, pack, |pass| pass.score())
    }

    /// One forward and backward pass, which adds the gradient of `loss` to the model's. `loss` returns a scalar,
    /// and is not called for a pack without targets. Gradients are summed over passes and ranks, so divide it by
    /// the whole step's count of examples or tokens.
    pub fn forward_backward(
        &mut self,
        model: &mut Model,
        pack: &Pack,
        loss: impl FnOnce(&LogProbs) -> Result<Tensor>,
    ) -> Result<()> {
        model.first_trained_stage()?;
        self.pass(model, pack, |pass| pass.train(loss))?
    }

    fn pass<T>(
        &mut self,
        model: &mut Model,
        pack: &Pack,
        run: impl FnOnce(&mut Pass) -> Result<T>,
    ) -> Result<T> {
        self.check(model)?;
        let arranged = model.spec.arranged(pack);
        let pack = arranged.as_ref().unwrap_or(pack);
        let vocabulary = model.spec.vocabulary;
        let unknown = pack.largest_token().filter(|&token| token as usize >= vocabulary);
        // A bad pack still takes part as an empty one, or the other ranks would wait for it.
        let (empty, began) = (Pack::new(), Instant::now());
        self.interrupted = true;
        let outcome = catch_out_of_memory(|| {
            let mut pass = Pass::new(self, model, if unknown.is_some() { &empty } else { pack });
            let outcome = run(&mut pass)?;
            pass.finish().map(|()| outcome)
        })?;
        self.world.enter("the reduction of results");
        self.interrupted = false;
        model.was_busy_since(began);
        match unknown {
            Some(token) => bad_input!("token {token} lies outside the model's vocabulary of {vocabulary}"),
            None => Ok(outcome),
        }
    }

    /// The bytes of the device that no model holds.
    pub(crate) fn room(&self) -> u64 {
        self.device_memory.saturating_sub(self.held.get() as u64)
    }

    /// Whether the ranks are still in step.
    pub(crate) fn is_in_sync(&self) -> bool {
        !self.interrupted && self.group.is_idle()
    }

    fn check(&self, model: &Model) -> Result<()> {
        if !model.belongs_to(self) {
            bad_input!("this model was added to another engine");
        }
        if !self.is_in_sync() {
            return Err(Error::Failure(
                "an earlier pass of this engine failed midway; make a new engine".into(),
            ));
        }
        Ok(())
    }
}
