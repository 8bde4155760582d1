//! Turns a sample into tokens, with the tokenizer, the chat template and the limit on length.

mod choice;
mod cut;
mod encode;
mod python;
mod rejection;
mod render;
mod template;
mod tokenizer;
mod turns;

pub(super) use choice::{Templates, pin_date};
pub(super) use cut::LengthLimits;
pub(super) use encode::Encoder;
pub(super) use rejection::Rejection;
pub(crate) use render::Renderer;
pub(super) use template::ChatTemplate;
pub(crate) use tokenizer::Tokenizer;
