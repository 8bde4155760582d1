//! Reads a recipe from TOML and overrides, and checks its settings.

mod check;
mod check_objectives;
mod keys;
mod load;
mod method;
mod objectives;
mod parse;
mod paths;
mod patterns;
mod python_name;
mod role;
mod section;
mod sections;
mod settings;
mod sources;
mod values;
mod words;

pub(crate) use keys::{Keys, dotted};
pub use method::Method;
pub(crate) use objectives::*;
pub(crate) use patterns::Patterns;
pub(crate) use python_name::PythonName;
pub(crate) use role::ModelRole;
pub(crate) use section::Effect;
pub(crate) use sections::*;
pub(crate) use settings::{Recipe, SCORE_HEAD};
pub(crate) use sources::{DataSource, Files, HeldOut};
pub(crate) use values::{SaveEvery, ShardRanks, TokenName, Warmup};
pub use words::{DeviceChoice, Dtype, KernelChoice, Offload, Precision, ReduceDtype, Sharding};
pub(crate) use words::{Init, Overlong, Quantize, Schedule, word_for};
