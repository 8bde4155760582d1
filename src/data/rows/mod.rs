//! Works out what a file's columns mean, and reads each record into a prompt and its completions.

mod body;
mod cell;
mod contest;
mod conversation;
mod finder;
mod kind;
mod label;
mod layout;
mod media;
mod message;
mod names;
mod pairs;
mod parts;
mod reader;
mod sample;
mod structured;
mod tools;

pub(super) use body::Body;
#[cfg(test)]
pub(super) use conversation::read_messages;
pub(super) use kind::RowKind;
pub(super) use label::{read_label, read_margin};
pub(super) use layout::RowLayout;
pub(super) use media::{is_media_column, require_no_media};
pub(super) use message::{Message, REASONING_KEYS};
pub(super) use sample::Sample;
pub(crate) use structured::parse_structured;
pub(super) use tools::as_function;
