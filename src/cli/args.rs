//! The arguments, parsed without side effects.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use serde::de::DeserializeOwned;

use super::{examples, init};
use crate::error::Result;
use crate::recipe::{DeviceChoice, Dtype, Method, Recipe};

#[derive(Parser)]
#[command(
    version,
    about,
    after_help = "To begin:\n  zrl init smollm2-135m\n  zrl dpo recipes/smollm2-135m.toml\n\n\
        Exit status: 0 done, 1 failed, 2 bad usage or input, 75 stopped early and saved."
)]
pub(super) struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

impl Cli {
    pub fn command_with_examples() -> clap::Command {
        examples::with_examples(Self::command())
    }

    /// It exits after help, or on bad usage.
    pub fn parse_or_exit() -> Self {
        Self::from_arg_matches(&Self::command_with_examples().get_matches())
            .unwrap_or_else(|error| error.exit())
    }
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Write a bundled recipe into recipes/, and its sample data into data/
    Init {
        /// The recipe
        #[arg(value_parser = PossibleValuesParser::new(init::names()))]
        name: String,
    },
    /// Train on chosen and rejected answers with DPO, one of its variants, SimPO or ORPO
    Dpo(TrainArgs),
    /// Fine-tune on answers
    Sft(TrainArgs),
    /// Train on answers that are labelled good or bad, with KTO
    Kto(TrainArgs),
    /// Train a reward model on chosen and rejected answers
    Reward(TrainArgs),
    /// Train on the model's own answers and their rewards, with GRPO
    Grpo(TrainArgs),
    /// Sample answers from a model or an adapter
    Generate(GenerateArgs),
    /// Score data.train under the reference, in file order
    Logprobs {
        #[command(flatten)]
        job: JobArgs,
        /// A .csv, .jsonl, .parquet or .arrow file
        #[arg(long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Print held-out metrics of the model against the reference
    Eval {
        #[command(flatten)]
        job: JobArgs,
        /// The command whose metrics to give [default: that of the recipe's section, else dpo for pairs and sft]
        #[arg(long = "for", value_name = "COMMAND", value_parser = method_parser())]
        method: Option<Method>,
        /// Held-out prompts to show answered before and after training
        #[arg(long, value_name = "N", default_value_t = 3)]
        samples: usize,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Show what will be trained on, loading no weights
    Data(DataArgs),
    /// Show each rank's memory and whether the run fits, from config.json alone
    Plan(Planning),
    /// List the devices, check the kernels and collectives, and measure their speed
    Doctor(DoctorArgs),
    /// Train adapters on one resident base, over HTTP
    #[command(
        after_help = "Set ZRL_API_KEY to require it as a bearer token. Listening beyond loopback needs one."
    )]
    Serve {
        #[command(flatten)]
        job: JobArgs,
        /// Port 0 takes any that is free
        #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:8080")]
        listen: String,
    },
    /// Write a checkpoint or a merged adapter as a Hugging Face folder
    Export {
        /// A checkpoint, an adapter, or a run's folder for its latest checkpoint
        checkpoint: PathBuf,
        /// Add the adapter into its base, for a whole model
        #[arg(long)]
        merge: bool,
        /// The base model, if it is no longer where the run found it
        #[arg(long, value_name = "MODEL")]
        base: Option<String>,
        /// A new or empty folder
        #[arg(long, value_name = "DIR")]
        output: PathBuf,
        /// auto is the run's precision, the base's type for a merged adapter, and fp32 for an adapter
        #[arg(long, default_value = "auto", value_parser = keyword_parser::<Dtype>(["auto", "bf16", "fp16", "fp32"]))]
        dtype: Dtype,
        /// The largest weights file [default: 5GB]
        #[arg(long, value_name = "SIZE")]
        shard_size: Option<ByteSize>,
    },
    /// Write one HTML page with the curves, memory and hardest pairs of some runs
    Report {
        /// Their output folders
        #[arg(required = true, value_name = "RUN_DIR")]
        runs: Vec<PathBuf>,
        /// The page, or - for standard output
        #[arg(long, value_name = "FILE", default_value = "report.html")]
        output: PathBuf,
    },
    /// Print a JSON Schema of recipes, for editors
    Schema,
    /// Print a script that completes zrl's commands in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub(super) struct RecipeArgs {
    /// A TOML file
    recipe: PathBuf,
    /// Override a key of the recipe, with a TOML value or a bare string
    #[arg(long, value_name = "SECTION.KEY=VALUE")]
    set: Vec<String>,
}

impl RecipeArgs {
    pub fn load(&self) -> Result<Recipe> {
        Recipe::load(&self.recipe, &self.set)
    }

