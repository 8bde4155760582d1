//! The keys in which the recipes of several runs differ.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;

use crate::recipe::dotted;

/// These differ between runs as a matter of course, or are the plan's choice and not the user's.
const IGNORED: [&str; 3] = ["output.dir", "output.cache_dir", ".persist_budget"];

#[derive(Serialize)]
pub(super) struct KeyDifference {
    key: String,
    /// The value in each run, which is empty for a folder that has no recipe.
    values: Vec<String>,
}

/// Compares the recipes in `records`, each of which is a run's run.json. A key that names files is
/// compared by their contents, since one path can hold different rows at different times.
pub(super) fn differences(records: &[&Value]) -> Vec<KeyDifference> {
    let recipes = records.iter().map(|record| &record["recipe"]);
    let keys: Vec<_> = recipes.map(|recipe| recipe.is_object().then(|| dotted(recipe.clone()))).collect();
    let names: BTreeSet<_> = keys.iter().flatten().flat_map(|own| own.keys()).collect();
    let mut differences = Vec::new();
    for name in names.into_iter().filter(|name| !IGNORED.iter().any(|ignored| name.ends_with(ignored))) {
        let mut values: Vec<_> =
            keys.iter().map(|own| Some(text(own.as_ref()?.get(name).unwrap_or_default()))).collect();
        let fingerprints: Vec<_> =
            records.iter().map(|record| record["identity"]["fingerprints"][name].as_str()).collect();
        let contents = fingerprints.iter().zip(&values).map(|(own, value)| own.or(value.as_deref()));
        if contents.flatten().collect::<BTreeSet<_>>().len() < 2 {
            continue;
        }
        for (value, fingerprint) in values.iter_mut().zip(fingerprints) {
            if let (Some(value), Some(fingerprint)) = (value, fingerprint) {
                *value += &format!(" (contents {fingerprint:.8})");
            }
        }
        let values = values.into_iter().map(Option::unwrap_or_default).collect();
        differences.push(KeyDifference { key: name.clone(), values });
    }
    differences
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => "unset".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
