//! Finds the files of a model or dataset, in a local folder or on the Hugging Face Hub.

mod cache;
mod client;
mod dataset;
mod download;
mod errors;
mod names;
mod pins;
mod repo;

pub(crate) use client::http_config;
pub(crate) use dataset::{DatasetRepo, has_data_extension};
pub(crate) use pins::Pins;
pub(crate) use repo::Repo;
