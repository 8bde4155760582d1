//! Values that change over time but must stay fixed for a run: the commit behind each Hub revision, and the date that
//! a chat template prints.

use std::cell::RefCell;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The pinned values, by name. Each is recorded when it is first looked up, so that other ranks and a resumed run use
/// the same value.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Pins(RefCell<BTreeMap<String, String>>);

impl Pins {
    pub fn get(&self, name: &str) -> Option<String> {
        self.0.borrow().get(name).cloned()
    }

    /// Returns a line of the form `name: value` for each pin.
    pub fn describe(&self) -> Vec<String> {
        self.0.borrow().iter().map(|(name, value)| format!("{name}: {value}")).collect()
    }

    pub fn set(&self, name: &str, value: &str) {
        self.0.borrow_mut().insert(name.into(), value.into());
    }
}
