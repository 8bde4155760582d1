//! Things that move, held still for a run: the commit behind each Hub revision, and the date in a template.

use std::cell::RefCell;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Whatever is looked up is recorded, so that other ranks and a later resume can find the same.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Pins(RefCell<BTreeMap<String, String>>);

impl Pins {
    pub fn get(&self, name: &str) -> Option<String> {
        self.0.borrow().get(name).cloned()
    }

    /// Each as `name: value`.
    pub fn describe(&self) -> Vec<String> {
        self.0.borrow().iter().map(|(name, value)| format!("{name}: {value}")).collect()
    }

    pub fn set(&self, name: &str, value: &str) {
        self.0.borrow_mut().insert(name.into(), value.into());
    }
}
