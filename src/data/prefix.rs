//! Measures the prefix that two sequences share, which is computed or rendered only once.

/// Returns the number of leading items that are equal in both sequences.
pub(crate) fn common_prefix_len<T: PartialEq>(
    one: impl IntoIterator<Item = T>,
    other: impl IntoIterator<Item = T>,
) -> usize {
    one.into_iter().zip(other).take_while(|(one, other)| one == other).count()
}

/// Returns the length in bytes of the texts' common prefix, which ends at a character boundary.
pub(super) fn shared_len(one: &str, other: &str) -> usize {
    one.floor_char_boundary(common_prefix_len(one.bytes(), other.bytes()))
}
