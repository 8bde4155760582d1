//! An interface as a set of facts, which can be compared with those that the release gave.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::project::repository;

/// Maps each part of an interface, such as a flag or a JSON key, to what is true of it.
#[derive(Default)]
pub struct Facts(BTreeMap<String, BTreeSet<String>>);

impl Facts {
    /// Records that `part` exists.
    pub fn add_part(&mut self, part: &str) {
        self.0.entry(part.into()).or_default();
    }

    /// Records that `part` exists, and that `fact` is true of it.
    pub fn add(&mut self, part: &str, fact: impl Into<String>) {
        self.0.entry(part.into()).or_default().insert(fact.into());
    }

    /// Records the path and the type of everything in `value`. A null stands for a key of any type.
    pub fn add_json(&mut self, part: &str, value: &Value) {
        match value {
            Value::Null => self.add_part(part),
            Value::Bool(_) => self.add(part, "boolean"),
            Value::Number(_) => self.add(part, "number"),
            Value::String(_) => self.add(part, "string"),
            Value::Array(items) => {
                self.add(part, "array");
                for item in items {
                    self.add_json(&format!("{part}[]"), item);
                }
            }
            Value::Object(entries) => {
                self.add(part, "object");
                for (key, entry) in entries {
                    self.add_json(&format!("{part}.{key}"), entry);
                }
            }
        }
    }

    /// Asserts that every fact in the file `name` of tests/fixtures/interface-v1 is still true.
    ///
    /// Today's facts are left in target/tmp/interface, from where a new release can take its own record.
    #[track_caller]
    pub fn assert_superset_of_release(&self, name: &str) {
        self.assert_lost_since_release(name, &[]);
    }

    /// Asserts that the facts which are no longer true are exactly `intended`, in the form `part | fact`.
    #[track_caller]
    pub fn assert_lost_since_release(&self, name: &str, intended: &[&str]) {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("interface");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(name), self.to_text()).unwrap();

        let released = fs::read_to_string(repository("tests/fixtures/interface-v1").join(name)).unwrap();
        assert!(!released.is_empty());
        let mut losses = Vec::new();
        for line in released.lines() {
            let mut cells = line.split(" | ");
            let part = cells.next().unwrap();
            match self.0.get(part) {
                None => losses.push(format!("{part} is gone")),
                Some(today) => {
                    let lost = cells.filter(|fact| !today.contains(*fact));
                    losses.extend(lost.map(|fact| format!("{part} | {fact}")));
                }
            }
        }
        assert_eq!(losses, intended, "the released interface is broken. Today's is in {}", folder.display());
    }

    /// Returns a line for each part, in the form `part | fact | fact`.
    fn to_text(&self) -> String {
        let mut text = String::new();
        for (part, facts) in &self.0 {
            text += part;
            for fact in facts {
                text += " | ";
                text += fact;
            }
            text += "\n";
        }
        text
    }
}
