//! Asks of a loaded model what the planner asks of a recipe: whether some work fits.

use super::replay::Replay;
use super::{ModelOutline, Scenario, TransientMemory, usable_bytes};
use crate::engine::schedule::PassKind;
use crate::engine::{Engine, Model};
use crate::model::GenerationSize;
use crate::pack::PackBound;

impl Engine {
    /// Returns whether a pass over `pack` fits without gradient checkpointing.
    pub(in crate::engine) fn has_room_for_activations(
        &self,
        model: &Model,
        pack: PackBound,
        kind: PassKind,
    ) -> bool {
        let outline = ModelOutline::of_loaded(model, self.compute);
        let scenario = self.scenario(pack);
        let mut replay = Replay::new(&outline, scenario);
        replay.pass(kind, scenario.pack);
        self.has_room_for(replay.peak)
    }

    /// Returns whether this rank can gather all of `model`, and generate at least one sequence at a time with it.
    pub(crate) fn has_room_to_generate(&self, model: &Model, size: GenerationSize) -> bool {
        self.room_for_cache(model, size, 0) >= size.cache_bytes_within(&model.spec, self.compute, 0).max(1)
    }

    /// Returns the bytes that are left for a KV cache once this rank has gathered all of `model` and generates with it.
    /// `largest_prefill` is that of any other rank whose tokens come to this one's experts.
    pub(in crate::engine) fn room_for_cache(
        &self,
        model: &Model,
        size: GenerationSize,
        largest_prefill: usize,
    ) -> u64 {
        let tokens = size.prefill_tokens().max(largest_prefill);
        let scenario = self.scenario(PackBound {
            tokens,
            has_images: model.spec.reads_images(),
            ..PackBound::of_one_sequence(size.longest)
        });
        let transient = Replay::new(&ModelOutline::of_loaded(model, self.compute), scenario).generate(size);
        self.room_beside(transient).unwrap_or(0).saturating_sub(self.kept_free_while_sampling)
    }

    fn has_room_for(&self, transient: TransientMemory) -> bool {
        self.room_beside(transient).is_some()
    }

    /// Returns the bytes that stay free while `transient` is held, or `None` if it does not fit.
    fn room_beside(&self, transient: TransientMemory) -> Option<u64> {
        let on_gpu = self.compute.device.is_cuda();
        let needed = transient.total() + transient.overhead(on_gpu, false);
        usable_bytes(self.free_bytes(), on_gpu).checked_sub(needed.compute_bytes(on_gpu))
    }

    fn scenario(&self, pack: PackBound) -> Scenario {
        Scenario {
            compute: self.compute,
            pack,
            held_out_pack: None,
            recompute_before: 0,
            offload_activations: self.offload_activations,
            reduce_dtype: self.reduce_dtype,
            generation: None,
        }
    }
}
