//! Reads a list or a dict that a cell may hold as text.

use serde_json::Value;

use crate::data::python_repr::parse_repr;

/// Reads a cell that must be a list or a dict, which may be written as JSON or as Python's repr. A blank cell is
/// null.
pub(crate) fn parse_structured(value: &Value) -> Result<Value, String> {
    match value.as_str().map(str::trim) {
        Some("") => Ok(Value::Null),
        Some(text) => serde_json::from_str(text).or_else(|_| parse_repr(text)),
        None => Ok(value.clone()),
    }
}

/// Returns the value of the first of `keys` that is not null.
pub(in crate::data::rows) fn first_of<'json>(object: &'json Value, keys: &[&str]) -> Option<&'json Value> {
    keys.iter().find_map(|key| object.get(key).filter(|value| !value.is_null()))
}

/// Returns the items of a list, or else the value itself as the only item.
pub(in crate::data::rows) fn items_of(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}
