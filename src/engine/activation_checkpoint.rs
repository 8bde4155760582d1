//! Gradient checkpointing: a stage's inputs, kept so that the backward pass can recompute its activations.

use tch::{Device, Tensor};

use super::shards::buffer::{Buffer, BufferAllocator, Fetch, Store};
use crate::error::Result;
use crate::recipe::Offload;

pub(super) struct CheckpointedInputs(Vec<Input>);

struct Input {
    shape: Vec<i64>,
    location: InputStorage,
}

enum InputStorage {
    /// The input is offloaded. Until the store has been waited for, it keeps the device's tensor alive.
    Offloaded(Buffer, Store),
    /// The input is on the device, or on its way back there.
    OnDevice(Fetch),
}

impl CheckpointedInputs {
    /// An input that the stage passes on unchanged among its `outputs` is in use anyway, so it is not offloaded.
    pub fn new(
        inputs: Vec<Tensor>,
        outputs: &[Tensor],
        offload: Offload,
        allocator: &BufferAllocator,
    ) -> Result<Self> {
        let mut kept = Vec::new();
        for input in inputs {
            let shape = input.size();
            let is_passed_on = outputs.iter().any(|output| output.data_ptr() == input.data_ptr());
            let location = if offload == Offload::None || is_passed_on {
                InputStorage::OnDevice(Fetch::Ready(input))
            } else {
                let (buffer, store) = allocator.offloaded_copy(&input.f_reshape([-1])?, offload)?;
                InputStorage::Offloaded(buffer, store)
            };
            kept.push(Input { shape, location });
        }
        Ok(Self(kept))
    }

    /// Waits for the copies to the host, which frees the device's tensors.
    pub fn wait_for_offload(&mut self) -> Result<()> {
        for input in &mut self.0 {
            if let InputStorage::Offloaded(_, store) = &mut input.location {
                std::mem::replace(store, Store::Done).wait()?;
            }
        }
        Ok(())
    }

    /// Starts to copy the offloaded inputs back to the device.
    pub fn prefetch(&mut self, device: Device) -> Result<()> {
        self.wait_for_offload()?;
        for input in &mut self.0 {
            if let InputStorage::Offloaded(buffer, _) = &input.location {
                input.location = InputStorage::OnDevice(buffer.fetch(device)?);
            }
        }
        Ok(())
    }

    /// Returns the inputs on the device.
    pub fn take(mut self, device: Device) -> Result<Vec<Tensor>> {
        self.prefetch(device)?;
        let mut inputs = Vec::new();
        for Input { shape, location } in self.0 {
            if let InputStorage::OnDevice(fetch) = location {
                inputs.push(fetch.wait()?.f_reshape(shape)?);
            }
        }
        Ok(inputs)
    }
}
