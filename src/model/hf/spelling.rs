//! The ways in which files spell the names of a decoder's modules.

use std::collections::BTreeSet;

use crate::model::ModelSpec;
use crate::model::spec::{HEAD, IDEFICS_PREFIX, MULTIMODAL_PREFIX, TEXT_PREFIX};

/// Multimodal checkpoints from before transformers 5 have a whole causal LM in this module.
const OLDER_MODULE: &str = "language_model.";
const OLDER_PREFIX: &str = "language_model.model.";
/// Nemotron-H is published with this prefix.
const BACKBONE_PREFIX: &str = "backbone.";

/// The start of a decoder's names in its `ModelSpec`, and in a file.
#[derive(Clone, Copy, Default)]
pub(in crate::model) struct Spelling {
    own: &'static str,
    stored: &'static str,
    /// A further part of some names, and its spelling in the file.
    pub module: Option<(&'static str, &'static str)>,
}

impl Spelling {
    /// Finds how a file spells the prefix `own`. `is_used` says whether the file has a decoder under some prefix.
    pub fn detect(own: &'static str, is_used: impl Fn(&str) -> bool) -> Self {
        let found = [TEXT_PREFIX, MULTIMODAL_PREFIX, IDEFICS_PREFIX, OLDER_PREFIX, BACKBONE_PREFIX]
            .into_iter()
            .find(|prefix| is_used(prefix));
        Self { own, stored: found.filter(|_| !own.is_empty()).unwrap_or(own), module: None }
    }

    /// Finds how the weights with these tensor `names` spell those of `spec`, whose first parameter is its embedding matrix.
    pub fn of_weights(spec: &ModelSpec, names: &BTreeSet<String>) -> Self {
        let embedding = spec.params[0].name.strip_prefix(spec.prefix).unwrap_or_default();
        Self {
            module: spec
                .respelled_module
                .filter(|(_, stored)| names.iter().any(|name| name.contains(stored))),
            ..Self::detect(spec.prefix, |prefix| names.contains(&format!("{prefix}{embedding}")))
        }
    }

    /// Returns the names that an LM head may have in a file.
    pub fn head_names() -> [String; 2] {
        [HEAD.into(), format!("{OLDER_MODULE}{HEAD}")]
    }

    pub fn differs(self) -> bool {
        self.own != self.stored || self.module.is_some()
    }

    /// Returns the file's spelling of a name in the `ModelSpec`.
    pub fn stored_name(self, name: &str) -> String {
        let name = &self.module.map_or_else(|| name.into(), |(own, stored)| name.replace(own, stored));
        match name.strip_prefix(self.own) {
            Some(rest) => format!("{}{rest}", self.stored),
            None if name.starts_with("lm_head.") && self.stored == OLDER_PREFIX => {
                format!("{OLDER_MODULE}{name}")
            }
            None => name.into(),
        }
    }

    /// Undoes `stored_name`, for a file that respells no `module`.
    pub fn own_name(self, name: &str) -> String {
        match name.strip_prefix(self.stored) {
            Some(rest) => format!("{}{rest}", self.own),
            None => name.strip_prefix(OLDER_MODULE).unwrap_or(name).into(),
        }
    }
}
