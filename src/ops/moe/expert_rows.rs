//! Rows that are sorted by expert, which is the layout that the experts' operations compute on.

use std::cell::OnceCell;
use std::ops::Range;

use tch::{Device, Tensor};

use crate::error::Result;
use crate::ops::tape::tiled::narrow;
use crate::ops::{CudaKernels, Weights};
use crate::torch::upload;

/// The number of rows that each of some consecutive experts has.
pub(crate) struct ExpertRows {
    /// The experts that this rank computes, which are all of the layer's unless they are divided among ranks.
    pub(super) experts: Range<usize>,
    /// The number of experts in the layer.
    pub(super) layer_experts: i64,
    /// The routing kernels if they are in use, and the row after each expert's last, in int32.
    on_device: Option<(CudaKernels, Tensor)>,
    /// After a sort on the device, this is filled only if the host needs it.
    sizes: OnceCell<Vec<i64>>,
}

impl ExpertRows {
    /// Describes the rows of all of a layer's experts, which the device has sorted.
    pub(super) fn of_ends(kernels: CudaKernels, ends: Tensor) -> Self {
        let count = ends.numel();
        Self {
            experts: 0..count,
            layer_experts: count as i64,
            on_device: Some((kernels, ends)),
            sizes: OnceCell::new(),
        }
    }

    /// Describes the rows of all of a layer's experts, which the host has sorted.
    pub(super) fn of_sizes(sizes: Vec<i64>) -> Self {
        Self {
            experts: 0..sizes.len(),
            layer_experts: sizes.len() as i64,
            on_device: None,
            sizes: sizes.into(),
        }
    }

    /// Describes other rows of the same layer, which belong to these `experts`.
    pub(super) fn with_rows_of(&self, experts: Range<usize>, sizes: Vec<i64>) -> Result<Self> {
        let mut on_device = None;
        if let Some((kernels, ends)) = &self.on_device {
            on_device = Some((*kernels, upload(&ends_of(&sizes), ends.device())?));
        }
        Ok(Self { experts, layer_experts: self.layer_experts, on_device, sizes: sizes.into() })
    }

    /// Returns the routing kernels and the row after each expert's last, if those kernels are in use.
    pub(super) fn on_device(&self) -> Option<(CudaKernels, Tensor)> {
        self.on_device.as_ref().map(|(kernels, ends)| (*kernels, ends.shallow_clone()))
    }

    /// Returns the row after each expert's last, on `device`, without a wait for it.
    pub(super) fn ends(&self, device: Device) -> Result<Tensor> {
        match &self.on_device {
            Some((_, ends)) => Ok(ends.shallow_clone()),
            None => upload(&ends_of(self.sizes.get().map_or(&[], Vec::as_slice)), device),
        }
    }

    /// Returns the number of rows of each expert. After a sort on the device, the first call waits for it.
    pub(super) fn sizes(&self, weights: &Weights) -> Result<&[i64]> {
        weights.depends_on_host.set(true);
        let mut ends = Vec::new();
        if let (None, Some((_, on_device))) = (self.sizes.get(), &self.on_device) {
            ends = Vec::<i32>::try_from(on_device)?;
        }
        let starts = [0].iter().chain(&ends);
        Ok(self.sizes.get_or_init(|| starts.zip(&ends).map(|(start, end)| i64::from(end - start)).collect()))
    }

    /// Returns a function that takes these experts' part of a tensor whose first dimension has all the layer's.
    pub(super) fn own_part(&self) -> impl Fn(Tensor) -> Result<Tensor> + Copy + use<> {
        let Range { start, end } = self.experts;
        move |of_all_experts| narrow(&of_all_experts, 0, &(start..end))
    }
}

fn ends_of(sizes: &[i64]) -> Vec<i32> {
    let add = |end: &mut i32, &size: &i64| {
        *end += size as i32;
        Some(*end)
    };
    sizes.iter().scan(0, add).collect()
}
