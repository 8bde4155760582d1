//! Merges an adapter into its base, one parameter at a time.

use std::collections::HashMap;

use tch::{Kind, Tensor};

use super::peft::PREFIX;
use crate::error::Result;
use crate::model::spec::HEAD;
use crate::model::{ModelSpec, Param, ParamRole};
use crate::ops::BlockFormat;
use crate::ops::linear::nf4;
use crate::ops::moe::expert_lora::{down_by_expert, up_by_expert};
use crate::ops::{LoraUpdate, ParamId};

impl ModelSpec {
    /// Returns the parameters of the merged model, each with the id of the parameter that has its values. If the adapter
    /// saves the embedding or the head of a tied model, the two are no longer one.
    pub fn merged_params(&self) -> Vec<(Param, ParamId)> {
        let all = || (0..).map(ParamId).zip(&self.params);
        let copies: HashMap<_, _> =
            all().filter_map(|(id, copy)| Some((copy.name.strip_prefix(PREFIX)?, id))).collect();
        let copy_named = |name: &str| copies.get(name).copied();
        let of_base = all().filter(|(_, param)| !param.is_adapter() || param.role == ParamRole::Score);
        let mut merged: Vec<_> = of_base
            .map(|(id, param)| (param.in_whole_model(), copy_named(&param.name).unwrap_or(id)))
            .collect();
        if let Some((id, embedding)) =
            all().find(|(_, param)| param.role == ParamRole::VocabMatrix).filter(|_| self.unties_head())
        {
            merged.push((Param { name: HEAD.into(), ..embedding.clone() }, copy_named(HEAD).unwrap_or(id)));
        }
        merged
    }

    /// Returns whether the adapter has made the head differ from the embedding that it is tied to in the base.
    pub fn unties_head(&self) -> bool {
        let saves_a_vocab_matrix =
            self.params.iter().any(|param| param.role == ParamRole::VocabMatrix && param.is_adapter());
        saves_a_vocab_matrix
            && self.classifier.is_none()
            && self.params.iter().all(|param| param.name != HEAD)
    }

    pub fn update_of(&self, id: ParamId) -> Option<&LoraUpdate> {
        self.lora.get(&self.params[id.0].slice.as_ref().map_or(id, |slice| slice.fused.first))
    }

    /// Returns a parameter as the base computes with it, which is rounded to NF4 if it is quantised.
    pub fn unmerged_values(&self, id: ParamId, read: impl Fn(&Param) -> Result<Tensor>) -> Result<Tensor> {
        let param = &self.params[id.0];
        let values = read(param)?;
        if param.quantized == Some(BlockFormat::Nf4) {
            nf4::dequantize(&nf4::quantize(&values)?, &param.shape)
        } else {
            Ok(values)
        }
    }

    /// Returns a parameter as the model computes with it: rounded to NF4 if it is quantised, with its LoRA update, and
    /// with its trained token rows. `read` returns all values of any parameter.
    pub fn merged_values(&self, id: ParamId, read: impl Fn(&Param) -> Result<Tensor>) -> Result<Tensor> {
        let param = &self.params[id.0];
        let mut values = self.unmerged_values(id, &read)?;
        let matrix = |values: Tensor, id: ParamId| {
            values.f_to_kind(Kind::Float)?.f_view(self.params[id.0].shape.as_slice())
        };
        let read_matrix = |id: ParamId| -> Result<Tensor> { Ok(matrix(read(&self.params[id.0])?, id)?) };
        if let Some(update) = self.update_of(id) {
            let mut up = read_matrix(update.up)?;
            let mut down = read_matrix(update.down)?;
            if let Some(slice) = &param.slice {
                let experts = slice.fused.shape[0];
                up = up_by_expert(&up, experts)?.f_select(0, slice.expert)?.f_narrow(
                    0,
                    slice.first_row,
                    param.shape[0],
                )?;
                down = down_by_expert(&down, experts)?.f_select(0, slice.expert)?;
            }
            values = matrix(values, id)?.f_addmm_(&up.f_mul_scalar(update.scale)?, &down)?;
        }
        if let Some(trained) = self.token_rows.get(&id) {
            let tokens: Vec<_> = trained.tokens.iter().map(|&token| i64::from(token)).collect();
            values = matrix(values, id)?.f_index_copy_(
                0,
                &Tensor::f_from_slice(&tokens)?,
                &read_matrix(trained.rows)?,
            )?;
        }
        Ok(values)
    }
}
