//! The way from the residual stream into one part of a block, and back.

use super::config::{DecoderConfig, HyperConnections};
use super::scope::Scope;
use super::state::DecoderState;
use crate::error::Result;
use crate::ops::{Activation, Compute, Graph, KernelCounter, Linear, RmsNorm, Value};

#[derive(Clone, Copy)]
pub(super) enum Residual {
    Plain {
        input_norm: Option<RmsNorm>,
        output_norm: Option<RmsNorm>,
        scale: f64,
    },
    /// `injection` gives the logit of the weight with which the part's output enters each stream.
    Hyper {
        mixer: StreamMixer,
        injection: Linear,
    },
}

/// Normalises and gates the streams, and takes their mean.
#[derive(Clone, Copy)]
pub(super) struct StreamMixer {
    streams: i64,
    hidden_size: i64,
    norm: RmsNorm,
    down: Linear,
    up: Linear,
}

/// A part's input or its output, with the logits of the streams' weights if it is within a hyper-connection.
pub(super) struct Branch {
    pub value: Value,
    pub injection: Option<Value>,
}

impl StreamMixer {
    pub fn new(scope: &mut Scope, HyperConnections { streams, rank }: HyperConnections) -> Self {
        let hidden_size = scope.hidden_size();
        Self {
            streams,
            hidden_size,
            norm: scope.norm("hc_norm", streams * hidden_size),
            down: scope.linear("input_mix_weight_down", rank, streams * hidden_size, false),
            up: scope.linear("input_mix_weight_up", streams * hidden_size, rank, false),
        }
    }

    /// Returns the mean, and the normalised streams.
    pub fn forward(self, graph: &mut Graph, streams: &Value) -> Result<[Value; 2]> {
        let normed = graph.grouped_rms_norm(streams, self.norm, self.hidden_size)?;
        let logits = graph.without_fp8(|graph| {
            let inner = graph.linear(&normed, self.down)?;
            let inner = graph.scale(&inner, (self.streams as f64).recip())?;
            let inner = graph.activate(Activation::Silu, &inner)?;
            graph.linear(&inner, self.up)
        })?;
        Ok([graph.mix_streams(&normed, &logits, self.hidden_size)?, normed])
    }

    pub fn count_kernels(self, counter: &mut KernelCounter) {
        let width = self.streams * self.hidden_size;
        counter.residual_and_norm(width);
        counter.linear(1, width);
        counter.linear(1, 0);
        counter.sigmoid_gate(0);
        counter.gate(width);
    }

    /// Returns the bytes that the backward pass keeps: the streams, their normalised form, and their gates.
    pub fn kept_bytes(self, compute: Compute, tokens: usize) -> usize {
        tokens * (self.streams * self.hidden_size) as usize * (4 + 2 * compute.kind.elt_size_in_bytes())
    }
}

impl Residual {
    /// Declares the norms of a part's input and output, whose names end in `_layernorm`.
    pub fn plain(
        scope: &mut Scope,
        (input, output): (Option<&str>, Option<&str>),
        decoder: &DecoderConfig,
    ) -> Self {
        let mut norm =
            |name: &str, config| scope.norm_with(&format!("{name}_layernorm"), decoder.hidden_size, config);
        Self::Plain {
            input_norm: input.map(|name| norm(name, decoder.norm)),
            output_norm: output.map(|name| norm(name, decoder.output_norm.unwrap_or(decoder.norm))),
            scale: decoder.residual_scale,
        }
    }

    pub fn hyper(layer: &mut Scope, name: &str, shape: HyperConnections) -> Self {
        let scope = &mut layer.child(name);
        let mixer = StreamMixer::new(scope, shape);
        Self::Hyper {
            mixer,
            injection: scope.linear(
                "block_inject_weight",
                shape.streams,
                shape.streams * mixer.hidden_size,
                false,
            ),
        }
    }

    /// Adds the `update` of the part before to the residual stream, and returns this part's input.
    pub fn enter(
        &self,
        graph: &mut Graph,
        state: &mut DecoderState,
        update: Option<Branch>,
    ) -> Result<Branch> {
        if let Self::Plain { input_norm: Some(norm), .. } = *self {
            let [stream, normed] =
                graph.add_and_norm(&state.stream, update.as_ref().map(|update| &update.value), norm)?;
            state.stream = stream;
            return Ok(Branch { value: normed, injection: None });
        }
        if let Some(update) = update {
            update.add_to(graph, state)?;
        }
        let Self::Hyper { mixer, injection } = *self else {
            return Ok(Branch { value: graph.cast_stream(&state.stream)?, injection: None });
        };
        let [mean, normed] = mixer.forward(graph, &state.stream)?;
        Ok(Branch {
            value: mean,
            injection: Some(graph.without_fp8(|graph| graph.linear(&normed, injection))?),
        })
    }

    /// Turns the part's output into its update of the residual stream.
    pub fn leave(&self, graph: &mut Graph, mut output: Branch) -> Result<Branch> {
        if let Self::Plain { output_norm, scale, .. } = *self {
            if let Some(norm) = output_norm {
                output.value = graph.rms_norm(&output.value, norm)?;
            }
            output.value = graph.scale(&output.value, scale)?;
        }
        Ok(output)
    }

    /// Runs `part` between `enter` and `leave`.
    pub fn around(
        &self,
        graph: &mut Graph,
        state: &mut DecoderState,
        update: Option<Branch>,
        part: impl FnOnce(&mut Graph, &Value, &mut DecoderState) -> Result<Value>,
    ) -> Result<Branch> {
        let input = self.enter(graph, state, update)?;
        let value = part(graph, &input.value, state)?;
        self.leave(graph, Branch { value, injection: input.injection })
    }

    pub fn count_kernels(&self, counter: &mut KernelCounter, hidden: i64) {
        match *self {
            Self::Plain { output_norm, .. } => {
                counter.residual_and_norm(hidden);
                if output_norm.is_some() {
                    counter.norm(hidden);
                }
            }
            Self::Hyper { mixer, .. } => {
                mixer.count_kernels(counter);
                counter.linear(1, mixer.streams * hidden);
                counter.residual(mixer.streams * hidden);
            }
        }
    }

    /// Returns the bytes that the backward pass keeps, beside the part's own.
    pub fn kept_bytes(&self, compute: Compute, tokens: usize, hidden_size: usize) -> usize {
        let row = compute.kind.elt_size_in_bytes() * tokens * hidden_size;
        match *self {
            Self::Plain { output_norm, .. } => {
                4 * tokens * hidden_size + row + output_norm.map_or(0, |_| row)
            }
            Self::Hyper { mixer, .. } => mixer.kept_bytes(compute, tokens) + 2 * row,
        }
    }
}

impl Branch {
    pub fn add_to(self, graph: &mut Graph, state: &mut DecoderState) -> Result<()> {
        state.stream = match &self.injection {
            Some(logits) => graph.inject_into_streams(&state.stream, &self.value, logits)?,
            None => graph.add_residual(&state.stream, &self.value)?,
        };
        Ok(())
    }

    pub fn into_values(self) -> Vec<Value> {
        [self.value].into_iter().chain(self.injection).collect()
    }

    /// Undoes `into_values`. No values stand for no branch.
    pub fn from_values(values: &[Value]) -> Option<Self> {
        Some(Self {
            value: values.first()?.shallow_clone(),
            injection: values.get(1).map(Value::shallow_clone),
        })
    }
}
