//! Asks of a loaded model what the planner asks of a recipe: whether some work fits.

use super::replay::Replay;
use super::{GenerationSize, ModelOutline, Scenario, TransientMemory, usable_bytes};
use crate::engine::schedule::PassKind;
use crate::engine::{Engine, Model};
use crate::pack::{Pack, PackBound};
use crate::recipe::Offload;

/// The size of a prefill's pack that room is left for, unless one prompt is longer.
const PREFILL_TOKENS: usize = 8192;

impl Engine {
    /// Returns whether a pass over `pack` fits without gradient checkpointing.
    pub(in crate::engine) fn has_room_for_activations(
        &self,
        model: &Model,
        pack: &Pack,
        kind: PassKind,
    ) -> bool {
        let outline = ModelOutline::of_loaded(model, self.compute);
        let longest = pack.paths().map(<[u32]>::len).max().unwrap_or(0);
        let scenario =
            self.scenario(PackBound { tokens: pack.all_tokens(), longest, segments: pack.segments.len() });
        let mut replay = Replay::new(&outline, scenario);
        replay.pass(kind, scenario.pack);
        self.has_room_for(replay.peak)
    }

    /// Returns whether this rank can gather all of `model` and generate with it, and still hold `further_bytes`.
    pub(crate) fn has_room_to_generate(
        &self,
        model: &Model,
        size: GenerationSize,
        further_bytes: usize,
    ) -> bool {
        let tokens = (size.sequences * size.longest).min(PREFILL_TOKENS).max(size.longest);
        let scenario = self.scenario(PackBound { tokens, ..PackBound::of_one_sequence(size.longest) });
        let mut transient =
            Replay::new(&ModelOutline::of_loaded(model, self.compute), scenario).generate(size);
        transient.slots = transient.slots + scenario.bytes_at(Offload::None, further_bytes);
        self.has_room_for(transient)
    }

    fn has_room_for(&self, transient: TransientMemory) -> bool {
        let on_gpu = self.compute.device.is_cuda();
        let needed = transient.total() + transient.overhead(on_gpu, false);
        needed.compute_bytes(on_gpu) <= usable_bytes(self.free_bytes(), on_gpu)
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
