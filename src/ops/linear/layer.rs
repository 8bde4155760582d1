//! Linear layers, with their LoRA updates, and embedding lookups.

use tch::{Kind, Tensor};

use crate::error::Result;
use crate::ops::device::compute::fp32;
use crate::ops::dropout_mask::{DropoutMask, DropoutSite};
use crate::ops::{Compute, FastPath, Graph, Linear, LoraUpdate, OpKind, ParamId, TokenRows, Value, Weights};

/// The state that the forward pass of a LoRA update saves for its backward pass.
struct LoraActivations {
    update: LoraUpdate,
    dropout: Option<DropoutMask>,
    /// The input after the down projection and scaling, of shape `[tokens, rank]`.
    low_rank: Tensor,
}

impl Graph<'_> {
    /// Maps `[tokens, inputs]` to `[tokens, outputs]`, and adds the weight's LoRA update if the model has one.
    pub fn linear(&mut self, input: &Value, layer: Linear) -> Result<Value> {
        self.stacked_linear(input, &[layer])
    }

    /// Runs several linear layers on one input as a single matmul, and returns their outputs side by side. Either all
    /// of them have a bias or none does.
    pub(super) fn stacked_linear(&mut self, input: &Value, layers: &[Linear]) -> Result<Value> {
        let compute = self.compute;
        let weights = self.weights;
        let saved = input.save_for_backward();
        let matrices: Vec<_> = layers.iter().map(|layer| layer.weight).collect();
        let biases: Vec<_> = layers.iter().filter_map(|layer| layer.bias).collect();
        let widths = weights.rows_of_each(&matrices)?;

        let operand = compute.operand(&input.tensor)?;
        let bias = (!biases.is_empty()).then(|| weights.stacked(&biases)).transpose()?;
        let output = biased_matmul(compute, &operand, &weights.stacked(&matrices)?.f_tr()?, bias)?;
        let mut updates = Vec::new();
        for (matrix, output) in matrices.iter().zip(output.f_split_with_sizes(&widths, 1)?) {
            let forward = |&update| LoraActivations::forward(self, update, &operand, &output);
            updates.push(weights.lora.get(matrix).map(forward).transpose()?);
        }

        Ok(self.record(OpKind::Matmul, compute.activation(&output)?, &[input], move |gradient, weights| {
            let gradient = compute.operand(gradient)?;
            let parts = gradient.f_split_with_sizes(&widths, 1)?;
            // A frozen layer without an adapter needs no input, which would have to be recomputed.
            let needs_input = weights.trains_any(&matrices) || updates.iter().any(Option::is_some);
            let input = if needs_input { saved()? } else { Tensor::new() };
            weights.add_weight_gradients(compute, &matrices, &gradient, &input)?;
            for (bias, gradient) in biases.into_iter().zip(&parts) {
                if let Some(mut sum) = weights.gradient(bias) {
                    let _ = sum.f_add_(&gradient.f_sum_dim_intlist(0, false, Kind::Float)?)?;
                }
            }

            let grad_input = compute.matmul(&gradient, &weights.stacked(&matrices)?)?;
            for (update, gradient) in updates.into_iter().zip(&parts) {
                if let Some(update) = update {
                    update.backward(compute, weights, &input, gradient, &grad_input)?;
                }
            }
            Ok(vec![compute.activation(&grad_input)?])
        }))
    }

    /// Looks up `tokens` in `table`, and returns the rows in fp32. As with torch's `padding_idx`, looking up
    /// `padding` adds nothing to the gradient.
    pub fn embed(&mut self, tokens: Tensor, table: ParamId, padding: Option<i64>) -> Result<Value> {
        let compute = self.compute;
        let mut output = fp32(&self.weights.value(table)?.f_index_select(0, &tokens)?)?;
        // A one-hot matmul picks the trained rows exactly, and the host need not know where their tokens stand.
        let mut trained = None;
        if let Some(TokenRows { rows, tokens: trained_tokens }) = self.weights.token_rows.get(&table) {
            let matches =
                tokens.f_unsqueeze(1)?.f_eq_tensor(&compute.indices(trained_tokens.iter().copied())?)?;
            let one_hot = fp32(&matches)?;
            let kept = output.f_masked_fill(&matches.f_any_dim(1, true)?, 0.0)?;
            output = kept.f_addmm(&one_hot, &fp32(&self.weights.value(*rows)?)?)?;
            trained = Some((*rows, one_hot));
        }

        Ok(self.record(OpKind::Elementwise, output, &[], move |gradient, weights| {
            let without_padding =
                || gradient.f_masked_fill(&tokens.f_eq(padding.unwrap_or(-1))?.f_unsqueeze(1)?, 0.0);
            if let Some(mut sum) = weights.gradient(table) {
                add_rows(&mut sum, &tokens, &without_padding()?)?;
            }
            if let Some((rows, one_hot)) = trained
                && let Some(mut sum) = weights.gradient(rows)
            {
                let _ = sum.f_addmm_(&one_hot.f_tr()?, &without_padding()?)?;
            }
            Ok(Vec::new())
        }))
    }
}

