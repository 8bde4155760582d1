//! LFM's token mixer: a short causal convolution between two multiplicative gates.

use super::{MixerConfig, PartBytes, TokenMixer};
use crate::error::Result;
use crate::model::arch::decoder::scope::Scope;
use crate::model::arch::decoder::state::DecoderState;
use crate::model::hf::config::{ConfigResult, HfConfig, MAX_COUNT};
use crate::model::spec::StageWork;
use crate::ops::{Compute, ConvShape, Graph, KernelCounter, Linear, Projected, Rope, ShortConv, Value};
use crate::pack::{Pack, PackBound, Upload};

#[derive(Clone, Copy)]
pub(in crate::model::arch::decoder) struct GatedConvolutionConfig {
    /// The length of the convolution's filter.
    taps: i64,
    has_bias: bool,
}

struct GatedConvolution {
    hidden_size: i64,
    /// The projection to the gate before the convolution, the gate after it, and the convolution's input.
    input: Linear,
    convolution: ShortConv,
    output: Linear,
}

impl GatedConvolutionConfig {
    pub fn read(config: &HfConfig) -> ConfigResult<Self> {
        match config.size("conv_L_cache", MAX_COUNT)? {
            1 => Err("conv_L_cache = 1 is not implemented".into()),
            taps => Ok(Self { taps, has_bias: config.flag("conv_bias")? }),
        }
    }
}

impl MixerConfig for GatedConvolutionConfig {
    fn declare(&self, layer: &mut Scope) -> Box<dyn TokenMixer> {
        let Self { taps, has_bias } = *self;
        let scope = &mut layer.child("conv");
        let hidden_size = scope.hidden_size();
        Box::new(GatedConvolution {
            hidden_size,
            input: scope.linear("in_proj", 3 * hidden_size, hidden_size, has_bias),
            convolution: scope.short_conv(
                "conv",
                ConvShape { channels: hidden_size, taps, dilation: 1 },
                has_bias,
                None,
            ),
            output: scope.linear("out_proj", hidden_size, hidden_size, has_bias),
        })
    }

    fn rope(&self) -> Option<&Rope> {
        None
    }
}

impl TokenMixer for GatedConvolution {
    fn uploads<'pass>(&'pass self, compute: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        vec![self.convolution.shape.upload(compute, pack)]
    }

    fn mix(&self, graph: &mut Graph, pack: &Pack, input: &Value, _: &mut DecoderState) -> Result<Value> {
        let projected = Projected::Joined(graph.linear(input, self.input)?, [self.hidden_size; 3]);
        let [gate_before, gate_after, values] = graph.separate_as_views(projected)?;
        let gated = graph.derived([&gate_before, &values], |[gate, values]| Ok(gate.f_mul(values)?))?;
        let convolved = graph.short_conv(&gated, self.convolution, pack)?;
        graph.derived([&gate_after, &convolved], |[gate, convolved]| Ok(gate.f_mul(convolved)?))
    }

    fn output(&self) -> Linear {
        self.output
    }

    fn work(&self) -> StageWork {
        StageWork { convolved_channels: self.hidden_size, ..StageWork::default() }
    }

    fn count_kernels(&self, counter: &mut KernelCounter, hidden: i64) {
        counter.linear(1, hidden);
        counter.views(3 * hidden);
        counter.product(hidden);
        counter.short_conv(self.convolution.shape);
        counter.product(hidden);
    }

    fn bytes(&self, compute: Compute, pack: PackBound) -> PartBytes {
        let row = pack.tokens * self.hidden_size as usize * compute.kind.elt_size_in_bytes();
        let [forward, backward] = self.convolution.shape.working_bytes(compute, pack.tokens);
        PartBytes { kept: 6 * row, forward: 3 * row + forward, backward: backward.max(6 * row) }
    }
}
