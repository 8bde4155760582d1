//! What each command does, a file each. The command line only parses arguments and prints what these return.

mod data;
mod eval;
mod export;
mod generate;
mod generate_file;
mod logprobs;
mod model_folders;
mod output_file;
mod plan;
mod resident;
mod runtimes;
mod score;
mod train;
mod verdict;

pub(crate) use data::open_datasets;
pub(crate) use eval::{Comparison, evaluate};
pub(crate) use export::{ExportRequest, export};
pub(crate) use generate::{generate, with_named_model};
pub(crate) use generate_file::{FileGeneration, generate_file};
pub(crate) use logprobs::write_logprobs;
pub(crate) use model_folders::{Reads, with_model_folders};
pub(crate) use plan::plan;
pub(crate) use resident::serve_python;
pub(crate) use runtimes::{Runtime, export_for};
pub(crate) use score::{grading_model, score};
pub(crate) use train::train;
pub use train::{RunOptions, run_recipe};
pub(crate) use verdict::{
    CompareRequest, Difference, EvalRequest, Measures, Standings, StoredRun, Verdict, compare, evaluate_run,
    recipe_of_first_run,
};
