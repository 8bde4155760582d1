//! A model's side of images. Its stages get the embeddings of a pack from its `ImageInput` (input.rs), and tower_size.rs estimates
//! what computing them costs.

pub(super) mod input;
pub(super) mod tower_size;
