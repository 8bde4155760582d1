//! The engine itself: one rank's device and process group, and the loading of models onto them.

use std::cell::Cell;
use std::path::PathBuf;
use std::rc::Rc;

use tch::Kind;

use super::kernels::with_cuda_kernels;
use super::shards::model::LoadContext;
use super::shards::unit::Unit;
use super::subgroups::Subgroups;
use super::{Connections, LoadRequest, Model, Placement};
use crate::distributed::{ProcessGroup, World};
use crate::error::{Error, Result, bad_input};
use crate::model::ModelSource;
use crate::ops::check::ModelSizes;
use crate::ops::{Compute, Profile};
use crate::recipe::{DeviceChoice, KernelChoice, MatmulPrecision, Offload, Precision, Recipe, ReduceDtype};
use crate::storage::default_cache_dir;
use crate::torch::{GpuModel, Hardware, catch_out_of_memory, memory};

/// The settings that apply to every model of an engine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The kind of device.
    pub device: DeviceChoice,
    /// The precision of passes. Master weights and gradient sums are always fp32.
    pub precision: Precision,
    /// The precision of the dense linear layers' matmuls.
    pub matmul_precision: MatmulPrecision,
    /// The kernels that a GPU computes with.
    pub kernels: KernelChoice,
    /// The type in which gradients are summed over ranks.
    pub reduce_dtype: ReduceDtype,
    /// Whether to use gradient checkpointing. `None` keeps the activations when they fit.
    pub recompute: Option<bool>,
    /// Where a checkpointed stage's inputs wait for the backward pass.
    pub offload_activations: Offload,
    /// The folder for all that is offloaded to disk.
    pub offload_dir: PathBuf,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            device: DeviceChoice::Auto,
            precision: Precision::Auto,
            matmul_precision: MatmulPrecision::Bf16,
            kernels: KernelChoice::Auto,
            reduce_dtype: ReduceDtype::Fp32,
            recompute: None,
            offload_activations: Offload::None,
            offload_dir: default_cache_dir(),
        }
    }
}

/// The coordinator that owns every transfer between ranks. Each public method is collective: all ranks call the same ones in
/// the same order, and a rank with nothing to compute passes an empty pack.
pub struct Engine {
    pub(crate) group: ProcessGroup,
    pub(super) subgroups: Subgroups,
    /// This field follows the groups, which must be retired before the last handle to the world closes it.
    pub(crate) world: World,
    pub(crate) compute: Compute,
    /// The number of ranks on each machine, unless the machines differ.
    pub(crate) ranks_per_machine: Option<usize>,
    /// The number of consecutive ranks that share each pack.
    pub(super) context_ranks: usize,
    /// The stages before this one use gradient checkpointing. Without a number, each pass decides for itself.
    pub(crate) recompute_before: Option<usize>,
    pub(crate) profile: Rc<Profile>,
    /// The peak FLOP/s of all ranks together, if every rank has a GPU that zrl knows.
    pub(crate) peak_flops: Option<f64>,
    /// The FLOPs of this rank's passes since they were last summed over the ranks.
    pub(crate) flops: Cell<f64>,
    /// The reason why zrl's CUDA kernels are not in use although they were asked for.
    pub(crate) kernel_failure: Option<Error>,
    /// The warnings about kernels that have been shown, for a run to store.
    pub(crate) warnings: Vec<String>,
    /// The widths of the models at which the fast paths have been checked.
    pub(super) checked_widths: Vec<ModelSizes>,
    pub(super) reduce_dtype: ReduceDtype,
    pub(crate) offload_activations: Offload,
    pub(super) offload_dir: PathBuf,
    pub(super) device_memory: u64,
    /// The device bytes that are left to the process which runs vision towers.
    tower_bytes: u64,
    /// The bytes that a KV cache leaves for the passes that run while it exists.
    pub(crate) kept_free_while_sampling: u64,
    /// The device bytes that this engine's models hold. Sharing the counter also marks a model as this engine's.
    held_bytes: Rc<Cell<usize>>,
    /// Whether a pass was cut short, so that the ranks may be at different collectives.
    pub(super) interrupted: bool,
}

