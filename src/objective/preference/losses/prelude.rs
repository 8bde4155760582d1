//! The names that the file of a loss imports.

pub(super) use tch::Tensor;

pub(super) use crate::error::{Result, bad_input};
pub(super) use crate::objective::loss_inputs::PairValues;
pub(super) use crate::objective::preference::loss::{LossScope, PairLoss, ReferenceUse, logistic};
pub(super) use crate::objective::preference::pairs::Pairs;
pub(super) use crate::objective::preference::transport::matched_values;
pub(super) use crate::recipe::{DpoSettings, ModelRole};
