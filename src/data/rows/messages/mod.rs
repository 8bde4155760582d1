//! Chat messages in every vendor's format, read into the one that transformers gives to a chat template.
//!
//! `Message` (message.rs) is that form. conversation.rs reads a list of turns, parts.rs their typed content, and tools.rs the definitions
//! and calls of tools. structured.rs parses a cell that holds any of these as text.

pub(super) mod conversation;
pub(super) mod message;
pub(super) mod parts;
pub(super) mod structured;
pub(super) mod tools;
