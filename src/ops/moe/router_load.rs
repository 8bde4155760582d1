//! The load-balancing loss of a mixture of experts.

use tch::{Kind, Tensor};

use super::routing::Routing;
use crate::error::Result;
use crate::ops::{Graph, Value};
use crate::pack::{Pack, Upload};

/// The routing statistics of the layers so far, for the load-balancing loss. Each sequence has a loss of its
/// own, so that the result does not depend on ranks or packs.
pub(crate) struct RouterLoad {
    /// A `[sequences, tokens]` matrix that averages over each sequence: an entry is one over the sequence's
    /// length if the token belongs to it.
    sequence_means: Value,
    /// The mean router probability of each expert, summed over layers, of shape `[sequences, experts]`.
    probabilities: Value,
    /// The fraction of tokens that chose each expert, summed over layers, of shape `[sequences, experts]`.
    token_fractions: Value,
}

impl RouterLoad {
    /// Returns the upload of `sequence_means`.
    pub fn upload(pack: &Pack) -> Upload<'_> {
        Upload::new("the means over sequences", (), || {
            let own = pack.own_tokens();
            let tokens = own.len();
            let mut means = vec![0.0_f32; pack.paths().len() * tokens];
            for (row, path) in means.chunks_mut(tokens).zip(pack.paths()) {
                for token in path.iter().map(|&token| token as usize).filter(|token| own.contains(token)) {
                    row[token - own.start] = (path.len() as f32).recip();
                }
            }
            Ok(vec![Tensor::f_from_slice(&means)?.f_view([-1, tokens as i64])?])
        })
    }

    /// Makes the statistics of a pack before its first layer.
    pub fn new(graph: &Graph, pack: &Pack, experts: i64) -> Result<Self> {
        let sequence_means = Value::constant(graph.uploaded_tensor(Self::upload(pack))?);
        let shape = [pack.paths().len() as i64, experts];
        let zeros = || Tensor::f_zeros(shape, (Kind::Float, graph.compute.device)).map(Value::constant);
        Ok(Self { sequence_means, probabilities: zeros()?, token_fractions: zeros()? })
    }

    /// Undoes `into_values`. Returns `None` if a stage's inputs hold no routing statistics.
    pub fn from_values(values: &[Value]) -> Option<Self> {
        let [sequence_means, probabilities, token_fractions] =
            <&[Value; 3]>::try_from(values).ok()?.each_ref().map(Value::shallow_clone);
        Some(Self { sequence_means, probabilities, token_fractions })
    }

    /// Flattens the statistics, so that they can pass to the next stage.
    pub fn into_values(self) -> [Value; 3] {
        [self.sequence_means, self.probabilities, self.token_fractions]
    }

    /// Adds one layer's routing to the statistics.
    pub fn add(&mut self, graph: &mut Graph, routing: &Routing) -> Result<()> {
        let sequence_means = graph.within_tile(&self.sequence_means.tensor, 1)?;
        let chose =
            routing.probabilities.tensor.f_zeros_like()?.f_scatter_value_(1, &routing.experts, 1.0)?;
        self.token_fractions = Value::constant(self.token_fractions.tensor.f_addmm(&sequence_means, &chose)?);
        self.probabilities = graph
            .derived([&self.probabilities, &routing.probabilities], move |[sum, layer]| {
                Ok(sum.f_addmm(&sequence_means, layer)?)
            })?;
        Ok(())
    }

    /// Returns each sequence's load-balancing loss (Switch Transformer; Fedus et al., 2021), over all `layers`
    /// together.
    pub fn losses(&self, graph: &mut Graph, layers: usize) -> Result<Value> {
        let experts = self.token_fractions.tensor.size2()?.1;
        let token_fractions = graph.sum_over_context(&self.token_fractions)?.tensor;
        let probabilities = graph.sum_over_context(&self.probabilities)?;
        let factors = token_fractions.f_mul_scalar(experts as f64 / (layers * layers) as f64)?;
        graph.derived([&probabilities], move |[sum]| {
            Ok(sum.f_mul(&factors)?.f_sum_dim_intlist(1, false, None)?)
        })
    }
}
