//! Turns a sample into tokens, with the tokenizer, the chat template and the limit on length.

mod as_sampled;
mod bundled;
mod call_arguments;
mod call_format;
mod choice;
mod coverage;
mod cut;
mod dialect;
mod encode;
mod limits;
mod markers;
mod markup;
mod python;
mod reasoning;
mod rejection;
mod render;
mod shorten;
mod template;
mod template_files;
mod tokenizer;
mod tool_chat;
mod turns;

#[cfg(test)]
pub(super) use bundled::bundled_template_names;
pub(crate) use call_format::ToolCall;
pub(super) use choice::pin_date;
pub(crate) use choice::{Templates, is_template_keyword};
pub(super) use cut::LengthLimits;
pub(super) use encode::Encoder;
pub(crate) use markers::{TemplateMarkers, TurnFormat};
pub(super) use rejection::Rejection;
pub(crate) use render::Renderer;
pub(super) use template::ChatTemplate;
pub(crate) use template_files::{
    ADDITIONAL_TEMPLATES, CHAT_TEMPLATE, PROCESSOR_TEMPLATE, TemplateSources, read_templates,
};
pub(crate) use tokenizer::Tokenizer;
pub(crate) use tool_chat::ToolChat;