impl Engine {
    /// Picks this rank's device and connects to the other ranks. On GPUs it first checks its kernels and collectives,
    /// and warns on standard error of any fused kernel that it has to do without. Unlike the `zrl` program, it runs
    /// that check in the calling process, so a kernel that crashes the device is an error.
    pub fn new(world: &World, options: &EngineOptions) -> Result<Self> {
        Self::checked(Connections::open(world, options.device)?, options)
    }

    fn checked(connections: Connections, options: &EngineOptions) -> Result<Self> {
        let mut engine = Self::from_connections(connections, options)?;
        if engine.compute.device.is_cuda() {
            engine.require_valid_kernels()?;
            memory::reset_gpu_peak(engine.compute.device)?;
        }
        Ok(engine)
    }

    /// Makes an engine with a recipe's settings, for a command that has no plan.
    pub(crate) fn for_recipe(world: &World, recipe: &Recipe) -> Result<Self> {
        Self::for_plan(Connections::open(world, recipe.train.device)?, recipe, recipe.train.precision)
    }

    /// Makes an engine with a recipe's settings, in the precision that its plan chose.
    pub(crate) fn for_plan(connections: Connections, recipe: &Recipe, precision: Precision) -> Result<Self> {
        let options = EngineOptions {
            device: recipe.train.device,
            precision,
            matmul_precision: recipe.train.matmul_precision,
            kernels: recipe.train.kernels,
            reduce_dtype: recipe.train.reduce_dtype,
            recompute: recipe.train.recompute.0,
            offload_activations: recipe.train.offload_activations.0.unwrap_or(Offload::None),
            offload_dir: recipe.offload_dir(),
        };
        let mut engine = Self::checked(connections, &options)?;
        engine.set_packs(
            recipe,
            recipe.train.micro_tokens.0.unwrap_or(0),
            recipe.train.context_ranks.0.unwrap_or(1),
        )?;
        if let Some(limit) = recipe.train.memory {
            engine.device_memory = engine.device_memory.min(limit.0);
        }
        Ok(engine)
    }

    /// Collective. Prepares for packs of `micro_tokens`, each of which so many ranks share.
    pub(crate) fn set_packs(
        &mut self,
        recipe: &Recipe,
        micro_tokens: usize,
        context_ranks: usize,
    ) -> Result<()> {
        self.share_packs_among(context_ranks)?;
        self.compute =
            self.compute.with_tiles(recipe.train.tile_tokens.0, self.own_part_of_a_pack(micro_tokens));
        Ok(())
    }

    /// Makes an engine without the check of its kernels, for `zrl doctor`, which reports on them instead.
    pub(crate) fn unchecked(world: &World, options: &EngineOptions) -> Result<Self> {
        Self::from_connections(Connections::unchecked(world, options.device)?, options)
    }

    fn from_connections(mut connections: Connections, options: &EngineOptions) -> Result<Self> {
        // The memory that is measured below is what the groups so far have left.
        connections.subgroups.taken_bytes = 0;
        let world = &connections.world;
        let hardware =
            Hardware::select(options.device, world.rank_info.local_rank, world.rank_info.local_size)?;
        // Machines of different kinds must still compute in one precision.
        let all =
            world.all_gather_object(Ok((hardware.fast_bf16, hardware.model.map(GpuModel::peak_flops))))?;
        let fast_bf16 = all.iter().all(|&(fast, _)| fast);
        let plain = Compute::new(&Hardware { fast_bf16, ..hardware }, options.precision);
        let plain =
            world.agree(plain.with_matmul_precision(options.matmul_precision, hardware.capability))?;
        let (compute, kernel_failure) =
            match hardware.capability.filter(|_| options.kernels == KernelChoice::Auto) {
                Some(capability) => with_cuda_kernels(world, plain, capability)?,
                None => (plain, None),
            };
        Ok(Self {
            ranks_per_machine: world.ranks_per_machine()?,
            group: connections.group,
            subgroups: connections.subgroups,
            context_ranks: 1,
            world: connections.world,
            compute,
            peak_flops: all.iter().map(|&(_, peak)| peak).sum(),
            flops: Cell::new(0.0),
            kernel_failure,
            checked_widths: Vec::new(),
            warnings: Vec::new(),
            reduce_dtype: options.reduce_dtype,
            recompute_before: options.recompute.map(|recompute| if recompute { usize::MAX } else { 0 }),
            offload_activations: options.offload_activations,
            offload_dir: options.offload_dir.clone(),
            device_memory: hardware.memory,
            tower_bytes: 0,
            kept_free_while_sampling: 0,
            profile: Rc::new(Profile::new(compute.device)),
            held_bytes: Rc::default(),
            interrupted: false,
        })
    }

