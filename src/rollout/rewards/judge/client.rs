//! The requests to a judge's chat endpoint. They run side by side, are tried again if they fail, and their verdicts are cached.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::Agent;

use super::prompt::share_of_a;
use crate::activity::{Blocker, blocked_on};
use crate::error::{Error, Result};
use crate::hub::http_config;
use crate::recipe::{Recipe, RewardRule};
use crate::storage::{fingerprint, read_json, write_json};

const API_KEY: &str = "ZRL_JUDGE_API_KEY";
const CONCURRENCY: usize = 16;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A request is tried at least this often, and for at least `grpo.timeout`.
const FEWEST_ATTEMPTS: u32 = 3;
/// A reply without a verdict is asked for this many times in all.
const MOST_READINGS: u32 = 2;
const MOST_QUOTED_CHARACTERS: usize = 300;

pub(super) struct JudgeClient<'run> {
    rule: &'run RewardRule,
    agent: Agent,
    url: String,
    api_key: Option<String>,
    patience: Duration,
    cache: PathBuf,
}

struct Fault {
    cause: String,
    /// Whether the same request may succeed later.
    is_passing: bool,
    retry_after: Option<Duration>,
}

impl<'run> JudgeClient<'run> {
    pub fn new(rule: &'run RewardRule, recipe: &Recipe) -> Self {
        let base = rule
            .url
            .as_deref()
            .unwrap_or_default()
            .trim_end_matches('/')
            .trim_end_matches("/chat/completions");
        let parsed = base.parse::<ureq::http::Uri>().unwrap_or_default();
        let version = if parsed.path() == "/" { "/v1" } else { "" };
        // The key goes to the named server alone.
        let mut config = http_config().max_redirects(0).timeout_global(Some(recipe.grpo.timeout.0));
        if parsed.host().is_some_and(|host| ["localhost", "127.0.0.1", "[::1]"].contains(&host)) {
            config = config.proxy(None);
        }
        Self {
            rule,
            agent: config.build().into(),
            url: format!("{base}{version}/chat/completions"),
            api_key: std::env::var(API_KEY).ok().filter(|key| !key.is_empty()),
            patience: recipe.grpo.timeout.0,
            cache: recipe.cache_dir().join("verdicts"),
        }
    }

    pub fn failure(&self, cause: &str) -> Error {
        Error::Failure(format!("the judge at {} has failed: {cause}", self.url))
    }

    /// Returns answer A's share of the verdict on each conversation, or `None` where the judge gives none.
    pub fn verdicts(&self, conversations: &[Value]) -> Result<Vec<Option<f64>>> {
        let _waiting = blocked_on(Blocker::Unwatched);
        let bodies: Vec<_> = conversations.iter().map(|messages| self.body(messages)).collect();
        let distinct: BTreeSet<_> = bodies.iter().map(String::as_str).collect();
        let threads = self.rule.concurrency.unwrap_or(CONCURRENCY).min(distinct.len());
        let waiting = Mutex::new(Vec::from_iter(distinct));
        let work = || {
            let mut answered = Vec::new();
            while let Some(body) = waiting.lock().ok().and_then(|mut waiting| waiting.pop()) {
                // One failure ends the batch, so the other threads take no more requests.
                let give_up = |_: &Error| drop(waiting.lock().map(|mut waiting| waiting.clear()));
                answered.push((body, self.verdict(body).inspect_err(give_up)?));
            }
            Ok(answered)
        };
        let answered = std::thread::scope(|scope| {
            let started: Vec<_> =
                (0..threads).map(|_| std::thread::Builder::new().spawn_scoped(scope, work)).collect();
            let outcome = |thread: std::io::Result<std::thread::ScopedJoinHandle<_>>| {
                let joined = thread.ok().and_then(|thread| thread.join().ok());
                joined.unwrap_or_else(|| Err(self.failure("a request got no thread. Lower its concurrency")))
            };
            started.into_iter().map(outcome).collect::<Result<Vec<_>>>()
        })?;
        let by_body: BTreeMap<_, _> = answered.into_iter().flatten().collect();
        Ok(bodies.iter().map(|body| by_body.get(body.as_str()).copied().flatten()).collect())
    }

    fn body(&self, messages: &Value) -> String {
        let mut body = json!({ "temperature": 0 });
        for (name, value) in self.rule.options.iter().flatten() {
            body[name] = value.clone();
        }
        body["model"] = json!(self.rule.model);
        body["messages"] = messages.clone();
        body.to_string()
    }

    fn verdict(&self, body: &str) -> Result<Option<f64>> {
        // Two servers may have different models under one name.
        let cached = self.cache.join(fingerprint(&(&self.url, body)));
        if let Some(share) = read_json::<f64>(&cached).ok().filter(|share| (0.0..=1.0).contains(share)) {
            return Ok(Some(share));
        }
        for _ in 0..MOST_READINGS {
            if let Some(share) = share_of_a(&self.reply_with_retries(body)?) {
                // A cache that cannot be written only costs another request.
                let _ = write_json(&cached, &share);
                return Ok(Some(share));
            }
        }
        Ok(None)
    }

    fn reply_with_retries(&self, body: &str) -> Result<String> {
        let began = Instant::now();
        let mut attempts = 0;
        loop {
            let Fault { cause, is_passing, retry_after } = match self.reply(body) {
                Ok(reply) => return Ok(reply),
                Err(fault) => fault,
            };
            attempts += 1;
            if !is_passing || (attempts >= FEWEST_ATTEMPTS && began.elapsed() >= self.patience) {
                return Err(self.failure(&cause));
            }
            let pause = FIRST_PAUSE * 2_u32.pow((attempts - 1).min(8));
            std::thread::sleep(pause.max(retry_after.unwrap_or_default()).min(LONGEST_PAUSE));
        }
    }

    fn reply(&self, body: &str) -> Result<String, Fault> {
        let mut request = self.agent.post(&self.url).content_type("application/json");
        if let Some(key) = &self.api_key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        let no_reply = |error| Fault {
            is_passing: !matches!(error, ureq::Error::Http(_)),
            cause: format!("it does not respond within grpo.timeout ({error})"),
            retry_after: None,
        };
        let mut response = request.send(body).map_err(no_reply)?;
        let mut text = response.body_mut().read_to_string().map_err(no_reply)?;
        let parsed: Value = serde_json::from_str(&text).unwrap_or_default();
        let message = &parsed["choices"][0]["message"];
        let status = response.status().as_u16();
        if status == 200 && message.is_object() {
            return Ok(message["content"].as_str().unwrap_or_default().into());
        }

        text = parsed["error"]["message"].as_str().map_or(text, Into::into);
        if let Some(key) = &self.api_key {
            text = text.replace(key, "(the key)");
        }
        let quoted: String = text.chars().take(MOST_QUOTED_CHARACTERS).collect();
        let advice = if status == 401 { format!(". Set {API_KEY} to its key") } else { String::new() };
        let seconds =
            response.headers().get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
        Err(Fault {
            cause: format!("it gave status {status} and no completion, {:?}{advice}", quoted.trim()),
            is_passing: matches!(status, 408 | 429 | 500..=599),
            retry_after: seconds.map(Duration::from_secs),
        })
    }
}
