//! One rank's share of one unit: its shard of the weights and, if they are trained, of the gradient and the optimizer.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use tch::{Device, Kind, Tensor};

use super::buffer::{Buffer, BufferAllocator};
use super::layout::UnitLayout;
use crate::activity;
use crate::error::{Error, Result};
use crate::model::{ModelSpec, Param};
use crate::ops::BlockFormat;
use crate::ops::linear::nf4;
use crate::ops::{MOMENT_BLOCK, Moment, join_master, split_master};
use crate::recipe::Offload;

/// Models that differ only in their adapters share their other units, which never change.
pub(in crate::engine) struct Unit {
    pub layout: UnitLayout,
    /// This rank's weights, in the compute precision or quantised.
    pub shard: Buffer,
    /// The fp32 master weights, if the weights change and the shard is not in fp32. A compact unit has only their low bits here.
    pub master: Option<Buffer>,
    pub training: Option<TrainingState>,
    /// The gathered weights of a persistent unit. An update drops them, and the next pass gathers them again.
    pub persistent_copy: RefCell<Option<Tensor>>,
    lease: MemoryLease,
}

/// This rank's shards of the gradient and of AdamW's moments.
pub(in crate::engine) struct TrainingState {
    pub gradient: Buffer,
    /// The first moment and the second, in fp32 or as the codes of the compact state.
    pub moments: [Buffer; 2],
    /// The scales of those codes.
    pub scales: Option<[Buffer; 2]>,
    /// The whole gradient of this rank's passes so far, in a unit that defers its reduction.
    pub unreduced: RefCell<Option<Tensor>>,
}

/// One of the arrays that a checkpoint holds of a unit, always in fp32.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::engine) enum StateArray {
    Master,
    Moment(Moment),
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
            MemoryKind::Gradient => (self.offload, self.gradient_bytes()),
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
        let optimizer_buffer = |len, kind| allocator.zeros(len, kind, layout.optimizer_offload, is_fetched);
        let state_buffer =
            |compact_kind| optimizer_buffer(len, if layout.is_compact { compact_kind } else { Kind::Float });
        let master = layout.has_master().then(|| state_buffer(Kind::Int16)).transpose()?;
        let mut training = None;
        if layout.class.trained {
            let scales = || optimizer_buffer(len / MOMENT_BLOCK, Kind::Float);
            training = Some(TrainingState {
                gradient: allocator.zeros(len, layout.gradient_kind(), layout.offload, true)?,
                moments: [
                    state_buffer(Moment::First.code_kind())?,
                    state_buffer(Moment::Second.code_kind())?,
                ],
                scales: if layout.is_compact { Some([scales()?, scales()?]) } else { None },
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

    /// Returns a part of this rank's master weights or of a moment. The shard itself stands in for a master that the unit lacks.
    pub fn read(&self, array: StateArray, part: Range<usize>) -> Result<Tensor> {
        let StateArray::Moment(moment) = array else {
            return match &self.master {
                Some(low_bits) if self.layout.is_compact => {
                    join_master(&self.shard.read(part.clone())?, &low_bits.read(part)?)
                }
                master => master.as_ref().unwrap_or(&self.shard).read(part),
            };
        };
        let (values, scales) = self.moment(moment)?;
        let Some(scales) = scales else { return values.read(part) };
        let blocks = part.start / MOMENT_BLOCK..part.end.div_ceil(MOMENT_BLOCK);
        let codes = values.read(blocks.start * MOMENT_BLOCK..blocks.end * MOMENT_BLOCK)?;
        let decoded = moment.decode(&codes, &scales.read(blocks)?)?;
        Ok(decoded.f_narrow(0, (part.start % MOMENT_BLOCK) as i64, part.len() as i64)?)
    }

    /// Writes a part of a moment, which begins with a block and ends with one or with its parameter.
    pub fn write_moment(&self, moment: Moment, start: usize, values: &Tensor) -> Result<()> {
        let (stored, scales) = self.moment(moment)?;
        let Some(scales) = scales else { return stored.write(start, values) };
        let padding = values.numel().next_multiple_of(MOMENT_BLOCK) - values.numel();
        let [codes, of_blocks] = moment.encode(&values.f_constant_pad_nd([0, padding as i64])?)?;
        stored.write(start, &codes)?;
        scales.write(start / MOMENT_BLOCK, &of_blocks)
    }

    /// Returns a moment's buffer, and that of its scales if it has any.
    fn moment(&self, moment: Moment) -> Result<(&Buffer, Option<&Buffer>)> {
        let no_moments = || Error::Failure("a frozen unit has no moments, which is a bug in zrl".into());
        let TrainingState { moments, scales, .. } = self.training.as_ref().ok_or_else(no_moments)?;
        Ok((&moments[moment as usize], scales.as_ref().map(|scales| &scales[moment as usize])))
    }

    /// Writes `values` into the master weights, and their rounded or quantised form into the shard. A unit in a
    /// published format takes the bytes of its blocks instead.
    pub fn write_weights(&self, start: usize, values: &Tensor) -> Result<()> {
        if let Some(format) = self.layout.class.quantized {
            let blocks = match format {
                BlockFormat::Nf4 => nf4::quantize(&values.f_to_device(self.shard.home())?)?,
                _ if values.f_kind()? == Kind::Uint8 => values.shallow_clone(),
                _ => {
                    return Err(Error::Failure(
                        "weights in a published format were overwritten, which is a bug in zrl".into(),
                    ));
                }
            };
            return self.shard.write(self.layout.stored_len(start), &blocks);
        }
        if let Some(low_bits) = self.master.as_ref().filter(|_| self.layout.is_compact) {
            let [high, low] = split_master(values)?;
            low_bits.write(start, &low)?;
            return self.shard.write(start, &high);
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
