//! A stage's inputs, kept for the backward pass to recompute from.

use tch::{Device, Tensor};

use super::buffer::{Buffer, BufferAllocator, Fetch};
use crate::error::Result;
use crate::recipe::Offload;
use crate::torch::AsyncCopy;

pub(super) struct CheckpointedInputs(Vec<(Vec<i64>, Kept)>);

enum Kept {
    Away(Buffer, Option<AsyncCopy>),
    Coming(Fetch),
}

impl CheckpointedInputs {
    /// An input that the stage hands on unchanged is in use anyway, and stays where it is.
    pub fn new(
        inputs: Vec<Tensor>,
        outputs: &[Tensor],
        offload: Offload,
        allocator: &BufferAllocator,
    ) -> Result<Self> {
        let keep = |input: Tensor| {
            if offload == Offload::None || outputs.iter().any(|output| output.data_ptr() == input.data_ptr())
            {
                return Ok((input.size(), Kept::Coming(Fetch::Here(input))));
            }
            let (buffer, copy) = allocator.stash(&input.f_reshape([-1])?, offload)?;
            Ok((input.size(), Kept::Away(buffer, copy)))
        };
        inputs.into_iter().map(keep).collect::<Result<_>>().map(Self)
    }

    /// Frees the device's copies, once they have had a stage's time to leave.
    pub fn settle(&mut self) -> Result<()> {
        for (_, kept) in &mut self.0 {
            if let Kept::Away(_, copy) = kept {
                copy.take().map(AsyncCopy::wait).transpose()?;
            }
        }
        Ok(())
    }

    /// Starts to bring back those that are away.
    pub fn prefetch(&mut self, device: Device) -> Result<()> {
        self.settle()?;
        for (_, kept) in &mut self.0 {
            if let Kept::Away(buffer, _) = kept {
                *kept = Kept::Coming(buffer.fetch(device)?);
            }
        }
        Ok(())
    }

    pub fn take(mut self, device: Device) -> Result<Vec<Tensor>> {
        self.prefetch(device)?;
        let arrive = |(shape, kept): (Vec<i64>, Kept)| match kept {
            Kept::Coming(fetch) => Some(fetch.wait().and_then(|values| Ok(values.f_reshape(shape)?))),
            Kept::Away(..) => None,
        };
        self.0.into_iter().filter_map(arrive).collect()
    }
}
