//! What a record means: which columns play which part, and the prompt and answers that they hold.

mod cell;
mod finder;
mod kind;
mod label;
mod layout;
mod sample;

pub(super) use cell::Message;
pub(super) use label::read_label;
pub(super) use layout::RowLayout;
pub(super) use sample::{Body, Sample};
