//! From a sample to tokens: the tokenizer, the chat template, and the limit on length.

mod cut;
mod encode;
mod python;
mod template;
mod tokenizer;
mod turns;

pub(super) use cut::Limits;
pub(super) use encode::{Encoder, Rejection, Wrapping};
pub(super) use template::ChatTemplate;
pub(crate) use tokenizer::Tokenizer;