impl LoraActivations {
    /// Adds the LoRA update of `input` to `output`, in place.
    fn forward(graph: &Graph, update: LoraUpdate, input: &Tensor, output: &Tensor) -> Result<Self> {
        let compute = graph.compute;
        let weights = graph.weights;
        let dropout =
            graph.dropout_at(DropoutSite { param: update.down, rate: update.dropout }, input.size2()?.1)?;
        let low_rank = compute
            .matmul(&dropped(dropout.as_ref(), input)?, &weights.value(update.down)?.f_tr()?)?
            .f_mul_scalar_(update.scale)?;
        compute.add_matmul(output, &low_rank, &weights.value(update.up)?.f_tr()?)?;
        Ok(Self { update, dropout, low_rank })
    }

    /// Accumulates the gradients of both LoRA matrices, and adds the update's share to `grad_input` in place.
    fn backward(
        self,
        compute: Compute,
        weights: &Weights,
        input: &Tensor,
        grad_output: &Tensor,
        grad_input: &Tensor,
    ) -> Result<()> {
        let LoraUpdate { down, up, scale, .. } = self.update;
        let mut grad_input = grad_input.shallow_clone();
        if let Some(sum) = weights.gradient(up) {
            compute.add_matmul(&sum, &grad_output.f_tr()?, &self.low_rank)?;
        }

        let grad_low_rank = compute.matmul(grad_output, &weights.value(up)?)?.f_mul_scalar_(scale)?;
        if let Some(sum) = weights.gradient(down) {
            compute.add_matmul(&sum, &grad_low_rank.f_tr()?, &dropped(self.dropout.as_ref(), input)?)?;
        }

        let down = weights.value(down)?;
        match &self.dropout {
            Some(dropout) => {
                let _ = grad_input.f_add_(&dropout.apply(&compute.matmul(&grad_low_rank, &down)?)?)?;
                Ok(())
            }
            None => compute.add_matmul(&grad_input, &grad_low_rank, &down),
        }
    }
}

/// Returns `left @ right + bias`, in the dtype of matmul operands.
fn biased_matmul(compute: Compute, left: &Tensor, right: &Tensor, bias: Option<Tensor>) -> Result<Tensor> {
    match bias {
        // cuBLAS adds the bias as it writes the result.
        Some(bias) if compute.takes(FastPath::Matmuls) => {
            Ok(compute.operand(&bias)?.f_addmm(left, &compute.operand(right)?)?)
        }
        Some(bias) => Ok(compute.matmul(left, right)?.f_add_(&bias)?),
        None => compute.matmul(left, right),
    }
}

fn dropped(dropout: Option<&DropoutMask>, input: &Tensor) -> Result<Tensor> {
    dropout.map_or_else(|| Ok(input.shallow_clone()), |dropout| dropout.apply(input))
}

/// Computes `sum[rows] += values` deterministically, even where rows repeat.
pub(in crate::ops) fn add_rows(sum: &mut Tensor, rows: &Tensor, values: &Tensor) -> Result<()> {
    let _ = if sum.device().is_cuda() {
        // On CUDA, `index_add_` uses atomic additions, whose order varies from run to run.
        sum.f_index_put_(&[Some(rows)], values, true)?
    } else {
        sum.f_index_add_(0, rows, values)?
    };
    Ok(())
}
