//! Estimates one rank's time and traffic for one model, from the engine's own layout and schedule.

mod cost;
mod exchanges;
mod kernel_time;
mod speeds;
mod timeline;

pub(crate) use cost::{Cost, Seconds, TransferBytes};
pub(crate) use speeds::Speeds;
pub(crate) use timeline::{Decoding, Timeline};
