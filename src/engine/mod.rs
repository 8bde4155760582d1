//! The coordinator: it gathers, computes, reduces and updates for any number of models.

mod export;
mod layout;
mod logprobs;
mod model;
mod optimizer;
mod pass;
mod state;
mod traffic;

#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::rc::Rc;

use tch::Tensor;

pub(crate) use export::kind_of;
pub use layout::Placement;
pub use logprobs::LogProbs;
pub use model::{Counters, Model};
pub use optimizer::AdamW;
use pass::Pass;
pub(crate) use state::{Part, SavedState};

use crate::data::Pack;
use crate::error::{Error, Result, bad_input};
use crate::model::ModelSource;
use crate::ops::Compute;
use crate::recipe::{DeviceChoice, Precision};
use crate::report::Silent;
use crate::torch::{Group, Hardware, World, memory};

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
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { device: DeviceChoice::Auto, precision: Precision::Auto, recompute: None }
    }
}

/// Owns every transfer between ranks. Each method is collective: all ranks call the same ones in the same order,
/// and a rank with nothing to compute passes an empty pack.
pub struct Engine {
    pub(crate) group: Group,
    pub(crate) compute: Compute,
    recompute: Option<bool>,
    device_memory: u64,
    /// The bytes that this engine's models hold. Sharing it is also what marks a model as this engine's.
    held: Rc<Cell<usize>>,
    /// A pass was cut short, so the ranks may be out of step.
    interrupted: bool,
}

impl Engine {
    /// Picks this rank's device and connects to the other ranks.
    pub fn new(world: &World, options: &EngineOptions) -> Result<Self> {
        memory::use_caching_allocator();
        let hardware = Hardware::select(options.device, &world.seat)?;
        let group = world.new_group(hardware.device)?;
        // Machines of different kinds must still compute in one precision.
        let fast_bf16 = group.exchange(&hardware.fast_bf16)?.into_iter().all(|fast| fast);
        let compute = Compute::new(&Hardware { fast_bf16, ..hardware }, options.precision);
        let (recompute, device_memory) = (options.recompute, hardware.memory);
        Ok(Self { group, compute, recompute, device_memory, held: Rc::default(), interrupted: false })
    }

    /// Loads this rank's shards of a model that is only scored.
    pub fn add_frozen(&mut self, source: &ModelSource, placement: &Placement) -> Result<Model> {
        self.add(source, placement, false)
    }

    /// Loads this rank's shards of a model, with fp32 master weights, gradients and AdamW state.
    pub fn add_trainable(&mut self, source: &ModelSource, placement: &Placement) -> Result<Model> {
        self.add(source, placement, true)
    }

    fn add(&mut self, source: &ModelSource, placement: &Placement, trainable: bool) -> Result<Model> {
        let loaded = source.weights(&Silent).and_then(|files| {
            let model = Model::allocate(self, source, placement, trainable)?;
            model.load_weights(|param, elements| files.read(param, elements))?;
            Ok(model)
        });
        self.group.agree(loaded)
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
        model.require_trainable()?;
        // Each rank decides for itself: the choice changes neither the collectives nor the result.
        let activations =
            pack.tokens.len() * model.blueprint.activations_per_token * self.compute.kind.elt_size_in_bytes();
        let room = self.device_memory.saturating_sub(self.held.get() as u64);
        let recompute = self.recompute.unwrap_or(activations as u64 > room / 2);
        self.pass(model, pack, |pass| pass.train(recompute, loss))?
    }

    fn pass<T>(
        &mut self,
        model: &mut Model,
        pack: &Pack,
        run: impl FnOnce(&mut Pass) -> Result<T>,
    ) -> Result<T> {
        self.check(model)?;
        let vocabulary = model.blueprint.vocabulary;
        let unknown = pack.largest_token().filter(|&token| token as usize >= vocabulary);
        // A bad pack still takes part as an empty one, or the other ranks would wait for it.
        let empty = Pack::new();
        self.interrupted = true;
        let mut pass =
            Pass::new(&self.group, self.compute, model, if unknown.is_some() { &empty } else { pack });
        let outcome = run(&mut pass)?;
        pass.finish()?;
        self.interrupted = false;
        match unknown {
            Some(token) => bad_input!("token {token} lies outside the model's vocabulary of {vocabulary}"),
            None => Ok(outcome),
        }
    }

    fn check(&self, model: &Model) -> Result<()> {
        if !model.belongs_to(self) {
            bad_input!("this model was added to another engine");
        }
        if self.interrupted || !self.group.is_idle() {
            return Err(Error::Failure(
                "an earlier pass of this engine failed midway; make a new engine".into(),
            ));
        }
        Ok(())
    }
}
