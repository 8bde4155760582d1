//! What a run is given: recipes, data and models from the Hub, good and bad.

mod bad_input;
mod hub;
mod limits;
mod mixes;
pub(super) mod recipes;
