//! One rank's share of one unit: its shard of the weights and, if they are trained, of the gradient and the optimizer.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use tch::{Device, Kind, Tensor};

use super::buffer::{Buffer, BufferAllocator};
use super::layout::UnitLayout;
use crate::activity;
use crate::error::Result;
use crate::model::{ModelSpec, Param};
use crate::ops::linear::nf4;
use crate::recipe::Offload;

/// Models that differ only in their adapters share their other units, which never change.
pub(in crate::engine) struct Unit {
    pub layout: UnitLayout,
    /// This rank's weights, in the compute precision or quantised.
    pub shard: Buffer,
    /// The fp32 master weights, if the weights change and the shard is not in fp32.
    master: Option<Buffer>,
    pub training: Option<TrainingState>,
    /// The gathered weights of a persistent unit. An update drops them, and the next pass gathers them again.
    pub persistent_copy: RefCell<Option<Tensor>>,
    lease: MemoryLease,
}

/// This rank's fp32 shards of the gradient and of AdamW's moments.
pub(in crate::engine) struct TrainingState {
    pub gradient: Buffer,
    pub first_moment: Buffer,
    pub second_moment: Buffer,
    /// The whole gradient of this rank's passes so far, in a unit that defers its reduction.
    pub unreduced: RefCell<Option<Tensor>>,
}

/// The kinds of memory that a unit holds between passes.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::engine) enum MemoryKind {
    Shard,
    PersistentCopy,
    Gradient,
    UnreducedGradient,
    Optimizer,
}

impl UnitLayout {
    /// Returns where one kind of the unit's memory is kept, and its bytes on this rank.
    pub fn memory(&self, kind: MemoryKind) -> (Offload, usize) {
        match kind {
            MemoryKind::Shard => (self.offload, self.bytes(self.shard_len())),
            MemoryKind::PersistentCopy if self.persistent && !self.is_whole() => {
                (Offload::None, self.bytes(self.len))
            }
            MemoryKind::PersistentCopy => (Offload::None, 0),
            MemoryKind::Gradient => (self.offload, if self.class.trained { 4 * self.shard_len() } else { 0 }),
            MemoryKind::UnreducedGradient => {
                (Offload::None, if self.defers_reduction { 4 * self.len } else { 0 })
            }
            MemoryKind::Optimizer => (self.optimizer_offload, self.optimizer_bytes()),
        }
    }
}

impl Unit {
    /// Allocates the unit with all values zero, and adds its bytes on the device to `held_bytes`.
    pub fn allocate(
        layout: UnitLayout,
        allocator: &BufferAllocator,
        device: Device,
        held_bytes: &Rc<Cell<usize>>,
    ) -> Result<Self> {
        activity::advance();
        let len = layout.shard_len();
        let shard = allocator.zeros(layout.stored_len(len), layout.kind, layout.offload, true)?;
        let is_fetched = layout.class.trained && !layout.is_updated_on_host();
        let optimizer_buffer = || allocator.zeros(len, Kind::Float, layout.optimizer_offload, is_fetched);
        let master = layout.has_master().then(optimizer_buffer).transpose()?;
        let mut training = None;
        if layout.class.trained {
            training = Some(TrainingState {
                gradient: allocator.zeros(len, Kind::Float, layout.offload, true)?,
                first_moment: optimizer_buffer()?,
                second_moment: optimizer_buffer()?,
                unreduced: RefCell::new(None),
            });
        }

        let mut device_bytes = 0;
        for kind in [
            MemoryKind::Shard,
            MemoryKind::PersistentCopy,
            MemoryKind::Gradient,
            MemoryKind::UnreducedGradient,
            MemoryKind::Optimizer,
        ] {
            let (offload, bytes) = layout.memory(kind);
            if offload == Offload::None || (offload == Offload::Cpu && !device.is_cuda()) {
                device_bytes += bytes;
            }
        }
        let lease = MemoryLease::new(held_bytes, device_bytes);
        Ok(Self { layout, shard, master, training, persistent_copy: RefCell::new(None), lease })
    }

    /// Returns the unit's bytes on the device.
    pub fn held_bytes(&self) -> usize {
        self.lease.bytes
    }

    /// Returns the most precise form of this rank's weights, which is the shard itself if there is no master copy.
    pub fn master_weights(&self) -> &Buffer {
        self.master.as_ref().unwrap_or(&self.shard)
    }

    /// Writes `values` into the master weights, and their rounded or quantised form into the shard.
    pub fn write_weights(&self, start: usize, values: &Tensor) -> Result<()> {
        if self.layout.class.quantized {
            let blocks = nf4::quantize(&values.f_to_device(self.shard.home())?)?;
            return self.shard.write(self.layout.stored_len(start), &blocks);
        }
        if let Some(master) = &self.master {
            master.write(start, values)?;
        }
        self.shard.write(start, values)
    }

    /// Fills the weights from `read`, which is asked for this rank's ranges and for no others.
    pub fn load(
        &self,
        spec: &ModelSpec,
        read: impl Fn(&Param, Range<usize>) -> Result<Tensor>,
    ) -> Result<()> {
        for piece in self.layout.short_pieces() {
            self.write_weights(piece.in_shard.start, &read(&spec.params[piece.param.0], piece.elements)?)?;
        }
        Ok(())
    }
}

/// A unit's entry in its engine's count of device memory. Dropping it takes the entry out.
struct MemoryLease {
    held_bytes: Rc<Cell<usize>>,
    bytes: usize,
}

impl MemoryLease {
    fn new(held_bytes: &Rc<Cell<usize>>, bytes: usize) -> Self {
        held_bytes.set(held_bytes.get() + bytes);
        Self { held_bytes: held_bytes.clone(), bytes }
    }
}

impl Drop for MemoryLease {
    fn drop(&mut self) {
        self.held_bytes.set(self.held_bytes.get() - self.bytes);
    }
}
