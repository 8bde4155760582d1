//! Compares and prints the names of columns.

/// Returns `name` in lower case, without spaces or punctuation.
pub(super) fn simplify(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Formats column names for a message, and shortens long names and long lists.
pub(super) fn quoted(names: &[String]) -> String {
    let short = |name: &String| format!("`{}`", name.chars().take(40).collect::<String>());
    let more = if names.len() > 30 { ", ..." } else { "" };
    names.iter().take(30).map(short).collect::<Vec<_>>().join(", ") + more
}
