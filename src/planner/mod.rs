//! The search for settings that fit, and its advice.

pub(crate) mod advice;
pub(crate) mod machine;
pub(crate) mod plan;