    /// Loads this rank's shards of a model that is only scored.
    pub fn add_frozen(&mut self, source: &ModelSource, placement: &Placement) -> Result<Model> {
        self.add(LoadRequest { source, placement, trains: false, base: None })
    }

    /// Loads this rank's shards of a model, with fp32 master weights, gradients and AdamW state. If the model has a
    /// LoRA adapter, only that is trained.
    pub fn add_trainable(&mut self, source: &ModelSource, placement: &Placement) -> Result<Model> {
        self.add(LoadRequest { source, placement, trains: true, base: None })
    }

    pub(crate) fn add(&mut self, request: LoadRequest) -> Result<Model> {
        let spec = &request.source.spec;
        let weights = request.source.values();
        self.load(request, |unit| unit.load(spec, |param, elements| weights.read_for_shard(param, elements)))
    }

    /// Makes a model whose new units get their values from `fill`. If that fails on one rank, it fails on all.
    pub(super) fn load(&mut self, request: LoadRequest, fill: impl Fn(&Unit) -> Result<()>) -> Result<Model> {
        for &widths in &request.source.spec.widths {
            self.check_kernels_at(widths)?;
        }
        if let Some(images) = &request.source.spec.images {
            self.tower_bytes = self.tower_bytes.max(images.tower_bytes(self.compute)[0]);
        }
        self.world.enter("the loading of weights");
        let arrangement = match request.base {
            Some(base) => base.arrangement,
            None => request.placement.arrangement(
                &request.source.spec,
                self.group.size,
                self.ranks_per_machine,
            )?,
        };
        self.subgroups.connect_model(&self.world, &self.group, arrangement)?;
        let context = LoadContext {
            compute: self.compute,
            rank: self.group.rank,
            ranks: self.group.size,
            arrangement,
            offload_dir: &self.offload_dir,
            held_bytes: &self.held_bytes,
        };
        self.world.agree(catch_out_of_memory(|| {
            let mut model = Model::new(&context, request, fill)?;
            model.non_finite_when_loaded = model.non_finite_params()?;
            Ok(model)
        }))
    }

    /// Returns the dtype in which gradients cross between ranks. A single rank rounds nothing.
    pub(super) fn reduce_kind(&self) -> Kind {
        if self.reduce_dtype == ReduceDtype::Bf16 && self.group.size > 1 {
            Kind::BFloat16
        } else {
            Kind::Float
        }
    }

    /// Returns the bytes of the device that no model holds.
    pub(crate) fn free_bytes(&self) -> u64 {
        self.device_memory
            .saturating_sub(self.held_bytes.get() as u64 + self.tower_bytes + self.subgroups.taken_bytes)
    }

    /// Returns whether this rank is still at the same collective as the others.
    pub(crate) fn is_in_sync(&self) -> bool {
        !self.interrupted && self.group.is_idle() && self.subgroups.are_idle()
    }

    /// Refuses another engine's model, and any work after a pass has failed midway.
    pub(super) fn require_usable(&self, model: &Model) -> Result<()> {
        if !model.is_counted_in(&self.held_bytes) {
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
