//! The types of a recipe's values, each of which parses and checks itself.
//!
//! words.rs has the enumerations, and flexible.rs the values with several spellings, such as "auto", sizes and durations. sources.rs is for
//! data, patterns.rs for parameters' names, and python_name.rs for functions.

pub(super) mod flexible;
pub(super) mod patterns;
pub(super) mod python_name;
pub(super) mod sources;
pub(super) mod words;
