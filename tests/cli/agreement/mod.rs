//! Each command's numbers and exports, against TRL, transformers and PEFT.

mod adapters;
mod base_models;
mod distillation;
mod exports;
mod families;
mod generation;
pub(super) mod numbers;
mod objectives;
mod online;
mod sampler_correction;
mod scoring;
mod steps;
