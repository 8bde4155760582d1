//! Dropout as an operation of a graph. `dropout_mask.rs` says how the masks are drawn.

use super::dropout_mask::{Dropout, DropoutSite};
use super::{Graph, OpKind, Value};
use crate::error::Result;

impl Graph<'_> {
    pub fn dropout(&mut self, input: &Value, site: DropoutSite) -> Result<Value> {
        let Some(dropout) = self.dropout_at(site, input.tensor.size2()?.1)? else { return Ok(input.share()) };
        Ok(self.record(OpKind::Elementwise, dropout.apply(&input.tensor)?, &[input], move |gradient, _| {
            Ok(vec![dropout.apply(gradient)?])
        }))
    }

    /// If so, every value must have a row for each token.
    pub fn has_dropout(&self) -> bool {
        self.weights.dropout_state.is_some()
    }

    /// For `[tokens, width]`, if this pass has any.
    pub(super) fn dropout_at(&self, site: DropoutSite, width: i64) -> Result<Option<Dropout>> {
        let dropout_state = self.weights.dropout_state.as_ref().filter(|_| site.rate > 0.0);
        dropout_state.map(|dropout_state| dropout_state.dropout(site, width, self.is_on_sources)).transpose()
    }
}