    pub fn without_data(&self) -> Result<Recipe> {
        Recipe::load_without_data(&self.recipe, &self.set)
    }
}

#[derive(Args)]
pub(super) struct JobArgs {
    #[command(flatten)]
    pub recipe: RecipeArgs,
    /// Processes to start on this machine [default: the visible GPUs, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub ranks: Option<u16>,
}

#[derive(Args)]
pub(super) struct DoctorArgs {
    /// Processes to start on this machine [default: the visible GPUs, else 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub ranks: Option<u16>,
    /// What to check
    #[arg(long, default_value = "auto", value_parser = device_parser())]
    pub device: DeviceChoice,
    /// Check at this model's widths too, from its config.json alone [default on GPUs: those of Llama-3.1-8B]
    #[arg(long, value_name = "MODEL")]
    pub model: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub(super) struct Planning {
    #[command(flatten)]
    pub recipe: RecipeArgs,
    /// Ranks over all machines [default: the visible GPUs, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65536))]
    pub ranks: Option<u32>,
    /// Plan for GPUs of this size, eight to a machine, and not for this machine
    #[arg(long, value_name = "SIZE")]
    pub device_memory: Option<ByteSize>,
    /// The host memory of a whole machine
    #[arg(long, value_name = "SIZE")]
    pub host_memory: Option<ByteSize>,
    /// The command that will be run [default: that of the recipe's section, else dpo]
    #[arg(long = "for", value_name = "COMMAND", value_parser = method_parser())]
    pub method: Option<Method>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub(super) struct TrainArgs {
    #[command(flatten)]
    pub job: JobArgs,
    /// Replace another or a finished run in output.dir. An unfinished one of this recipe is still resumed
    #[arg(long)]
    pub overwrite: bool,
    /// Say at the end where the steps' time went. The same as --set train.profile=true
    #[arg(long)]
    pub profile: bool,
}

#[derive(Args)]
pub(super) struct DataArgs {
    #[command(flatten)]
    pub job: JobArgs,
    /// Print each row's token ids, as a line of JSON
    #[arg(long)]
    pub json: bool,
    /// The command that will read the data [default: that of the recipe's section, else dpo for pairs and sft]
    #[arg(long = "for", value_name = "COMMAND", value_parser = method_parser())]
    pub method: Option<Method>,
    /// Show the held-out rows instead
    #[arg(long)]
    pub held_out: bool,
    /// Rows to print in full
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub samples: usize,
}

#[derive(Args)]
pub(super) struct GenerateArgs {
    /// A model or an adapter, as a folder or a Hub id, or a run's folder
    pub model: String,
    /// Give it several times for a batch
    #[arg(long, value_name = "TEXT", required = true, allow_hyphen_values = true)]
    pub prompt: Vec<String>,
    /// A system message to put before each prompt
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// Answers to each prompt
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub samples: u16,
    /// The most tokens in an answer [default: 512]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<u32>,
    /// 0 always takes the likeliest token [default: 1]
    #[arg(long, value_name = "T")]
    pub temperature: Option<f64>,
    /// Sample only the likeliest tokens that make up this much probability [default: 1]
    #[arg(long, value_name = "P")]
    pub top_p: Option<f64>,
    /// A token that ends an answer, beside the model's own. Give it once for each
    #[arg(long, value_name = "TOKEN")]
    pub stop: Vec<String>,
    /// The same seed gives the same answers [default: 42]
    #[arg(long, value_name = "N")]
    pub seed: Option<u32>,
    /// auto, chat, none or a .jinja file [default: auto]
    #[arg(long)]
    pub template: Option<String>,
    /// An adapter's base model, if it is not where the adapter says
    #[arg(long, value_name = "MODEL")]
    pub base: Option<String>,
    /// What to compute on
    #[arg(long, default_value = "auto", value_parser = device_parser())]
    pub device: DeviceChoice,
    /// What to compute in
    #[arg(long, default_value = "auto", value_parser = ["auto", "bf16", "fp32"])]
    pub precision: String,
    /// Print each answer as a line of JSON, with its token ids
    #[arg(long)]
    pub json: bool,
}

fn device_parser() -> impl TypedValueParser<Value = DeviceChoice> {
    keyword_parser(["auto", "cpu", "cuda"])
}

fn method_parser() -> impl TypedValueParser<Value = Method> {
    keyword_parser(Method::ALL.map(Method::name))
}

/// Reads one of these words as a recipe would, which keeps clap out of the public types.
fn keyword_parser<T: DeserializeOwned + Clone + Send + Sync + 'static>(
    words: impl Into<PossibleValuesParser>,
) -> impl TypedValueParser<Value = T> {
    words.into().try_map(|word| serde_json::from_value(word.into()))
}
