//! A flat view of settings, in which each value has a dotted name such as `optimizer.lr`.

use std::collections::BTreeMap;

use serde_json::Value;

/// Settings by their dotted names.
pub(crate) type Keys = BTreeMap<String, Value>;

/// Flattens nested objects into their leaves.
pub(crate) fn dotted(sections: Value) -> Keys {
    let mut keys = Keys::new();
    add_leaves(String::new(), sections, &mut keys);
    keys
}

fn add_leaves(name: String, value: Value, keys: &mut Keys) {
    let Value::Object(section) = value else {
        keys.insert(name, value);
        return;
    };
    let prefix = if name.is_empty() { name } else { name + "." };
    for (key, value) in section {
        add_leaves(format!("{prefix}{key}"), value, keys);
    }
}
