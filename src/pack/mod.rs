//! Packs: the tokens that one rank computes on in one pass.
//!
//! A `Pack` (trie.rs) lays sequences end to end with no padding, and stores every common prefix once. `PackSize` and `PackBound`
//! (size.rs) measure it for the planner. During generation a pack also says how it uses the KV cache (cache_access.rs), and
//! generation.rs builds the packs of a prefill and of a decoding step. pages.rs and slots.rs track which pages of that cache each
//! sequence holds. Sampled tokens may bring their `SamplingMasks`, and image_tokens.rs defines the tokens that stand for an image.
//! split.rs divides a pack among the ranks that share it.
//!
//! Before a pass begins, its stages' indices go to the device as one `PreparedPack` (prepared.rs).

mod cache_access;
mod generation;
mod image_tokens;
mod images;
mod pages;
mod prepared;
mod sampling_masks;
mod size;
mod slots;
mod split;
mod trie;

pub(crate) use cache_access::{CacheAccess, Decode, PageTables, Prefill, PrefillRows, of_kind};
pub(crate) use generation::{DecodingShape, PrefilledSequence};
pub(crate) use image_tokens::{begins_image, has_images, image_number, image_tokens, renumbered, text_or};
pub(crate) use images::PackedImage;
pub(crate) use pages::{CacheSize, CachedSequence, PAGE_TOKENS, PageAllocator, PageKind};
pub(crate) use prepared::{PreparedPack, Upload, index_tensor};
pub(crate) use sampling_masks::SamplingMasks;
pub(crate) use size::{PackBound, PackSize};
pub(crate) use slots::SlotCopies;
pub(crate) use split::{even_part, even_part_of};
pub use trie::Pack;
pub(crate) use trie::{Divergence, HeadOutput, PackLayout, PackSplit, Segment, Target};
