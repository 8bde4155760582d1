//! Tool calls in a sampled turn.
//!
//! `ToolChat` (tool_chat.rs) reads a turn's calls, and makes the tokens of their results. It learns the calls' syntax from the chat
//! template itself (call_format.rs and call_arguments.rs).

mod call_arguments;
pub(super) mod call_format;
pub(super) mod tool_chat;
