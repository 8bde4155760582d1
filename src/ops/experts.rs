//! A mixture of experts. Tokens are sorted by expert, and each expert runs one matmul over its group of rows.
//!
//! An expert without rows computes nothing. Its unit is all-gathered and reduce-scattered like any other, with
//! a gradient of zero.

use tch::{Kind, Tensor};

use super::compute::fp32;
use super::{Compute, Graph, OpKind, ParamId, Value};
use crate::data::Pack;
use crate::error::Result;
use crate::torch::upload;

/// The assignment of one layer's tokens to experts.
pub(crate) struct Routing {
    /// The router's softmax, of shape `[tokens, experts]`.
    pub probabilities: Value,
    /// The experts that each token chose, of shape `[tokens, top_k]`.
    experts: Tensor,
    /// The weight of each chosen expert's output, of shape `[tokens, top_k]`.
    weights: Value,
    /// The index into the flattened `experts` of each sorted row.
    order: Tensor,
    /// The inverse permutation of `order`.
    inverse: Tensor,
    /// The number of rows in each expert's group.
    rows: Vec<i64>,
}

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

impl Graph<'_> {
    /// Picks each token's `top_k` experts. If `normalizes` is set, the weights of those experts add up to one.
    pub fn route(&mut self, logits: &Value, top_k: i64, normalizes: bool) -> Result<Routing> {
        let probabilities = self.derived([logits], |[logits]| Ok(logits.f_softmax(1, Kind::Float)?))?;
        let (_, experts) = probabilities.tensor.f_topk(top_k, 1, true, true)?;
        let chosen = experts.shallow_clone();
        let weights = self.derived([&probabilities], move |[probabilities]| {
            let weights = probabilities.f_gather(1, &chosen, false)?;
            Ok(if normalizes { weights.f_div(&weights.f_sum_dim_intlist(1, true, None)?)? } else { weights })
        })?;

        // The host needs the groups' sizes, so here it waits for the device.
        let choices = Vec::<i64>::try_from(experts.f_reshape([-1])?)?;
        let mut order: Vec<_> = (0..choices.len() as u32).collect();
        order.sort_by_key(|&index| choices[index as usize]);
        let mut inverse = vec![0; order.len()];
        let mut rows = vec![0; logits.tensor.size2()?.1 as usize];
        for (row, &index) in (0..).zip(&order) {
            inverse[index as usize] = row;
            rows[choices[index as usize] as usize] += 1;
        }

        Ok(Routing {
            probabilities,
            experts,
            weights,
            order: self.compute.indices(order)?,
            inverse: self.compute.indices(inverse)?,
            rows,
        })
    }

    /// Returns one row of `input` for each token and chosen expert, sorted by expert.
    pub fn dispatch(&mut self, input: &Value, routing: &Routing) -> Result<Value> {
        self.select_rows(input, routing.order.f_floor_divide_scalar(routing.experts.size2()?.1)?)
    }

    /// Multiplies each group of rows by its own expert's weight.
    pub fn grouped_linear(
        &mut self,
        input: &Value,
        matrices: impl Iterator<Item = ParamId>,
        routing: &Routing,
    ) -> Result<Value> {
        let compute = self.compute;
        let saved = input.save_for_backward();
        let nonempty = matrices.zip(routing.rows.iter().copied()).filter(|&(_, rows)| rows > 0);
        let (matrices, rows): (Vec<_>, Vec<_>) = nonempty.unzip();
        let groups = input.tensor.f_split_with_sizes(&rows, 0)?;
        let run_expert = |(group, &matrix)| {
            compute.activation(&compute.matmul(group, &self.weights.value(matrix)?.f_tr()?)?)
        };
        let outputs = groups.iter().zip(&matrices).map(run_expert).collect::<Result<Vec<_>>>()?;

        Ok(self.record(OpKind::Matmul, Tensor::f_cat(&outputs, 0)?, &[input], move |gradient, weights| {
            let groups = saved()?.f_split_with_sizes(&rows, 0)?;
            let mut grad_groups = Vec::new();
            for ((gradient, group), matrix) in
                gradient.f_split_with_sizes(&rows, 0)?.iter().zip(&groups).zip(matrices)
            {
                if let Some(sum) = weights.gradient(matrix) {
                    compute.add_matmul(&sum, &gradient.f_tr()?, group)?;
                }
                grad_groups.push(compute.activation(&compute.matmul(gradient, &weights.value(matrix)?)?)?);
            }
            Ok(vec![Tensor::f_cat(&grad_groups, 0)?])
        }))
    }

    /// Undoes `dispatch`, and returns each token's weighted sum of its experts' outputs.
    pub fn combine(&mut self, outputs: &Value, routing: &Routing) -> Result<Value> {
        let compute = self.compute;
        let inverse = routing.inverse.shallow_clone();
        self.derived([outputs, &routing.weights], move |[outputs, weights]| {
            let by_token = fp32(&outputs.f_index_select(0, &inverse)?)?.f_unflatten(0, weights.size())?;
            compute.activation(&by_token.f_mul(&weights.f_unsqueeze(2)?)?.f_sum_dim_intlist(1, false, None)?)
        })
    }
}

impl RouterLoad {
    /// Makes the statistics of a pack before its first layer.
    pub fn new(compute: Compute, pack: &Pack, experts: i64) -> Result<Self> {
        let sequences = pack.paths().len();
        let tokens = pack.tokens.len();
        let mut sequence_means = vec![0.0_f32; sequences * tokens];
        for (row, path) in sequence_means.chunks_mut(tokens).zip(pack.paths()) {
            for &token in path {
                row[token as usize] = (path.len() as f32).recip();
            }
        }

        let zeros = || {
            Tensor::f_zeros([sequences as i64, experts], (Kind::Float, compute.device)).map(Value::constant)
        };
        let sequence_means =
            Value::constant(upload(&sequence_means, compute.device)?.f_view([sequences as i64, -1])?);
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
        let sequence_means = self.sequence_means.tensor.shallow_clone();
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
        let factors = self.token_fractions.tensor.f_mul_scalar(experts as f64 / (layers * layers) as f64)?;
        graph.derived([&self.probabilities], move |[sum]| {
            Ok(sum.f_mul(&factors)?.f_sum_dim_intlist(1, false, None)?)
        })
    }
}
