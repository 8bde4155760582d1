//! The tokens that stand for an image.
//!
//! transformers gives every image the same placeholder id, so two prompts with different images would look alike. Here a
//! placeholder holds its image's number instead, above any vocabulary. So whatever compares tokens, as a pack's trie and the
//! sampler's prefixes do, tells images apart without knowing of them. Two further bits give an image's shape.

pub(super) const IMAGE: u32 = 1 << 31;
const FIRST_OF_IMAGE: u32 = 1 << 30;
pub(super) const FIRST_OF_ROW: u32 = 1 << 29;
const NUMBER: u32 = FIRST_OF_ROW - 1;

/// Yields the `count` tokens of the image with this `number`, which lie in a grid with so many `columns`.
pub(crate) fn image_tokens(number: u32, count: usize, columns: usize) -> impl Iterator<Item = u32> {
    (0..count).map(move |index| match index {
        0 => IMAGE | FIRST_OF_IMAGE | number,
        _ if index.is_multiple_of(columns) => IMAGE | FIRST_OF_ROW | number,
        _ => IMAGE | number,
    })
}

/// Returns the number of the image that a token stands for, or `None` if it is text.
pub(crate) fn image_number(token: u32) -> Option<u32> {
    (token >= IMAGE).then_some(token & NUMBER)
}

pub(crate) fn begins_image(token: u32) -> bool {
    token >= IMAGE | FIRST_OF_IMAGE
}

pub(crate) fn has_images(tokens: &[u32]) -> bool {
    // Without an early exit the loop is vectorised, and most sequences have no image.
    tokens.iter().fold(0, |bits, token| bits | token) >= IMAGE
}

/// Returns the token as it is if it is text, and otherwise with `change` applied to its image's number.
pub(crate) fn renumbered(token: u32, change: impl FnOnce(u32) -> u32) -> u32 {
    image_number(token).map_or(token, |number| token & !NUMBER | change(number))
}

/// Returns the token as it is if it is text, and otherwise `placeholder`.
pub(crate) fn text_or(token: u32, placeholder: u32) -> u32 {
    if token >= IMAGE { placeholder } else { token }
}
