//! zrl's tensor-core kernels, which are written in Triton. `kernels/` holds their source, and each file here launches the kernels
//! of the file of its name.
//!
//! The build compiles them for every architecture and embeds the cubins, so a run needs neither Python nor Triton.
#![allow(unsafe_code)]

mod delta_rule;
mod grouped_matmul;
mod paged_attention;
mod trie_attention;

pub(in crate::ops) use delta_rule::ChunkKernels;
use tch::{Device, Kind, Tensor};
pub(in crate::ops) use trie_attention::TrieAttention;

use crate::error::{Error, Result};
use crate::torch::{Argument, Grid, Module, dtype_name};

/// Triton's loads assume that each pointer is a multiple of this many bytes.
const ALIGNMENT: usize = 16;
/// The kernels take sizes in vectors of so many elements, which tells the compiler that every row is aligned.
const VECTOR: i64 = 8;

static CUBINS: &[Cubin] = &include!(concat!(env!("OUT_DIR"), "/triton/cubins.rs"));

/// One variant of a kernel, compiled for one architecture.
#[derive(Debug)]
struct Cubin {
    name: &'static str,
    capability: [i32; 2],
    threads: i64,
    shared_bytes: u32,
    /// The name and Triton's type of each parameter.
    parameters: &'static [(&'static str, &'static str)],
    /// The rows that one program takes, if the host lays out its blocks.
    rows: usize,
    image: &'static [u8],
}

/// The kernels for one dtype of activations, loaded on this rank's GPU. Like any `Module`, they are never unloaded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TritonKernels {
    loaded: &'static [(&'static Cubin, Module)],
    kind: Kind,
}

/// The value of a kernel's parameter.
#[derive(Clone, Copy)]
enum Parameter<'call> {
    Tensor(&'call Tensor),
    /// A matrix with dense rows, whose stride is another argument.
    Strided(&'call Tensor),
    /// A pointer that the kernel does not follow.
    Null,
    Int(i64),
    Float(f64),
}

impl TritonKernels {
    /// Loads the cubins that run on a GPU of this capability. If the build has none, each launch says so.
    pub(super) fn load(gpu: usize, kind: Kind, [major, minor]: [i32; 2]) -> Result<Self> {
        let runs_here = |cubin: &&Cubin| {
            // From Hopper on, Triton uses instructions that only the very same architecture has.
            let [own_major, own_minor] = cubin.capability;
            own_major == major && (own_minor == minor || major == 8) && cubin.name.ends_with(dtype_name(kind))
        };
        let mut loaded = Vec::new();
        for cubin in CUBINS.iter().filter(runs_here) {
            let aligned = cubin.image.to_vec();
            // SAFETY: the image is all of a cubin that the build has compiled.
            let mut module = unsafe { Module::load(&aligned, gpu) }?;
            module.set_shared_memory(cubin.name, cubin.shared_bytes)?;
            loaded.push((cubin, module));
        }
        Ok(Self { loaded: loaded.leak(), kind })
    }

    fn find(&self, kernel: &str) -> Result<&(&Cubin, Module)> {
        let name = format!("{kernel}_{}", dtype_name(self.kind));
        let found = self.loaded.iter().find(|(cubin, _)| cubin.name == name);
        found.ok_or_else(|| Error::Failure("this build of zrl has no Triton kernels for this GPU".into()))
    }

    /// Launches a kernel, after checking `arguments` against the names and types of its parameters.
    ///
    /// # Safety
    /// The tensors' shapes and the indices in them keep the kernel within the tensors.
    unsafe fn launch(&self, kernel: &str, blocks: [i64; 2], arguments: &[(&str, Parameter)]) -> Result<()> {
        let (cubin, module) = self.find(kernel)?;
        let name = cubin.name;
        let convert = |(&(wanted, of_type), &(given, value)): (&(&str, &str), &(&str, Parameter))| {
            value.as_argument(of_type, module.device()).filter(|_| given == wanted)
        };
        let converted: Option<Vec<_>> = cubin.parameters.iter().zip(arguments).map(convert).collect();
        let Some(mut converted) = converted.filter(|all| all.len() == cubin.parameters.len()) else {
            return Err(Error::Failure(format!("{name} got the wrong arguments, which is a bug in zrl")));
        };
        // Triton appends two pointers to scratch memory, which these kernels do not use.
        converted.extend([Argument::Pointer(std::ptr::null_mut()); 2]);
        // SAFETY: the arguments match the parameters, and the caller vouches for their values.
        unsafe { module.launch(name, Grid { blocks, threads: cubin.threads }, &converted) }
    }
}

fn tensors<'call, const N: usize>(
    named: [(&'static str, &'call Tensor); N],
) -> [(&'static str, Parameter<'call>); N] {
    named.map(|(name, tensor)| (name, Parameter::Tensor(tensor)))
}

impl Parameter<'_> {
    /// Returns `None` unless this value suits a parameter of Triton's type `of_type`.
    fn as_argument(self, of_type: &str, device: Device) -> Option<Argument> {
        match (self, of_type) {
            (Self::Int(value), "i32") => value.try_into().ok().map(Argument::Int),
            (Self::Float(value), "fp32") => Some(Argument::Float(value as f32)),
            (Self::Null, _) if of_type.starts_with('*') => Some(Argument::Pointer(std::ptr::null_mut())),
            (Self::Tensor(tensor) | Self::Strided(tensor), _) => {
                let has_type = matches!(
                    (tensor.kind(), of_type),
                    (Kind::BFloat16, "*bf16")
                        | (Kind::Float, "*fp32")
                        | (Kind::Int, "*i32")
                        | (Kind::Uint8, "*u8")
                );
                let is_dense = match (self, &tensor.stride()[..]) {
                    (Self::Strided(_), &[stride, step]) => stride % VECTOR == 0 && step == 1,
                    _ => tensor.is_contiguous(),
                };
                let is_aligned = tensor.data_ptr().addr().is_multiple_of(ALIGNMENT);
                (has_type && is_dense && is_aligned && tensor.device() == device)
                    .then(|| Argument::Pointer(tensor.data_ptr()))
            }
            _ => None,
        }
    }
}
