//! One safetensors file, read or written a range at a time.
//!
//! Ranges are read straight into tensors. Mapping the file instead would count it as the rank's memory, and would
//! kill the process if the file shrank or its network drive went away.

use std::ops::Range;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tch::{Kind, Tensor};
use xxhash_rust::xxh3::Xxh3;

use crate::error::{AtPath, Error, Result, bad_input};
use crate::storage::{WatchedFile, refuse_lfs_pointer};
use crate::torch::{UninitTensor, bytes_of};

/// The safetensors format limits a header to this many bytes.
const LONGEST_HEADER: u64 = 100_000_000;
const KINDS: [(Dtype, Kind); 3] =
    [(Dtype::F32, Kind::Float), (Dtype::BF16, Kind::BFloat16), (Dtype::F16, Kind::Half)];

/// The description of a tensor that is to be written.
pub(in crate::model) struct TensorHeader {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl TensorHeader {
    pub fn new(name: String, kind: Kind, shape: Vec<usize>) -> Result<Self> {
        match KINDS.iter().find(|known| known.1 == kind) {
            Some(&(dtype, _)) => Ok(Self { name, dtype, shape }),
            None => Err(Error::Failure(format!("{name} cannot be written as {kind:?}"))),
        }
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

/// An open safetensors file with its parsed header.
pub(crate) struct TensorFile {
    path: PathBuf,
    file: WatchedFile,
    header: Metadata,
    data_start: u64,
}

impl TensorFile {
    /// Opens a file for reading, and checks that it is as long as its header says.
    pub fn open(path: &Path) -> Result<Self> {
        let file = WatchedFile::open(path).reading(path)?;
        let size = file.size().reading(path)?;
        let mut start = vec![0; size.min(64) as usize];
        file.read_exact_at(&mut start, 0).reading(path)?;
        refuse_lfs_pointer(path, &start)?;

        let header_size = start.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        if header_size > LONGEST_HEADER {
            bad_input!("{} is not a safetensors file", path.display());
        }
        let data_start = 8 + header_size;
        let truncated = |needed: u64| {
            let path = path.display();
            Error::Input(format!(
                "{path} is truncated: it has {size} bytes and needs {needed}. Fetch it again"
            ))
        };
        if size < data_start {
            return Err(truncated(data_start));
        }

        let mut text = vec![0; header_size as usize];
        file.read_exact_at(&mut text, 8).reading(path)?;
        let header: Metadata =
            serde_json::from_slice(&text).map_err(|error| format!("bad header: {error}")).reading(path)?;
        let needed = data_start.saturating_add(header.data_len() as u64);
        if size < needed {
            return Err(truncated(needed));
        }
        Ok(Self { path: path.into(), file, header, data_start })
    }

    /// Creates a file with a header for these tensors, whose values `write` then supplies in any order.
    pub(in crate::model) fn create(path: &Path, mut tensors: Vec<TensorHeader>) -> Result<Self> {
        // Readers that map the file need each tensor aligned to its element size.
        tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.dtype.bitsize()));
        Ok(Self::create_with_header(path, tensors)?.0)
    }

    /// Writes and syncs a whole file, whose values `parts` yields in order. Returns the file's checksum, which is taken
    /// from what was meant to be written, and needs no second pass over the file.
    pub fn write_whole(
        path: &Path,
        kind: Kind,
        tensors: Vec<(String, Vec<usize>)>,
        parts: impl Iterator<Item = Result<Tensor>>,
    ) -> Result<String> {
        let headers = tensors.into_iter().map(|(name, shape)| TensorHeader::new(name, kind, shape));
        let (Self { file, data_start, .. }, header) =
            Self::create_with_header(path, headers.collect::<Result<_>>()?)?;
        let mut hasher = Xxh3::new();
        hasher.update(&header);
        let mut offset = data_start;
        for part in parts {
            bytes_of(&part?, |bytes| {
                hasher.update(bytes);
                file.write_all_at(bytes, offset).writing(path)?;
                offset += bytes.len() as u64;
                Ok(())
            })?;
        }
        file.sync().writing(path)?;
        Ok(format!("{:032x}", hasher.digest128()))
    }

    /// Creates the file, and returns it with the bytes before its data.
    fn create_with_header(path: &Path, tensors: Vec<TensorHeader>) -> Result<(Self, Vec<u8>)> {
        let mut end = 0;
        let placed = tensors.into_iter().map(|tensor| {
            let start = end;
            end += tensor.bytes();
            (tensor.name, TensorInfo { dtype: tensor.dtype, shape: tensor.shape, data_offsets: (start, end) })
        });
        let header =
            Metadata::new(Some([("format".into(), "pt".into())].into()), placed.collect()).writing(path)?;

        let mut text = serde_json::to_vec(&header).writing(path)?;
        text.resize(text.len().next_multiple_of(8), b' ');

        let start = [&(text.len() as u64).to_le_bytes(), &text[..]].concat();
        let file = WatchedFile::create(path).writing(path)?;
        file.write_all_at(&start, 0).writing(path)?;
        Ok((Self { path: path.into(), file, header, data_start: start.len() as u64 }, start))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    /// Returns a tensor's shape and dtype.
    pub fn describe(&self, name: &str) -> Result<(&[usize], Kind)> {
        let info = self.info(name)?;
        match KINDS.iter().find(|known| known.0 == info.dtype) {
            Some((_, kind)) => Ok((&info.shape, *kind)),
            None => {
                bad_input!("{} holds {name} as {}, which is not implemented", self.path.display(), info.dtype)
            }
        }
    }

    /// Returns a range of the flattened tensor, in the file's dtype.
    pub fn read(&self, name: &str, elements: Range<usize>) -> Result<Tensor> {
        self.read_as(name, self.describe(name)?.1, elements)
    }

    /// Reads a tensor's bytes as elements of `kind`, whatever its dtype is, and returns a range of those.
    pub(in crate::model) fn read_as(&self, name: &str, kind: Kind, elements: Range<usize>) -> Result<Tensor> {
        if elements.end.saturating_mul(kind.elt_size_in_bytes()) > self.bytes_in(name)? {
            bad_input!("{} holds too little of {name}", self.path.display());
        }
        UninitTensor::new(elements.len(), kind)?
            .fill(|bytes| self.read_bytes(name, elements.start * kind.elt_size_in_bytes(), bytes))
    }

    /// Fills `bytes` from a tensor, beginning with its byte `first`. The caller keeps them within the tensor.
    pub(super) fn read_bytes(&self, name: &str, first: usize, bytes: &mut [u8]) -> Result<()> {
        let offset = self.data_start + (self.info(name)?.data_offsets.0 + first) as u64;
        self.file.read_exact_at(bytes, offset).reading(&self.path)
    }

    fn bytes_in(&self, name: &str) -> Result<usize> {
        let (start, end) = self.info(name)?.data_offsets;
        Ok(end - start)
    }

    /// Writes the bytes of `values` into a tensor. `first` is their place, counted in elements of their own dtype.
    pub(in crate::model) fn write(&self, name: &str, first: usize, values: &Tensor) -> Result<()> {
        let (start, end) = self.info(name)?.data_offsets;
        let start = start + first * values.f_kind()?.elt_size_in_bytes();
        bytes_of(values, |bytes| {
            if start + bytes.len() > end {
                return Err(format!("{name} has the wrong size")).writing(&self.path);
            }
            self.file.write_all_at(bytes, self.data_start + start as u64).writing(&self.path)
        })
    }

    pub(super) fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.header
            .info(name)
            .ok_or_else(|| Error::Input(format!("{} has no tensor {name}", self.path.display())))
    }
}
