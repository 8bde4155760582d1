//! The quantised formats in which weights are published: block-wise FP8, MXFP4 and bitsandbytes' NF4.
//!
//! Any range of a tensor can be dequantised by itself, so a rank reads little more than its own shard.

use std::collections::BTreeMap;
use std::ops::Range;

use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;
use tch::{Device, Kind, Tensor};

use super::config::ConfigResult;
use super::tensor_set::TensorSet;
use crate::error::{AtPath, Result, bad_input};
use crate::model::spec::Quantization;
use crate::model::{Param, ParamRole};
use crate::ops::BlockFormat;

pub(in crate::model) const QUANTIZATION_CONFIG: &str = "quantization_config";

const FP8_SCALES: &str = "_scale_inv";
const MXFP4_CODES: &str = "_blocks";
const MXFP4_SCALES: &str = "_scales";
const NF4_STATE: &str = ".quant_state.bitsandbytes__nf4";
/// The number of MXFP4 values that share a scale.
const MXFP4_BLOCK: usize = 32;

/// One tensor as the model sees it, which in a quantised format is several tensors of the files.
pub(in crate::model) struct StoredTensor {
    pub shape: Vec<usize>,
    encoding: Encoding,
}

enum Encoding {
    Plain,
    Fp8 { block: [usize; 2] },
    Mxfp4,
    Nf4(Nf4State),
}

/// The settings that bitsandbytes stores beside each matrix, as JSON.
#[derive(Deserialize)]
struct Nf4State {
    shape: Vec<usize>,
    blocksize: usize,
    dtype: String,
    /// With double quantisation, the blocks' scales are quantised in turn, in blocks of this size.
    nested_blocksize: Option<usize>,
    #[serde(default)]
    nested_offset: f64,
}

impl Quantization {
    pub fn of(config: &Value) -> ConfigResult<Option<Self>> {
        let keys = &config[QUANTIZATION_CONFIG];
        let is_nf4 = keys["load_in_4bit"] == true && keys["bnb_4bit_quant_type"] == "nf4";
        match keys["quant_method"].as_str() {
            _ if keys.is_null() => Ok(None),
            Some("fp8") => {
                match serde_json::from_value::<Option<[usize; 2]>>(keys["weight_block_size"].clone()) {
                    Ok(block) if block.is_none_or(|block| !block.contains(&0)) => {
                        Ok(Some(Self::Fp8 { block }))
                    }
                    _ => {
                        Err(format!("{QUANTIZATION_CONFIG}.weight_block_size must be two positive integers"))
                    }
                }
            }
            Some("mxfp4") => Ok(Some(Self::Mxfp4)),
            Some("bitsandbytes") if is_nf4 => Ok(Some(Self::Nf4)),
            _ => Err(format!(
                "{QUANTIZATION_CONFIG} has the quant_method {}, and zrl reads only \"fp8\", \"mxfp4\" and \"bitsandbytes\" in \
                 NF4. Start from the model's unquantised weights",
                keys["quant_method"]
            )),
        }
    }

    /// Returns the format in which `param` can stay in memory if the files have quantised it, with the suffix of the tensor
    /// that shows that they have.
    pub fn in_memory(self, param: &Param) -> Option<(BlockFormat, &'static str)> {
        let fills_blocks = |format: BlockFormat, width: usize| width.is_multiple_of(format.values());
        let is_transposed = param.slice.as_ref().is_some_and(|slice| slice.fused.is_transposed);
        match self {
            _ if !param.is_matrix_of_a_block() => None,
            Self::Mxfp4
                if param.role == ParamRole::Expert
                    && fills_blocks(BlockFormat::Mxfp4, param.shape[1] as usize) =>
            {
                Some((BlockFormat::Mxfp4, MXFP4_CODES))
            }
            Self::Fp8 { block } if !is_transposed => {
                let mut widths = [param.shape[1] as usize].into_iter().chain(block.map(|[_, width]| width));
                widths
                    .all(|width| fills_blocks(BlockFormat::Fp8, width))
                    .then_some((BlockFormat::Fp8, FP8_SCALES))
            }
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Fp8 { .. } => "FP8",
            Self::Mxfp4 => "MXFP4",
            Self::Nf4 => "NF4",
        }
    }
}

