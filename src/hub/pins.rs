//! Values that change over time but must stay fixed for a run: the commit behind each Hub revision, and the date that
//! a chat template prints.

use std::cell::RefCell;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::old_runs::{OldRule, Release};

/// The pin that says by which rules a run's rows became tokens when it began. The first release wrote none.
const DATA_RULES: &str = "data rules";

/// The pinned values, by name. Each is recorded when it is first looked up, so that other ranks and a resumed run use
/// the same value.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Pins(RefCell<BTreeMap<String, String>>);

impl Pins {
    pub fn of_new_run() -> Self {
        Self::of_release(Release::Current)
    }

    /// Returns the pins of work that began under `release`.
    pub fn of_release(release: Release) -> Self {
        let pins = Self::default();
        pins.set(DATA_RULES, release.pin());
        pins
    }

    /// Returns the pins that a stored run goes on with.
    pub fn resumed(self) -> Self {
        self.0.borrow_mut().entry(DATA_RULES.into()).or_insert(Release::First.pin().into());
        self
    }

    pub fn release(&self) -> Release {
        Release::of_pin(self.get(DATA_RULES).as_deref())
    }

    pub fn keeps(&self, rule: OldRule) -> bool {
        self.release().keeps(rule)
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
