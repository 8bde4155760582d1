//! Remembers the reward programs, functions and judges that the user's own recipes have named.
//!
//! `zrl eval` and `zrl compare` take these from a run's run.json, and a run's folder may have come from anyone. So they run only
//! what the user has run before. The records are in the user's own cache folder, since run.json also chooses `output.cache_dir`.

use std::path::PathBuf;

use serde_json::json;

use crate::recipe::{GrpoSettings, RewardRule};
use crate::storage::{default_cache_dir, fingerprint, read_string, write_text};

/// A program or a function that zrl would run, or a server to which it would send data and a key.
pub(crate) struct NamedCode {
    pub key: &'static str,
    /// The command, the function's name or the URL, as JSON.
    pub text: String,
}

impl NamedCode {
    pub fn all_in(settings: &GrpoSettings) -> Vec<Self> {
        let of_reward = |rule: &RewardRule| [json!(rule.command), json!(rule.function), json!(rule.url)];
        let rewards = settings.rewards.iter().flat_map(of_reward).map(|value| ("grpo.rewards", value));
        let tools = settings.tools.iter().map(|tool| ("grpo.tools", json!(tool)));
        let all = rewards.chain(tools).chain([("grpo.environment", json!(settings.environment))]);
        let set = all.filter(|(_, value)| !value.is_null());
        set.map(|(key, value)| Self { key, text: value.to_string() }).collect()
    }

    pub fn is_trusted(&self) -> bool {
        // The hash in the name is not cryptographic, so the whole text must match.
        read_string(&self.record()).is_ok_and(|text| text == self.text)
    }

    pub fn trust(&self) {
        if !self.is_trusted() {
            // Without the record, a later command only asks for a flag.
            let _ = write_text(&self.record(), &self.text);
        }
    }

    fn record(&self) -> PathBuf {
        default_cache_dir().join("trusted").join(fingerprint(&self.text))
    }
}
