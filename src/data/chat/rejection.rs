//! The reasons why a row yields no example.

use super::jinja::template::RenderError;
use crate::data::summary::RowOutcome;

pub(in crate::data) enum Rejection {
    /// The row is valid but of no use, so it is dropped and counted.
    Dropped(RowOutcome),
    /// The row has so many tokens, which is more than the model's context. It is dropped and counted.
    BeyondContext(usize),
    /// The row is malformed, which is an error unless `data.skip_bad_rows` is set.
    Malformed(String),
    /// The row has these images, which must be read before it is tried again.
    UnreadImages(Vec<String>),
    /// No other row would fare better, so this is an error even with `data.skip_bad_rows`.
    Fatal(String),
}

impl From<String> for Rejection {
    fn from(reason: String) -> Self {
        Self::Malformed(reason)
    }
}

impl From<RenderError> for Rejection {
    fn from(error: RenderError) -> Self {
        match error {
            RenderError::Row(reason) => Self::Malformed(reason),
            RenderError::Template(reason) => Self::Fatal(reason),
        }
    }
}
