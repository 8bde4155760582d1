//! Works out what a file's columns mean, and reads each record into a prompt and its completions.
//!
//! `RowLayout` (layout.rs) is the result of the first step: a `RowKind` (kind.rs), and the role of each column, which finder.rs finds by its
//! usual names. `Sample` (sample.rs) is the result of the second, and its `Body` (body.rs) is plain text or messages/.
//! media.rs finds the row's images.

mod body;
mod cell;
mod contest;
mod finder;
mod kind;
mod label;
mod layout;
mod media;
mod messages;
mod names;
mod pairs;
mod reader;
mod sample;

pub(super) use body::Body;
pub(super) use kind::RowKind;
pub(super) use label::{read_label, read_margin};
pub(super) use layout::RowLayout;
pub(super) use media::MediaColumns;
#[cfg(test)]
pub(super) use messages::conversation::read_messages;
pub(super) use messages::message::{IMAGE_MARK, Message, REASONING_KEYS};
pub(crate) use messages::structured::parse_structured;
pub(super) use messages::tools::as_function;
pub(super) use sample::{Sample, list_images};
