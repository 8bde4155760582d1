//! The command-line arguments. The doc comments of commands and their fields are the text of `--help`.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use serde::de::DeserializeOwned;

use super::{examples, init};
use crate::commands::Runtime;
use crate::engine::CHECKER_COMMAND;
use crate::error::Result;
use crate::objective;
use crate::recipe::{DeviceChoice, Dtype, Method, Recipe};

#[derive(Parser)]
#[command(
    version,
    about,
    after_help = "To get started:\n  zrl init smollm2-135m\n  zrl dpo recipes/smollm2-135m.toml\n\n\
        Exit status: 0 done, 1 failed, 2 bad usage or input, 75 stopped early and saved."
)]
pub(super) struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

impl Cli {
    /// Returns clap's description of the program, with examples at the end of each command's help.
    pub fn command_with_examples() -> clap::Command {
        examples::with_examples(Self::command())
    }

    /// Parses the process's arguments. Exits after printing help, or on bad usage.
    pub fn parse_or_exit() -> Self {
        Self::from_arg_matches(&Self::command_with_examples().get_matches())
            .unwrap_or_else(|error| error.exit())
    }
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Write a bundled recipe into recipes/, and its sample data into data/
    Init {
        /// The name of the recipe
        #[arg(value_parser = PossibleValuesParser::new(init::names()))]
        name: String,
    },
    /// Check fast paths for a rank, which starts this command itself
    #[command(name = CHECKER_COMMAND, hide = true)]
    CheckKernels { request: String },
    /// Print a recipe with the settings of TRL's YAML file, and of its DeepSpeed or accelerate file
    Import {
        /// The files, in any order
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// The trainer that the file is for [default: the one that its keys or its name show]
        #[arg(long = "for", value_name = "COMMAND", value_parser = method_parser())]
        method: Option<Method>,
        /// The total number of GPUs that TRL ran on, which its batch size depends on [default: accelerate's, else 1]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=65536))]
        ranks: Option<u64>,
    },
    /// Train on chosen and rejected completions with DPO, one of its variants, SimPO or ORPO
    Dpo(TrainArgs),
    /// Fine-tune on prompts and completions, or on chats (SFT)
    Sft(TrainArgs),
    /// Train on completions that are labelled good or bad, with KTO
    Kto(TrainArgs),
    /// Train a reward model on chosen and rejected completions
    Reward(TrainArgs),
    /// Train on the model's own completions and their rewards, with GRPO
    Grpo(TrainArgs),
    /// Train on the model's own completions to match a teacher (on-policy distillation)
    Distill(TrainArgs),
    /// Sample completions from a model or an adapter
    #[command(override_usage = "zrl generate [OPTIONS] --prompt <TEXT> <MODEL>\n       \
        zrl generate [OPTIONS] --input <FILE> --output <FILE> <MODEL>")]
    Generate(Box<GenerateArgs>),
    /// Grade the completions in data.train with grpo.rewards, or else with the model if it is a reward model
    Score {
        #[command(flatten)]
        job: JobArgs,
        /// The JSON Lines file to write
        #[arg(long, value_name = "FILE")]
        output: PathBuf,
        /// Write each prompt's best and worst completion as chosen and rejected
        #[arg(long)]
        pairs: bool,
    },
    /// Write the reference model's log-probs for each row of data.train, in file order
    Logprobs {
        #[command(flatten)]
        job: JobArgs,
        /// The file to write: .csv, .jsonl, .parquet or .arrow
        #[arg(long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Say whether a run's model is better than the one that it began from, or evaluate a recipe's model
    #[command(mut_arg("recipe", |arg| arg.value_name("RUN_OR_RECIPE").help("A run's folder or one of its checkpoints, or a recipe")))]
    Eval(EvalArgs),
    /// Sample several models on the same prompts, grade them, and give each one's win rate against the first
    Compare(CompareArgs),
    /// Show the tokenized data that will be trained on, without loading weights
    Data(DataArgs),
    /// Estimate each rank's memory and whether the run fits, from config.json alone
    Plan(Planning),
    /// List the devices, check the kernels and collectives, and measure their speed
    Doctor(DoctorArgs),
    /// List or prune the cache of tokens, reference log-probs, exported checkpoints and kernels
    Cache(CacheArgs),
    /// Serve OpenAI's APIs over HTTP: completions, and the fine-tuning of LoRA adapters, on one loaded base model
    #[command(
        mut_arg("recipe", |arg| arg.value_name("MODEL_OR_RECIPE").help("A model, a run's folder, or a recipe")),
        after_help = "Set ZRL_API_KEY to require that key as a bearer token. Listening beyond loopback needs a key."
    )]
    Serve {
        #[command(flatten)]
        job: JobArgs,
        /// The address to listen on. Port 0 picks a free port
        #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:8080")]
        listen: String,
    },
    /// Write a checkpoint or a merged adapter as a Hugging Face folder, or for vLLM, Ollama or llama.cpp
    Export(ExportArgs),
    /// Write one HTML page with the settings, curves, memory and samples of one or more runs
    Report {
        /// The runs' output folders
        #[arg(required = true, value_name = "RUN_DIR")]
        runs: Vec<PathBuf>,
        /// The HTML file to write, or - for standard output
        #[arg(long, value_name = "FILE", default_value = "report.html")]
        output: PathBuf,
    },
    /// Keep a model loaded for Python's zrl.Engine
    #[command(hide = true)]
    Engine(JobArgs),
    /// Print a JSON Schema of recipes, for editors
    Schema,
    /// Print a script that completes zrl's commands in a shell
    Completions {
        /// The shell to write the script for
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub(super) struct RecipeArgs {
    /// The recipe, a TOML file
    pub recipe: PathBuf,
    /// Override a key of the recipe, with a TOML value or a bare string
    #[arg(long, value_name = "SECTION.KEY=VALUE")]
    pub set: Vec<String>,
}

impl RecipeArgs {
    /// Loads the recipe, and applies the `--set` overrides.
    pub fn load(&self) -> Result<Recipe> {
        checked(Recipe::load(&self.recipe, &self.set)?)
    }

    /// Loads the recipe like `load`, but for a command that may not need `model.path`.
    pub fn without_model(&self) -> Result<Recipe> {
        checked(Recipe::load_without_model(&self.recipe, &self.set)?)
    }

    /// Loads the recipe like `load`, but for a command that does not need `data.train`.
    pub fn without_data(&self) -> Result<Recipe> {
        checked(Recipe::load_without_data(&self.recipe, &self.set)?)
    }

    /// Loads the recipe like `without_data`, or makes one if the argument names a model or a run.
    pub fn or_of_model(&self) -> Result<Recipe> {
        let path = &self.recipe;
        if !path.is_dir() && (path.exists() || path.extension().is_some_and(|extension| extension == "toml"))
        {
            return self.without_data();
        }
        let full = path.canonicalize().unwrap_or(path.clone());
        let keys = [("model.path".into(), path.to_string_lossy().into())].into();
        checked(Recipe::of_keys(&full.file_name().unwrap_or_default().to_string_lossy(), &keys, &self.set)?)
    }
}

/// Refuses an unknown loss before any rank starts, whichever command the recipe is given to.
fn checked(recipe: Recipe) -> Result<Recipe> {
    objective::check_recipe(&recipe)?;
    Ok(recipe)
}

#[derive(Args)]
pub(super) struct JobArgs {
    #[command(flatten)]
    pub recipe: RecipeArgs,
    /// The number of ranks to start on this machine [default: one per visible GPU, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub ranks: Option<u16>,
}

#[derive(Args)]
pub(super) struct EvalArgs {
    #[command(flatten)]
    pub job: JobArgs,
    /// For a run, further data whose loss shows forgetting. Repeat the flag for several sets
    #[arg(long, value_name = "[NAME=]FILE")]
    pub data: Vec<String>,
    /// For a run, the most held-out prompts to sample completions for [default: 256]
    #[arg(long, value_name = "N")]
    pub prompts: Option<usize>,
    /// Run the reward programs, functions and judges of a run that you have not trained yourself
    #[arg(long)]
    pub trust_code: bool,
    /// For a recipe, the training command whose metrics to report [default: the one with a section in the recipe, else dpo
    /// for pairs and sft for other data]
    #[arg(long = "for", value_name = "COMMAND", value_parser = method_parser())]
    pub method: Option<Method>,
    /// The number of held-out prompts to show with completions from before and after training
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub samples: usize,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub(super) struct CompareArgs {
    /// Two or more models, adapters, runs or checkpoints. The first is the baseline
    #[arg(required = true, num_args = 2.., value_name = "MODEL")]
    pub models: Vec<String>,
    /// The prompts: a data file, a folder or a Hub data set
    #[arg(long, value_name = "FILE")]
    pub data: String,
    /// The recipe whose grpo.rewards grade, and whose generation section samples [default: that of the first run]
    #[arg(long)]
    pub recipe: Option<PathBuf>,
    /// The number of completions for each prompt
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub samples: u16,
    /// Run the reward programs, functions and judges of a run that you have not trained yourself
    #[arg(long)]
    pub trust_code: bool,
    /// A JSON Lines file to write every completion to
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Override a key of the recipe, with a TOML value or a bare string
    #[arg(long, value_name = "SECTION.KEY=VALUE")]
    pub set: Vec<String>,
    /// The number of ranks to start on this machine [default: one per visible GPU, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub ranks: Option<u16>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub(super) struct ExportArgs {
    /// A checkpoint, an adapter, or a run's folder (which stands for its latest checkpoint)
    pub checkpoint: PathBuf,
    /// Write what this runtime loads, and merge an adapter that it cannot load
    #[arg(long = "for", value_name = "RUNTIME", value_parser = keyword_parser::<Runtime>(["vllm", "ollama", "llama.cpp"]))]
    pub runtime: Option<Runtime>,
    /// llama.cpp's convert_hf_to_gguf.py, or a checkout of llama.cpp [default: the script on PATH]
    #[arg(long, value_name = "PATH", requires = "runtime")]
    pub converter: Option<PathBuf>,
    /// Merge the adapter into its base model, and write a full model
    #[arg(long)]
    pub merge: bool,
    /// The base model, if it is no longer where the run found it
    #[arg(long, value_name = "MODEL")]
    pub base: Option<String>,
    /// The folder to write, which must be new or empty
    #[arg(long, value_name = "DIR")]
    pub output: PathBuf,
    /// The dtype of the weights. auto is the run's precision for a checkpoint, the base model's dtype for a merged
    /// adapter folder, and fp32 for an adapter that is not merged
    #[arg(long, default_value = "auto", value_parser = keyword_parser::<Dtype>(["auto", "bf16", "fp16", "fp32"]))]
    pub dtype: Dtype,
    /// The maximum size of one weights file [default: 5GB]
    #[arg(long, value_name = "SIZE")]
    pub shard_size: Option<ByteSize>,
}

#[derive(Args)]
pub(super) struct CacheArgs {
    #[command(subcommand)]
    pub action: Option<CacheAction>,
    /// The cache's folder, as in output.cache_dir [default: ~/.cache/zrl]
    #[arg(long, global = true, value_name = "FOLDER")]
    pub dir: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Clone, Copy, Subcommand)]
pub(super) enum CacheAction {
    /// List the entries, the least recently used first. This is the default
    List,
    /// Remove entries that no run is using, the least recently used first
    Prune {
        /// Stop once the rest takes at most this much
        #[arg(long, value_name = "SIZE", default_value = "0")]
        keep: ByteSize,
        /// Also remove exported checkpoints, which an adapter may name as its base
        #[arg(long)]
        exports: bool,
    },
}

#[derive(Args)]
pub(super) struct DoctorArgs {
    /// The number of ranks to start on this machine [default: one per visible GPU, else 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub ranks: Option<u16>,
    /// The kind of device to check
    #[arg(long, default_value = "auto", value_parser = device_parser())]
    pub device: DeviceChoice,
    /// Also check the kernels at this model's dimensions, from its config.json alone [default on GPUs: Llama-3.1-8B]
    #[arg(long, value_name = "MODEL")]
    pub model: Option<String>,
    /// On GPUs, also time each fused kernel against libtorch's operators, on a pack of about this many tokens
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u32).range(1..=65536))]
    pub time_kernels: Option<u32>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub(super) struct Planning {
    #[command(flatten)]
    pub recipe: RecipeArgs,
    /// The total number of ranks, over all machines [default: one per visible GPU, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65536))]
    pub ranks: Option<u32>,
    /// Plan for GPUs of this kind, such as h100-80gb or a100-40gb, eight per machine, instead of for this machine
    #[arg(long, value_name = "NAME")]
    pub gpu: Option<String>,
    /// Read the data to estimate the run's time, even if that needs a download or the files exceed 1 MiB
    #[arg(long)]
    pub read_data: bool,
    /// Plan for GPUs with this much memory, eight per machine, instead of for this machine
    #[arg(long, value_name = "SIZE")]
    pub device_memory: Option<ByteSize>,
    /// The host memory of a whole machine
    #[arg(long, value_name = "SIZE")]
    pub host_memory: Option<ByteSize>,
    /// The training command to plan for [default: the one with a section in the recipe, else dpo]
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
    /// Replace a finished or different run in output.dir. An unfinished run of this recipe is still resumed
    #[arg(long)]
    pub overwrite: bool,
    /// Print a breakdown of step time at the end. Short for --set train.profile=true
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
    /// The training command that will read the data [default: the one with a section in the recipe, else dpo for
    /// pairs and sft for other data]
    #[arg(long = "for", value_name = "COMMAND", value_parser = method_parser())]
    pub method: Option<Method>,
    /// Show the held-out rows instead of the training rows
    #[arg(long)]
    pub held_out: bool,
    /// The number of rows to print in full
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub samples: usize,
}

