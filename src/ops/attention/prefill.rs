//! A prefill's use of the KV cache: it stores its keys and values, and reads those of the tokens that it continues.

use tch::Tensor;

use crate::error::Result;
use crate::ops::cache::kv::KvCache;
use crate::ops::{Graph, Heads, Value};
use crate::pack::{PageKind, Prefill, PrefillRows, Upload, index_tensor, of_kind};

/// Returns the upload of the three lists of `PrefillRows`.
pub(super) fn prefill_upload(prefill: &Prefill, kind: PageKind) -> Upload<'_> {
    Upload::new("a prefill's rows of the KV cache", kind, move || {
        let PrefillRows { cached, stored_tokens, stored_rows } = of_kind(&prefill.rows, kind)?;
        [cached, stored_tokens, stored_rows]
            .into_iter()
            .map(|list| index_tensor(list.iter().copied()))
            .collect()
    })
}

impl Graph<'_> {
    /// Stores a prefill's keys and values, and returns them after the cached ones. Those are the rows that `Pack::keys` names.
    pub(super) fn prefill_cache(
        &self,
        cache_index: usize,
        own: [&Value; 2],
        heads: Heads,
        prefill: &Prefill,
    ) -> Result<[Value; 2]> {
        let lists = self.uploaded(prefill_upload(prefill, heads.page_kind()))?;
        let (cached, stored_tokens, stored_rows) = (&lists[0], &lists[1], &lists[2]);
        let cache = self.weights.cache()?;
        let KvCache { keys, values } = cache.attention(cache_index)?;
        let exchange = |rows: &Tensor, own: &Value| -> Result<Value> {
            let _ = rows.shallow_clone().f_index_copy_(
                0,
                stored_rows,
                &own.tensor.f_index_select(0, stored_tokens)?,
            )?;
            if prefill.cached_tokens == 0 {
                return Ok(own.shallow_clone());
            }
            Ok(Value::constant(Tensor::f_cat(&[&rows.f_index_select(0, cached)?, &own.tensor], 0)?))
        };
        Ok([exchange(keys, own[0])?, exchange(values, own[1])?])
    }
}
