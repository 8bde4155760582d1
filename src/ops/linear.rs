//! Linear layers, with their LoRA updates, and embedding lookups.

use tch::{Kind, Tensor};

use super::compute::fp32;
use super::dropout_mask::{DropoutMask, DropoutSite};
use super::{Compute, Graph, Linear, LoraUpdate, OpKind, ParamId, TokenRows, Value, Weights};
use crate::error::Result;

/// The state that the forward pass of a LoRA update saves for its backward pass.
struct LoraActivations {
    update: LoraUpdate,
    dropout: Option<DropoutMask>,
    /// The input after the down projection and scaling, of shape `[tokens, rank]`.
    low_rank: Tensor,
}

impl Graph<'_> {
    /// Maps `[tokens, inputs]` to `[tokens, outputs]`, and adds the weight's LoRA update if the model has one.
    pub fn linear(&mut self, input: &Value, Linear { weight, bias }: Linear) -> Result<Value> {
        let compute = self.compute;
        let weights = self.weights;
        let saved = input.save_for_backward();

        let operand = compute.operand(&input.tensor)?;
        let mut output = compute.matmul(&operand, &weights.value(weight)?.f_tr()?)?;
        if let Some(bias) = bias {
            let _ = output.f_add_(&weights.value(bias)?)?;
        }
        let lora = match weights.lora.get(&weight) {
            Some(&update) => Some(LoraActivations::forward(self, update, &operand, &output)?),
            None => None,
        };

        Ok(self.record(OpKind::Matmul, compute.activation(&output)?, &[input], move |gradient, weights| {
            let gradient = compute.operand(gradient)?;
            if let Some(sum) = weights.gradient(weight) {
                compute.add_matmul(&sum, &gradient.f_tr()?, &saved()?)?;
            }
            if let Some(mut sum) = bias.and_then(|bias| weights.gradient(bias)) {
                let _ = sum.f_add_(&gradient.f_sum_dim_intlist(0, false, Kind::Float)?)?;
            }

            let grad_input = compute.matmul(&gradient, &weights.value(weight)?)?;
            if let Some(lora) = lora {
                lora.backward(compute, weights, &saved()?, &gradient, &grad_input)?;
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

fn dropped(dropout: Option<&DropoutMask>, input: &Tensor) -> Result<Tensor> {
    dropout.map_or_else(|| Ok(input.shallow_clone()), |dropout| dropout.apply(input))
}

/// Computes `sum[rows] += values` deterministically, even where rows repeat.
pub(super) fn add_rows(sum: &mut Tensor, rows: &Tensor, values: &Tensor) -> Result<()> {
    let _ = if sum.device().is_cuda() {
        // On CUDA, `index_add_` uses atomic additions, whose order varies from run to run.
        sum.f_index_put_(&[Some(rows)], values, true)?
    } else {
        sum.f_index_add_(0, rows, values)?
    };
    Ok(())
}
