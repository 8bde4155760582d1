//! Turns data files into `Example`s (example.rs), which are rows as tokens. Nothing here uses tensors.
//!
//! A row goes through these folders in order:
//!
//! | folder | turns | into |
//! | --- | --- | --- |
//! | read/ | a file of any format | records of named cells |
//! | rows/ | a record | a prompt and its completions |
//! | images/ | the images that those refer to | numbers, and the layout of their tokens |
//! | chat/ | those, through the chat template and the tokenizer | an example |
//! | store/ | all examples | a cached `Dataset` |
//!
//! `Summary` (summary.rs) records what became of each row. order.rs then chooses the held-out examples and each step's batch, and
//! partition.rs divides a batch into each rank's packs. scores/ keeps the reference's log-probs, and saved_sets.rs a run's held-out rows.

mod arrow_file;
mod chat;
mod completion_rows;
mod example;
mod images;
mod order;
mod partition;
mod prefix;
mod python_repr;
mod read;
mod rows;
mod saved_sets;
mod scores;
mod store;
mod summary;
#[cfg(test)]
mod tests;

pub(crate) use chat::{
    ADDITIONAL_TEMPLATES, CHAT_TEMPLATE, PROCESSOR_TEMPLATE, Renderer, TemplateMarkers, TemplateSources,
    Templates, Tokenizer, ToolCall, ToolChat, TurnFormat, is_template_keyword, read_templates,
};
pub(crate) use completion_rows::{CompletionRow, read_completion_rows};
pub(crate) use example::{Annotation, DataKind, Example, SampledCompletion};
pub(crate) use images::{ImageCatalog, ImageLayout, ImageProcessor, data_uri_of};
pub(crate) use order::{BatchSampler, Split};
pub(crate) use partition::{ExampleLoad, MicroBatch, assign, partition};
pub(crate) use prefix::common_prefix_len;
pub(crate) use read::{SplitChoice, TEMPORARY_ROWS};
pub(crate) use rows::parse_structured;
pub(crate) use saved_sets::EvalSet;
pub(crate) use scores::cache::ScoreCache;
pub(crate) use scores::table::ScoreTable;
pub(crate) use store::prepare::Preparer;
pub(crate) use store::tokens::Dataset;