/// Returns the tensors that `files` encode, by name.
pub(super) fn stored_tensors(
    files: &TensorSet,
    format: Option<Quantization>,
) -> Result<BTreeMap<String, StoredTensor>> {
    let mut tensors = BTreeMap::new();
    for name in files.names() {
        tensors.insert(
            name.to_owned(),
            StoredTensor { shape: files.shape(name)?.into(), encoding: Encoding::Plain },
        );
    }
    for marker in files.names() {
        let (name, tensor, helpers): (_, _, &[&str]) = match format {
            Some(Quantization::Fp8 { block }) => {
                // The scales of activations are for FP8 matmuls, which zrl does not make.
                if marker.ends_with("activation_scale") {
                    tensors.remove(marker);
                }
                let Some(name) = marker.strip_suffix(FP8_SCALES) else { continue };
                (name, StoredTensor::fp8(files, name, block)?, &[FP8_SCALES])
            }
            Some(Quantization::Mxfp4) => {
                let Some(name) = marker.strip_suffix(MXFP4_CODES) else { continue };
                (name, StoredTensor::mxfp4(files, name)?, &[MXFP4_CODES, MXFP4_SCALES])
            }
            Some(Quantization::Nf4) => {
                let Some(name) = marker.strip_suffix(NF4_STATE) else { continue };
                let helpers = &[NF4_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"];
                (name, StoredTensor::nf4(files, name)?, helpers)
            }
            None => break,
        };
        for suffix in helpers {
            tensors.remove(&format!("{name}{suffix}"));
        }
        tensors.insert(name.into(), tensor);
    }
    Ok(tensors)
}

impl StoredTensor {
    fn fp8(files: &TensorSet, name: &str, block: Option<[usize; 2]>) -> Result<Self> {
        let info = files.file_of(name)?.info(name)?;
        let (Dtype::F8_E4M3, [matrices @ .., rows, columns]) = (info.dtype, &info.shape[..]) else {
            bad_input!("{name} has scales, but is no matrix in FP8 (E4M3)");
        };
        let block = block.unwrap_or([*rows.max(&1), *columns.max(&1)]);
        let blocks =
            matrices.iter().product::<usize>() * rows.div_ceil(block[0]) * columns.div_ceil(block[1]);
        let scales = files.shape(&format!("{name}{FP8_SCALES}"))?;
        if scales.iter().product::<usize>() != blocks {
            bad_input!("{name}{FP8_SCALES} is {scales:?}, but blocks of {block:?} need {blocks} scales");
        }
        Ok(Self { shape: info.shape.clone(), encoding: Encoding::Fp8 { block } })
    }

    fn mxfp4(files: &TensorSet, name: &str) -> Result<Self> {
        let scales = files.shape(&format!("{name}{MXFP4_SCALES}"))?;
        let codes = files.shape(&format!("{name}{MXFP4_CODES}"))?;
        match scales.split_last() {
            Some((blocks, outer)) if codes == [scales, &[MXFP4_BLOCK / 2]].concat() => {
                Ok(Self { shape: [outer, &[blocks * MXFP4_BLOCK]].concat(), encoding: Encoding::Mxfp4 })
            }
            _ => bad_input!("{name}{MXFP4_CODES} is {codes:?}, which does not fit its scales of {scales:?}"),
        }
    }

    fn nf4(files: &TensorSet, name: &str) -> Result<Self> {
        let state_name = format!("{name}{NF4_STATE}");
        let bytes = read_bytes(files, &state_name, 0..files.shape(&state_name)?.iter().product())?;
        let state: Nf4State = serde_json::from_slice(&Vec::<u8>::try_from(bytes)?)
            .map_err(|error| format!("{state_name}: {error}"))
            .reading(files.file_of(&state_name)?.path())?;
        if state.blocksize == 0 || state.nested_blocksize == Some(0) {
            bad_input!("{state_name} has a block size of 0");
        }

        // A damaged matrix that is only carried would otherwise fail when the run is over.
        let len = state.shape.iter().try_fold(1_usize, |len, &size| len.checked_mul(size));
        let (start, end) = files.file_of(name)?.info(name)?.data_offsets;
        let Some(len) = len.filter(|len| len.div_ceil(2) <= end - start) else {
            bad_input!("{name} has too few bytes for the shape {:?} in its quant_state", state.shape);
        };
        let _ = state.read(files, name, len.saturating_sub(1)..len)?;
        Ok(Self { shape: state.shape.clone(), encoding: Encoding::Nf4(state) })
    }

    pub fn is_quantized(&self) -> bool {
        !matches!(self.encoding, Encoding::Plain)
    }

    /// MXFP4 holds every matrix as `[outputs, inputs]`, even one that is transposed in an unquantised file.
    pub fn is_never_transposed(&self) -> bool {
        matches!(self.encoding, Encoding::Mxfp4)
    }

    /// Returns a range of the flattened tensor `name`, in a floating-point dtype that holds its values exactly.
    pub fn read(&self, files: &TensorSet, name: &str, elements: Range<usize>) -> Result<Tensor> {
        match &self.encoding {
            Encoding::Plain => files.file_of(name)?.read(name, elements),
            _ if elements.is_empty() => Ok(Tensor::f_zeros([0], (Kind::Float, Device::Cpu))?),
            Encoding::Fp8 { block } => {
                let levels = read_bytes(files, name, elements.clone())?
                    .f_view_dtype(Kind::Float8e4m3fn)?
                    .f_to_kind(Kind::Float)?;
                Ok(levels.f_mul(&self.fp8_scales(files, name, *block, elements, 1)?)?)
            }
            Encoding::Mxfp4 => {
                let blocks = covering(&elements, MXFP4_BLOCK);
                let values = BlockFormat::Mxfp4.dequantize(&mxfp4_blocks(files, name, blocks.clone())?)?;
                narrowed(&values, blocks.start * MXFP4_BLOCK, elements)
            }
            Encoding::Nf4(state) => state.read(files, name, elements),
        }
    }

    /// Returns the bytes of the blocks in which `elements` of the tensor `name` stay in memory.
    pub fn read_blocks(
        &self,
        files: &TensorSet,
        name: &str,
        format: BlockFormat,
        elements: Range<usize>,
    ) -> Result<Tensor> {
        match (&self.encoding, format) {
            (Encoding::Mxfp4, BlockFormat::Mxfp4) => {
                mxfp4_blocks(files, name, covering(&elements, MXFP4_BLOCK))
            }
            (Encoding::Fp8 { block }, BlockFormat::Fp8) => {
                let scales = self.fp8_scales(files, name, *block, elements.clone(), format.values())?;
                let codes = read_bytes(files, name, elements)?.f_view([-1, format.values() as i64])?;
                Ok(Tensor::f_cat(&[codes, scales.f_unsqueeze(1)?.f_view_dtype(Kind::Uint8)?], 1)?
                    .f_view([-1])?)
            }
            _ => bad_input!("{name} is not quantised, although the index of the weights lists its scales"),
        }
    }

    /// Returns the scale of every `step`th of `elements`. Both their start and a row are multiples of the step.
    fn fp8_scales(
        &self,
        files: &TensorSet,
        name: &str,
        [height, width]: [usize; 2],
        elements: Range<usize>,
        step: usize,
    ) -> Result<Tensor> {
        let [rows, columns] = [2, 1].map(|from_end| self.shape[self.shape.len() - from_end]);
        let wanted = covering(&elements, columns);
        // The last block of each row and of each column may be cut short.
        let scale_columns = columns.div_ceil(width);
        let scale_row = |row: usize| row / rows * rows.div_ceil(height) + row % rows / height;
        let first = scale_row(wanted.start);
        let scales = first * scale_columns..(scale_row(wanted.end - 1) + 1) * scale_columns;
        let scales = read_floats(files, &format!("{name}{FP8_SCALES}"), scales)?
            .f_view([-1, scale_columns as i64])?
            .f_index_select(1, &indices((0..columns).step_by(step).map(|column| column / width))?)?
            .f_index_select(0, &indices(wanted.clone().map(|row| scale_row(row) - first))?)?;
        narrowed(&scales, wanted.start * columns / step, elements.start / step..elements.end / step)
    }
}

/// Returns a range of the blocks of the tensor `name`, as `BlockFormat::Mxfp4` lays them out.
fn mxfp4_blocks(files: &TensorSet, name: &str, blocks: Range<usize>) -> Result<Tensor> {
    let bytes = MXFP4_BLOCK / 2;
    let codes = read_bytes(files, &format!("{name}{MXFP4_CODES}"), blocks.start * bytes..blocks.end * bytes)?;
    let exponents = read_bytes(files, &format!("{name}{MXFP4_SCALES}"), blocks)?;
    Ok(Tensor::f_cat(&[codes.f_view([-1, bytes as i64])?, exponents.f_unsqueeze(1)?], 1)?.f_view([-1])?)
}

impl Nf4State {
    fn read(&self, files: &TensorSet, name: &str, elements: Range<usize>) -> Result<Tensor> {
        let bytes = covering(&elements, 2);
        let codes = Tensor::f_stack(&nibbles(&read_bytes(files, name, bytes.clone())?)?, 1)?;
        let levels = read_floats(files, &format!("{name}.quant_map"), 0..16)?.f_take(&codes)?;
        let scales = self.scales(files, name, covering(&elements, self.blocksize))?;
        let values = narrowed(&levels, 2 * bytes.start, elements.clone())?.f_mul(&spread(
            &scales,
            self.blocksize,
            elements,
        )?)?;
        // bitsandbytes rounds the values to the dtype that they had before.
        Ok(values.f_to_kind(match self.dtype.as_str() {
            "bfloat16" => Kind::BFloat16,
            "float16" => Kind::Half,
            _ => Kind::Float,
        })?)
    }

    fn scales(&self, files: &TensorSet, name: &str, blocks: Range<usize>) -> Result<Tensor> {
        let scales = format!("{name}.absmax");
        let Some(size) = self.nested_blocksize else { return read_floats(files, &scales, blocks) };
        let codes = read_bytes(files, &scales, blocks.clone())?.f_to_kind(Kind::Int64)?;
        let levels = read_floats(files, &format!("{name}.nested_quant_map"), 0..256)?.f_take(&codes)?;
        let outer = read_floats(files, &format!("{name}.nested_absmax"), covering(&blocks, size))?;
        Ok(levels.f_mul(&spread(&outer, size, blocks)?)?.f_add_scalar(self.nested_offset)?)
    }
}

fn read_bytes(files: &TensorSet, name: &str, bytes: Range<usize>) -> Result<Tensor> {
    files.file_of(name)?.read_as(name, Kind::Uint8, bytes)
}

fn read_floats(files: &TensorSet, name: &str, elements: Range<usize>) -> Result<Tensor> {
    Ok(files.file_of(name)?.read(name, elements)?.f_to_kind(Kind::Float)?)
}

/// Returns the blocks of `size` in which `elements` lie.
fn covering(elements: &Range<usize>, size: usize) -> Range<usize> {
    elements.start / size..elements.end.div_ceil(size)
}

/// Returns the scale of each of `elements`, given those of the blocks that cover them.
fn spread(scales: &Tensor, size: usize, elements: Range<usize>) -> Result<Tensor> {
    let first = elements.start / size;
    Ok(scales.f_take(&indices(elements.map(|element| element / size - first))?)?)
}

/// Returns `elements` out of `values`, whose first is the element `first`.
fn narrowed(values: &Tensor, first: usize, elements: Range<usize>) -> Result<Tensor> {
    Ok(values.f_view([-1])?.f_narrow(0, (elements.start - first) as i64, elements.len() as i64)?)
}

/// Returns the high and the low four bits of each byte.
fn nibbles(bytes: &Tensor) -> Result<[Tensor; 2]> {
    let bytes = bytes.f_to_kind(Kind::Int64)?;
    Ok([bytes.f_bitwise_right_shift_tensor_scalar(4)?, bytes.f_bitwise_and(15)?])
}

fn indices(indices: impl Iterator<Item = usize>) -> Result<Tensor> {
    Ok(Tensor::f_from_slice(&indices.map(|index| index as i64).collect::<Vec<_>>())?)
}
