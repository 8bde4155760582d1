//! The parts that models play in a run.

use std::fmt::{self, Display};

use serde::Serialize;

/// A model's part in a run. Its name is the model's key in run.json and in a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct ModelRole(pub &'static str);

impl ModelRole {
    /// The model that is trained.
    pub const POLICY: Self = Self("policy");
    pub const REFERENCE: Self = Self("reference");
    pub const REWARD_MODEL: Self = Self("reward_model");
    pub const TEACHER: Self = Self("teacher");

    /// Returns the dotted name of a key in this model's section of a recipe, as in `reference.offload`.
    pub fn key(self, name: &str) -> String {
        let section = if self == Self::POLICY { "model" } else { self.0 };
        format!("{section}.{name}")
    }
}

impl Display for ModelRole {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0.replace('_', " "))
    }
}
