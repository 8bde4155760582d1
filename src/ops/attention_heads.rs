//! The shape of an attention layer's heads, which all attention kernels share.

use serde::{Deserialize, Serialize};

use super::ParamId;
use super::head_share::HeadShare;
use crate::pack::{Pack, PageKind, has_images};

/// The head counts, head size and masking of one attention layer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Heads {
    /// The number of query heads.
    pub query: i64,
    /// The number of key/value heads, which divides the number of query heads.
    pub key_value: i64,
    /// The number of elements in one head (`head_dim` in transformers).
    pub head_dim: i64,
    /// The factor by which scores are multiplied before the softmax.
    pub scale: f64,
    /// The sliding window: the most tokens that a query attends to, itself included.
    pub window: Option<usize>,
    /// With a soft cap, a score `s` becomes `cap * tanh(s / cap)`.
    pub soft_cap: Option<f64>,
    /// The attention sinks: for each query head, a learned score that takes part in the softmax and has no value.
    #[serde(skip)]
    pub sinks: Option<ParamId>,
    /// The index in the layer of the first query head, if these are one rank's share of its heads.
    #[serde(skip)]
    pub first_query: i64,
    /// Whether the tokens of an image also attend to its later tokens, as in Gemma. Only the portable definition can do that, so it
    /// is set just for the packs that have an image.
    #[serde(skip)]
    pub sees_whole_images: bool,
    /// Whether such tokens also attend to the earlier tokens of their image that lie beyond the window.
    #[serde(skip)]
    pub window_spares_image: bool,
}

impl Heads {
    /// Returns the number of elements in one token's keys and values.
    pub fn cached_width(self) -> usize {
        (2 * self.key_value * self.head_dim) as usize
    }

    /// Returns the heads with which a layer attends over `pack`, given whether it `sees_whole_images`.
    pub fn for_pack(self, pack: &Pack, sees_whole_images: bool) -> Self {
        Self { sees_whole_images: sees_whole_images && has_images(&pack.tokens), ..self }
    }

    /// Returns the heads that this rank attends with, which are all unless it shares `pack`.
    pub(super) fn own_share(self, pack: &Pack) -> Self {
        self.narrowed(HeadShare::in_pack(self.query, self.key_value, pack))
    }

    /// Returns the most heads that one of so many ranks attends with.
    pub fn largest_share(self, context_ranks: usize) -> Self {
        self.narrowed(HeadShare::largest(self.query, self.key_value, context_ranks))
    }

    fn narrowed(self, share: HeadShare) -> Self {
        Self {
            query: share.head_count(),
            key_value: share.group_count(),
            first_query: share.heads.start,
            ..self
        }
    }

    pub fn page_kind(self) -> PageKind {
        PageKind { window: self.window, width: (self.key_value * self.head_dim) as usize }
    }

    /// Makes heads with the usual scale of `1 / sqrt(width)` and no sliding window.
    pub fn new(query: i64, key_value: i64, head_dim: i64) -> Self {
        Self {
            query,
            key_value,
            head_dim,
            scale: (head_dim as f64).sqrt().recip(),
            window: None,
            soft_cap: None,
            sinks: None,
            first_query: 0,
            sees_whole_images: false,
            window_spares_image: false,
        }
    }
}
