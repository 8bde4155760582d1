//! Prepare, then run: all that a pass needs of its pack goes to the device in one copy, before the first stage.
//!
//! A stage lists its `Upload`s, each of which says how to build some tensors on the host. `PreparedPack::new` builds and copies
//! them all. While the stage runs, its operations describe the same uploads again, and get the tensors that are there already.
//! So layers share their indices, and no copy from the host comes between two kernels.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::rc::Rc;

use tch::{Device, Kind, Tensor};

use crate::error::{Error, Result};
use crate::torch::upload_tensor;

/// Each tensor begins at a multiple of this many bytes, which is the widest load of a kernel.
const ALIGNMENT: i64 = 16;

/// Tensors that follow from a pack and a model's shape alone, and that are not built yet.
pub(crate) struct Upload<'inputs> {
    key: UploadKey,
    build: Box<dyn FnOnce() -> Result<Vec<Tensor>> + 'inputs>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct UploadKey {
    name: &'static str,
    variant: u64,
}

impl<'inputs> Upload<'inputs> {
    /// Within one pass, uploads with the same `name` and `variant` must build the same tensors.
    pub fn new(
        name: &'static str,
        variant: impl Hash,
        build: impl FnOnce() -> Result<Vec<Tensor>> + 'inputs,
    ) -> Self {
        let variant = BuildHasherDefault::<DefaultHasher>::default().hash_one(variant);
        Self { key: UploadKey { name, variant }, build: Box::new(build) }
    }

    /// Returns the upload of one list of int64 indices.
    pub fn of_indices<Indices: IntoIterator<Item = u32>>(
        name: &'static str,
        indices: impl FnOnce() -> Indices + 'inputs,
    ) -> Self {
        Self::new(name, (), || Ok(vec![index_tensor(indices())?]))
    }
}

/// Returns the indices as an int64 tensor on the host.
pub(crate) fn index_tensor(indices: impl IntoIterator<Item = u32>) -> Result<Tensor> {
    Ok(Tensor::f_from_slice(&indices.into_iter().map(i64::from).collect::<Vec<_>>())?)
}

/// The tensors of one pass, on its device.
#[derive(Default)]
pub(crate) enum PreparedPack {
    /// Each upload is made when it is asked for. This is for an operation that is checked outside any model.
    #[default]
    OnDemand,
    Uploaded(UploadedTensors),
}

pub(crate) struct UploadedTensors(HashMap<UploadKey, Rc<[Tensor]>>);

impl PreparedPack {
    pub fn new<'inputs>(uploads: impl IntoIterator<Item = Upload<'inputs>>, device: Device) -> Result<Self> {
        let mut counts: Vec<(UploadKey, usize)> = Vec::new();
        let mut on_host = Vec::new();
        for Upload { key, build } in uploads {
            if counts.iter().all(|(known, _)| *known != key) {
                let tensors = build()?;
                counts.push((key, tensors.len()));
                on_host.extend(tensors);
            }
        }
        let mut on_device = in_one_copy(on_host, device)?.into_iter();
        let by_key = counts.into_iter().map(|(key, count)| (key, on_device.by_ref().take(count).collect()));
        Ok(Self::Uploaded(UploadedTensors(by_key.collect())))
    }

    /// Returns the upload's tensors, in the order in which it builds them.
    pub fn get(&self, Upload { key, build }: Upload, device: Device) -> Result<Rc<[Tensor]>> {
        match self {
            Self::OnDemand => Ok(in_one_copy(build()?, device)?.into()),
            Self::Uploaded(UploadedTensors(by_key)) => by_key.get(&key).cloned().ok_or_else(|| {
                Error::Failure(format!(
                    "a stage reads {} without listing that upload, which is a bug in zrl",
                    key.name
                ))
            }),
        }
    }
}

/// Copies the tensors to the device as one buffer of bytes, and returns views of that.
fn in_one_copy(tensors: Vec<Tensor>, device: Device) -> Result<Vec<Tensor>> {
    if !device.is_cuda() {
        return Ok(tensors);
    }
    let length_of = |tensor: &Tensor| (tensor.numel() * tensor.kind().elt_size_in_bytes()) as i64;
    let mut starts = Vec::new();
    let mut end = 0;
    for tensor in &tensors {
        starts.push(end);
        end += (length_of(tensor) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
    let views_of = |buffer: &Tensor| -> Result<Vec<Tensor>> {
        let view = |(tensor, &start): (&Tensor, &i64)| {
            buffer
                .f_narrow(0, start, length_of(tensor))?
                .f_view_dtype(tensor.f_kind()?)?
                .f_view(&tensor.size()[..])
        };
        Ok(tensors.iter().zip(&starts).map(view).collect::<Result<_, _>>()?)
    };

    let buffer = Tensor::f_zeros([end], (Kind::Uint8, Device::Cpu))?;
    for (mut view, tensor) in views_of(&buffer)?.into_iter().zip(&tensors) {
        view.f_copy_(tensor)?;
    }
    views_of(&upload_tensor(&buffer, device)?)
}
