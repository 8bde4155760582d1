//! One rank's share of one unit.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use tch::{Device, Kind, Tensor};

use super::buffer::{Buffer, BufferAllocator};
use super::layout::UnitLayout;
use crate::error::Result;
use crate::model::{ModelSpec, Param};
use crate::ops::nf4;
use crate::recipe::Offload;

/// Models that differ only in their adapters share their other units, which never change.
pub(super) struct Unit {
    pub layout: UnitLayout,
    /// In the compute precision, or quantised.
    pub shard: Buffer,
    /// In fp32, if the shard is not and its weights move.
    master: Option<Buffer>,
    pub training: Option<Training>,
    /// The gathered unit, if it persists. An update drops it.
    pub copy: RefCell<Option<Tensor>>,
    lease: Lease,
}

/// Shards in fp32.
pub(super) struct Training {
    pub gradient: Buffer,
    pub moments: [Buffer; 2],
}

/// What a unit is made of on one rank, and so what the plan counts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MemoryKind {
    Shard,
    PersistentCopy,
    Gradient,
    Optimizer,
}

impl UnitLayout {
    /// Each with where it is kept and its bytes.
    pub fn memory(&self) -> [(MemoryKind, Offload, usize); 4] {
        let in_fp32 = if self.class.trained { 4 * self.shard_len() } else { 0 };
        let of_master = if self.has_master() { 4 * self.shard_len() } else { 0 };
        let copy = if self.persistent && !self.is_whole() { self.bytes(self.len) } else { 0 };
        [
            (MemoryKind::Shard, self.offload, self.bytes(self.shard_len())),
            (MemoryKind::PersistentCopy, Offload::None, copy),
            (MemoryKind::Gradient, self.offload, in_fp32),
            (MemoryKind::Optimizer, self.optimizer_offload, 2 * in_fp32 + of_master),
        ]
    }
}

impl Unit {
    /// With all weights zero. `held` counts the bytes on the device.
    pub fn allocate(
        layout: UnitLayout,
        allocator: &BufferAllocator,
        device: Device,
        held: &Rc<Cell<usize>>,
    ) -> Result<Self> {
        let len = layout.shard_len();
        let shard = allocator.zeros(layout.stored(len), layout.kind, layout.offload, true)?;
        let of_optimizer = || allocator.zeros(len, Kind::Float, layout.optimizer_offload, false);
        let master = layout.has_master().then(of_optimizer).transpose()?;
        let training = match layout.class.trained {
            true => Some(Training {
                gradient: allocator.zeros(len, Kind::Float, layout.offload, true)?,
                moments: [of_optimizer()?, of_optimizer()?],
            }),
            false => None,
        };
        let is_on_device = |place| place == Offload::None || (place == Offload::Cpu && !device.is_cuda());
        let bytes = layout.memory().iter().filter(|held| is_on_device(held.1)).map(|held| held.2).sum();
        Ok(Self { layout, shard, master, training, copy: RefCell::new(None), lease: Lease::new(held, bytes) })
    }

    /// On the device.
    pub fn held_bytes(&self) -> usize {
        self.lease.bytes
    }

    /// The most precise form of the shard.
    pub fn exact(&self) -> &Buffer {
        self.master.as_ref().unwrap_or(&self.shard)
    }

    /// Sets the master, and the shard to its rounded values.
    pub fn write_weights(&self, start: usize, values: &Tensor) -> Result<()> {
        if self.layout.class.quantized {
            let blocks = nf4::quantize(&values.f_to_device(self.shard.home())?)?;
            return self.shard.write(self.layout.stored(start), &blocks);
        }
        if self.layout.has_master() {
            self.exact().write(start, values)?;
        }
        self.shard.write(start, values)
    }

    /// Asks `read` for this rank's ranges, and for no others.
    pub fn load(
        &self,
        spec: &ModelSpec,
        read: impl Fn(&Param, Range<usize>) -> Result<Tensor>,
    ) -> Result<()> {
        self.layout.short_pieces().try_for_each(|piece| {
            self.write_weights(piece.in_shard.start, &read(&spec.params[piece.param.0], piece.elements)?)
        })
    }
}

/// A unit's entry in its engine's count of memory.
struct Lease {
    held: Rc<Cell<usize>>,
    bytes: usize,
}

impl Lease {
    fn new(held: &Rc<Cell<usize>>, bytes: usize) -> Self {
        held.set(held.get() + bytes);
        Self { held: held.clone(), bytes }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.held.set(self.held.get() - self.bytes);
    }
}
