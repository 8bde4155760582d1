//! Reads files into rows, tokenises rows into examples, and lays examples out in packs. Nothing here uses tensors.

mod arrow_file;
mod completion_rows;
mod example;
mod ingest;
mod order;
mod partition;
mod prefix;
mod prepare;
mod python_repr;
mod read;
mod row_encoder;
mod rows;
mod score_cache;
mod score_table;
mod store;
mod summary;
#[cfg(test)]
mod tests;
mod text;

pub(crate) use completion_rows::{CompletionRow, read_completion_rows};
pub(crate) use example::{DataKind, Example};
pub(crate) use order::{BatchSampler, Split};
pub(crate) use partition::{ExampleLoad, MicroBatch, assign, partition};
pub(crate) use prefix::common_prefix_len;
pub(crate) use prepare::Preparer;
pub(crate) use read::{SplitChoice, TEMPORARY_ROWS};
pub(crate) use rows::parse_structured;
pub(crate) use score_cache::ScoreCache;
pub(crate) use score_table::ScoreTable;
pub(crate) use store::Dataset;
pub(crate) use text::{
    ADDITIONAL_TEMPLATES, CHAT_TEMPLATE, PROCESSOR_TEMPLATE, Renderer, TemplateMarkers, TemplateSources,
    Templates, Tokenizer, ToolCall, ToolChat, TurnFormat, is_template_keyword, read_templates,
};