#[derive(Args)]
pub(super) struct GenerateArgs {
    /// A model or an adapter, as a folder or a Hub id, or a run's folder
    pub model: String,
    /// A prompt. Repeat the flag for a batch
    #[arg(long, value_name = "TEXT", required_unless_present = "input", allow_hyphen_values = true)]
    pub prompt: Vec<String>,
    /// An image for every --prompt, which goes where that has `<image>`, or else before it. Repeat the flag for several
    #[arg(long, value_name = "FILE", conflicts_with = "input")]
    pub image: Vec<String>,
    /// Sample for every prompt of this data file, folder or Hub data set
    #[arg(long, value_name = "FILE", requires = "output", conflicts_with_all = ["prompt", "system"])]
    pub input: Option<String>,
    /// The JSON Lines file to write for --input. The same command continues an unfinished one
    #[arg(long, value_name = "FILE", requires = "input", conflicts_with = "prompt")]
    pub output: Option<PathBuf>,
    /// Start --output anew, whatever it holds
    #[arg(long, conflicts_with = "prompt")]
    pub overwrite: bool,
    /// The number of ranks to start on this machine for --input [default: one per visible GPU, else 1]
    #[arg(long, value_name = "N", conflicts_with = "prompt", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub ranks: Option<u16>,
    /// The number of completions that a rank generates at once [default: 64, or for --input on GPUs up to 256, as fits]
    #[arg(long, value_name = "N")]
    pub batch_size: Option<u32>,
    /// A system message to put before each prompt
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// The number of completions for each prompt
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub samples: u16,
    /// The maximum number of tokens in a completion [default: 512]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<u32>,
    /// The sampling temperature. 0 is greedy decoding [default: 1]
    #[arg(long, value_name = "T")]
    pub temperature: Option<f64>,
    /// Sample only from the likeliest tokens whose probabilities add up to P [default: 1]
    #[arg(long, value_name = "P")]
    pub top_p: Option<f64>,
    /// Sample only from the K likeliest tokens. 0 sets no limit [default: 0]
    #[arg(long, value_name = "K")]
    pub top_k: Option<u32>,
    /// Sample only from tokens that are at least P times as likely as the likeliest [default: 0]
    #[arg(long, value_name = "P")]
    pub min_p: Option<f64>,
    /// Make the tokens of the prompt and of the completion so far less likely, by a factor above 1 [default: 1]
    #[arg(long, value_name = "FACTOR")]
    pub repetition_penalty: Option<f64>,
    /// A stop token, in addition to the model's own, or a stop string if it is not one token. Repeat the flag for several
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Vec<String>,
    /// A text that ends a completion, however it is split into tokens. Repeat the flag for several
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop_string: Vec<String>,
    /// The random seed. The same seed gives the same completions [default: 42]
    #[arg(long, value_name = "N")]
    pub seed: Option<u32>,
    /// The chat template: auto, chat, none or a .jinja file [default: auto]
    #[arg(long)]
    pub template: Option<String>,
    /// An adapter's base model, if it is not where the adapter says
    #[arg(long, value_name = "MODEL")]
    pub base: Option<String>,
    /// The device to run on
    #[arg(long, default_value = "auto", value_parser = device_parser())]
    pub device: DeviceChoice,
    /// The precision to compute in
    #[arg(long, default_value = "auto", value_parser = ["auto", "bf16", "fp32"])]
    pub precision: String,
    /// Set a key of a recipe, such as data.columns.prompt or model.quantize
    #[arg(long, value_name = "SECTION.KEY=VALUE")]
    pub set: Vec<String>,
    /// Print each completion as a line of JSON, with its token ids
    #[arg(long)]
    pub json: bool,
}

fn device_parser() -> impl TypedValueParser<Value = DeviceChoice> {
    keyword_parser(["auto", "cpu", "cuda"])
}

fn method_parser() -> impl TypedValueParser<Value = Method> {
    keyword_parser(Method::ALL.map(Method::name))
}

/// Returns a parser that accepts one of `words`, and deserialises it as a recipe would. Deriving clap's `ValueEnum`
/// instead would put clap into the public API.
fn keyword_parser<T: DeserializeOwned + Clone + Send + Sync + 'static>(
    words: impl Into<PossibleValuesParser>,
) -> impl TypedValueParser<Value = T> {
    words.into().try_map(|word| serde_json::from_value(word.into()))
}
