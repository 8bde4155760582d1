//! Qwen4's n-gram embedding: a stage before a block, which adds to the residual streams what a table holds for the latest tokens.

use std::rc::Rc;

use tch::Tensor;

use super::scope::Builder;
use super::state::{DecoderState, StateShape};
use crate::error::Result;
use crate::model::hf::config::{ConfigResult, HfConfig, MAX_COUNT, MAX_SIZE};
use crate::model::ngram_table::{NgramShape, NgramTable};
use crate::model::spec::{Rows, StageWork};
use crate::model::{Footprint, Stage};
use crate::ops::{
    Activation, Compute, ConvShape, Graph, KernelCounter, Linear, RmsNorm, ShortConv, StageOutputs, Value,
};
use crate::pack::{Pack, PackBound, Upload};

#[derive(Clone)]
pub(super) struct NgramConfig {
    /// The indices of the layers that have such a stage before them.
    pub layers: Vec<usize>,
    shape: NgramShape,
    /// The length of the convolution's filter.
    taps: i64,
}

struct NgramStage {
    inputs: StateShape,
    hidden_size: i64,
    table: Rc<NgramTable>,
    /// The token that an image's tokens count as.
    placeholder: u32,
    key: Linear,
    value: Linear,
    /// The norms of the key, of the query, which is the residual streams, and of the convolution's input.
    norms: [RmsNorm; 3],
    convolution: ShortConv,
}

impl NgramConfig {
    /// Returns `None` for a model without n-gram embeddings.
    pub fn read(config: &HfConfig, layer_count: usize) -> ConfigResult<Option<Self>> {
        let Some(numbers) = config.get("ple_layer_ids").as_array().filter(|numbers| !numbers.is_empty())
        else {
            return Ok(None);
        };
        let index_of = |number: &serde_json::Value| {
            (number.as_u64()? as usize).checked_sub(1).filter(|&index| index < layer_count)
        };
        let layers = numbers
            .iter()
            .map(index_of)
            .collect::<Option<_>>()
            .ok_or("ple_layer_ids must have numbers of layers, counted from 1")?;

        let longest = config.size("ngram_size", Pack::MOST_EARLIER_TOKENS as i64 + 1)?;
        let heads = config.size("heads_per_ngram", MAX_COUNT)?;
        let width =
            config.optional_size("ple_embed_dim", MAX_SIZE)?.unwrap_or(config.size("hidden_size", MAX_SIZE)?);
        let taps = config.size("ple_conv_kernel_size", MAX_COUNT)?;
        if longest == 1 || taps == 1 || width % ((longest - 1) * heads) != 0 {
            return Err("ngram_size and ple_conv_kernel_size must be 2 or more, and ple_embed_dim a multiple of all n-grams' heads".into());
        }
        let ends = config.get("eos_token_id");
        let end_token = ends
            .as_u64()
            .or(ends[0].as_u64())
            .and_then(|token| token.try_into().ok())
            .ok_or("n-gram embeddings need an eos_token_id")?;
        Ok(Some(Self {
            layers,
            shape: NgramShape {
                longest: longest as usize,
                heads: heads as usize,
                width: width as usize,
                end_token,
            },
            taps,
        }))
    }

    pub fn add_stage(&self, builder: &mut Builder, layer: usize, streams: i64) {
        let (inputs, hidden_size) = (builder.state, builder.hidden_size);
        let mut root = builder.root();
        let scope = &mut root.child(&format!("layers.{layer}.ple"));
        let table = Rc::new(NgramTable::new(scope.full_name("ple_embedding"), self.shape));
        let (channels, width) = (streams * hidden_size, self.shape.width as i64);
        let shape = ConvShape { channels, taps: self.taps, dilation: self.shape.longest as i64 };
        let stage = NgramStage {
            inputs,
            hidden_size,
            table: table.clone(),
            placeholder: scope.builder.model.images.as_ref().map_or(0, |images| images.placeholder),
            key: scope.linear("key_proj", channels, width, false),
            value: scope.linear("value_proj", hidden_size, width, false),
            norms: ["norm_key", "norm_query", "norm_conv"].map(|name| scope.norm(name, channels)),
            convolution: scope.short_conv("conv1d", shape, false, Some(Activation::Silu)),
        };
        builder.model.carried_modules.push(table.module.clone());
        builder.model.ngram_tables.push(table);
        builder.model.layer_prologues.push(builder.model.stages.len());
        builder.model.stage(stage);
    }
}

impl Stage for NgramStage {
    fn uploads<'pass>(&'pass self, compute: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        vec![
            self.table.upload(pack, compute.kind, self.placeholder),
            self.convolution.shape.upload(compute, pack),
        ]
    }

    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        let (compute, width) = (graph.compute, self.hidden_size);
        let mut state = DecoderState::from_values(inputs, self.inputs);
        let embeddings = Value::constant(graph.uploaded_tensor(self.table.upload(
            pack,
            compute.kind,
            self.placeholder,
        ))?);
        let (key, value) = (graph.linear(&embeddings, self.key)?, graph.linear(&embeddings, self.value)?);
        let key = graph.grouped_rms_norm(&key, self.norms[0], width)?;
        let query = graph.grouped_rms_norm(&state.stream, self.norms[1], width)?;

        // Each stream takes as much of the value as it agrees with its key.
        let gated = graph.derived([&key, &query, &value], move |[key, query, value]: &[Tensor; 3]| {
            let products = key.f_mul(query)?.f_unflatten(1, [-1, width])?;
            let score =
                products.f_sum_dim_intlist(2, true, tch::Kind::Float)?.f_div_scalar((width as f64).sqrt())?;
            let gate = score.f_abs()?.f_clamp_min(1e-6)?.f_sqrt()?.f_mul(&score.f_sign()?)?.f_sigmoid()?;
            Ok(compute.activation(&gate)?.f_mul(&value.f_unsqueeze(1)?)?.f_flatten(1, 2)?)
        })?;
        let normed = graph.grouped_rms_norm(&gated, self.norms[2], width)?;
        let convolved = graph.short_conv(&normed, self.convolution, pack)?;
        for update in [gated, convolved] {
            state.stream = graph.add_residual(&state.stream, &update)?;
        }
        Ok(state.into_outputs())
    }

    fn work(&self) -> StageWork {
        StageWork {
            rows: Rows::All,
            convolved_channels: self.convolution.shape.channels,
            ..StageWork::default()
        }
    }

    fn count_kernels(&self, counter: &mut KernelCounter) {
        let channels = self.convolution.shape.channels;
        for _ in [self.key, self.value] {
            counter.linear(1, self.hidden_size);
            counter.sigmoid_gate(channels);
            counter.residual(channels);
        }
        self.norms.iter().for_each(|_| counter.norm(channels));
        counter.short_conv(self.convolution.shape);
    }

    fn footprint(&self, compute: Compute, PackBound { tokens, .. }: PackBound) -> Footprint {
        let elements = tokens * self.convolution.shape.channels as usize;
        let (stream, row) = (4 * elements, compute.kind.elt_size_in_bytes() * elements);
        let [forward, backward] = self.convolution.shape.working_bytes(compute, tokens);
        Footprint {
            inputs: stream,
            kept: stream + 6 * row,
            forward: 3 * stream + forward,
            backward: 4 * stream + backward,
            vocab_matrix_gradient: 0,
        }
    }
}
