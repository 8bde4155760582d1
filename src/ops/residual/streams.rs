//! Qwen4's hyper-connections, in which the residual stream is several streams of the hidden size side by side.

use tch::Kind;

use crate::error::Result;
use crate::ops::device::compute::fp32;
use crate::ops::{FastPath, Graph, OpKind, Value};

impl Graph<'_> {
    /// Returns the mean over the streams of `streams * sigmoid(logits)`. Each stream has `width` columns.
    pub fn mix_streams(&mut self, streams: &Value, logits: &Value, width: i64) -> Result<Value> {
        let compute = self.compute;
        let Some(kernels) = compute.fused(FastPath::Gate) else {
            return self.derived([streams, logits], move |[streams, logits]| {
                let gated = fp32(logits)?.f_sigmoid()?.f_mul(streams)?;
                compute.activation(&gated.f_unflatten(1, [-1, width])?.f_mean_dim(1, false, Kind::Float)?)
            });
        };
        let saved = [streams, logits].map(|input| input.tensor.shallow_clone());
        let output = kernels.mix_streams(&saved, width)?;
        Ok(self.record(OpKind::Elementwise, output, &[streams, logits], move |gradient, _| {
            kernels.mix_streams_backward(&saved, gradient)
        }))
    }

    /// Adds `2 * sigmoid(logit / number of streams) * update` to each of the fp32 `streams`, which has one of a token's `logits`.
    pub fn inject_into_streams(&mut self, streams: &Value, update: &Value, logits: &Value) -> Result<Value> {
        let Some(kernels) = self.compute.fused(FastPath::Gate) else {
            return self.derived([streams, update, logits], |[streams, update, logits]| {
                let weights =
                    fp32(logits)?.f_div_scalar(logits.size2()?.1)?.f_sigmoid()?.f_mul_scalar(2.0)?;
                Ok(streams
                    .f_add(&weights.f_unsqueeze(2)?.f_mul(&update.f_unsqueeze(1)?)?.f_flatten(1, 2)?)?)
            });
        };
        let saved = [update, logits].map(|input| input.tensor.shallow_clone());
        let output = kernels.inject_into_streams(&streams.tensor, &saved)?;
        Ok(self.record(OpKind::Elementwise, output, &[streams, update, logits], move |gradient, _| {
            let [of_update, of_logits] = kernels.inject_into_streams_backward(&saved, gradient)?;
            Ok(vec![gradient.shallow_clone(), of_update, of_logits])
        }))
    }
}
