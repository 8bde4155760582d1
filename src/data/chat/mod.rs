//! Turns a row's prompt and completions into tokens.
//!
//! `Templates` (choice.rs) picks the chat template, and makes the `Encoder` (encode.rs), which applies it and the `Tokenizer`. On the way,
//! dialect.rs adapts messages to the template, turns.rs finds the assistant's turns, as_sampled.rs keeps each turn as it is sampled, and
//! coverage.rs checks that no part of the row is lost. images.rs gives images their tokens. shorten.rs and truncate.rs apply `data.max_length`.
//!
//! For sampling, `Renderer` (render.rs) tokenises a single prompt, and `TurnFormat` (markers.rs, reasoning.rs) and tools/ read the
//! model's turn back. jinja/ runs the templates.

mod as_sampled;
mod choice;
mod coverage;
mod dialect;
mod encode;
mod images;
mod jinja;
mod markers;
mod markup;
mod reasoning;
mod rejection;
mod render;
mod shorten;
mod tokenizer;
mod tools;
mod truncate;
mod turns;

pub(super) use choice::pin_date;
pub(crate) use choice::{Templates, is_template_keyword};
pub(super) use encode::Encoder;
pub(super) use images::has_whole_images;
#[cfg(test)]
pub(super) use jinja::bundled::bundled_template_names;
pub(crate) use jinja::files::{
    ADDITIONAL_TEMPLATES, CHAT_TEMPLATE, PROCESSOR_TEMPLATE, TemplateSources, read_templates,
};
pub(super) use jinja::template::ChatTemplate;
pub(crate) use markers::{TemplateMarkers, TurnFormat};
pub(super) use rejection::Rejection;
pub(crate) use render::Renderer;
pub(crate) use tokenizer::Tokenizer;
pub(crate) use tools::call_format::ToolCall;
pub(crate) use tools::tool_chat::ToolChat;
pub(super) use truncate::LengthLimits;
