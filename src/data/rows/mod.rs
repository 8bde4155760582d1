//! Interprets a record: finds each column's role, and reads the prompt and completions from the cells.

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
