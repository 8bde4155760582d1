//! Values that change over time but must stay fixed for a run: the commit behind each Hub revision, and the date that
//! a chat template prints.

use std::cell::RefCell;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The pin that says by which rules a run's rows became tokens when it began. The first release wrote none.
const DATA_RULES: &str = "data rules";
const FIRST_DATA_RULES: &str = "1";
const LAST_DATA_RULES_OF_0_1: &str = "2";
const CURRENT_DATA_RULES: &str = "3";

/// The pinned values, by name. Each is recorded when it is first looked up, so that other ranks and a resumed run use
/// the same value.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Pins(RefCell<BTreeMap<String, String>>);

impl Pins {
    pub fn of_new_run() -> Self {
        let pins = Self::default();
        pins.set(DATA_RULES, CURRENT_DATA_RULES);
        pins
    }

    /// Returns the pins of work that version 0.1 began, and stored no pins with.
    pub fn of_version_0_1() -> Self {
        let pins = Self::default();
        pins.set(DATA_RULES, LAST_DATA_RULES_OF_0_1);
        pins
    }

    /// Returns the pins that a stored run goes on with.
    pub fn resumed(self) -> Self {
        self.0.borrow_mut().entry(DATA_RULES.into()).or_insert(FIRST_DATA_RULES.into());
        self
    }

    /// Returns whether the run began under the first release, which accepted some rows and rewards that are now refused.
    pub fn is_of_first_release(&self) -> bool {
        self.get(DATA_RULES).is_some_and(|rules| rules == FIRST_DATA_RULES)
    }

    /// Returns whether the run began before version 0.2, and so keeps the rows, the tokens and the defaults that it had.
    pub fn is_of_version_0_1(&self) -> bool {
        self.is_of_first_release()
            || self.get(DATA_RULES).is_some_and(|rules| rules == LAST_DATA_RULES_OF_0_1)
    }

    pub fn get(&self, name: &str) -> Option<String> {
        self.0.borrow().get(name).cloned()
    }

    /// Returns a line of the form `name: value` for each pin.
    pub fn describe(&self) -> Vec<String> {
        self.0
            .borrow()
            .iter()
            .filter(|(name, _)| *name != DATA_RULES)
            .map(|(name, value)| format!("{name}: {value}"))
            .collect()
    }

    pub fn set(&self, name: &str, value: &str) {
        self.0.borrow_mut().insert(name.into(), value.into());
    }
}
