//! The arguments, parsed without side effects.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::error::Result;
use crate::recipe::{Dtype, Recipe};

#[derive(Parser)]
#[command(
    version,
    about,
    after_help = "Exit status: 0 done, 1 failed, 2 bad usage or input, 75 stopped early and saved."
)]
pub(super) struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Train on chosen and rejected answers with DPO
    Dpo(Training),
    /// Fine-tune on answers
    Sft(Training),
    /// Score data.train under the reference, in file order
    Logprobs {
        #[command(flatten)]
        job: Job,
        /// A .csv, .jsonl, .parquet or .arrow file
        #[arg(long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Print held-out metrics of the model against the reference
    Eval {
        #[command(flatten)]
        job: Job,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Show what will be trained on, loading no weights
    Data(Inspection),
    /// Show each rank's memory and whether the run fits, from config.json alone
    Plan(Planning),
    /// List the devices, and check the kernels and collectives
    Doctor {
        /// Processes to start on this machine [default: the visible GPUs, else 2]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
        ranks: Option<u16>,
        /// Check the CPU, even if there are GPUs
        #[arg(long)]
        cpu: bool,
    },
    /// Train adapters on one resident base, over HTTP
    #[command(
        after_help = "Set ZRL_API_KEY to require it as a bearer token. Listening beyond loopback needs one."
    )]
    Serve {
        #[command(flatten)]
        job: Job,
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
        #[arg(long, value_enum, default_value = "auto")]
        dtype: DtypeFlag,
        /// The largest weights file [default: 5GB]
        #[arg(long, value_name = "SIZE")]
        shard_size: Option<ByteSize>,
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
pub(super) struct Job {
    #[command(flatten)]
    pub recipe: RecipeArgs,
    /// Processes to start on this machine [default: the visible GPUs, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub ranks: Option<u16>,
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
    /// The command that will be run
    #[arg(long = "for", value_enum, value_name = "COMMAND", default_value = "dpo")]
    pub command: Reader,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub(super) struct Training {
    #[command(flatten)]
    pub job: Job,
    /// Replace another or a finished run in output.dir. An unfinished one of this recipe is still resumed
    #[arg(long)]
    pub overwrite: bool,
    /// Say at the end where the steps' time went. The same as --set train.profile=true
    #[arg(long)]
    pub profile: bool,
}

#[derive(Args)]
pub(super) struct Inspection {
    #[command(flatten)]
    pub job: Job,
    /// Print each row's token ids, as a line of JSON
    #[arg(long)]
    pub json: bool,
    /// The command that will read the data [default: dpo for pairs, else sft]
    #[arg(long = "for", value_enum, value_name = "COMMAND")]
    pub reader: Option<Reader>,
    /// Show the held-out rows instead
    #[arg(long)]
    pub held_out: bool,
    /// Rows to print in full
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub samples: usize,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Reader {
    Dpo,
    Sft,
}

/// Mirrors `Dtype`, to keep clap out of the public API.
#[derive(Clone, Copy, ValueEnum)]
pub(super) enum DtypeFlag {
    Auto,
    Bf16,
    Fp16,
    Fp32,
}

impl From<DtypeFlag> for Dtype {
    fn from(flag: DtypeFlag) -> Self {
        match flag {
            DtypeFlag::Auto => Self::Auto,
            DtypeFlag::Bf16 => Self::Bf16,
            DtypeFlag::Fp16 => Self::Fp16,
            DtypeFlag::Fp32 => Self::Fp32,
        }
    }
}
