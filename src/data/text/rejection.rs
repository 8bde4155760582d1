//! The reasons why a row yields no example.

use super::template::RenderError;
use crate::data::summary::RowOutcome;

pub(in crate::data) enum Rejection {
    Dropped(RowOutcome),
    Malformed(String),
    /// No other row would fare better.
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
