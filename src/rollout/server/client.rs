//! The HTTP calls to a vLLM server. A call that fails is made again, once the server has the current weights again.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use ureq::Agent;

use super::protocol::{CompletionReply, CompletionRequest};
use crate::activity::{Activity, Blocker, blocked_on};
use crate::error::{Error, Result};
use crate::hub::http_config;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// A completion may take this long for each of its tokens, beside `train.timeout`.
const TIME_FOR_A_TOKEN: Duration = Duration::from_millis(200);
/// The removal of an adapter only tidies up, so it is not worth a long wait.
const TIME_TO_UNLOAD: Duration = Duration::from_secs(5);
const MOST_REPLY_BYTES: u64 = 1 << 30;
const MOST_QUOTED_CHARACTERS: usize = 400;

const LOAD_ADAPTER: &str = "/v1/load_lora_adapter";
const LOAD_WEIGHTS: &str = "/collective_rpc";
const RESET_CACHE: &str = "/reset_prefix_cache?reset_running_requests=true";
const LABEL_WEIGHTS: &str = "/update_weight_version";

/// One version of the policy, in a folder that the server can read.
#[derive(Clone)]
pub(super) struct ExportedWeights {
    /// This name is unique to the run and the version.
    pub name: String,
    pub folder: String,
    /// Whether the server holds these weights under `name`, beside its own. Otherwise they replace its own.
    pub is_named: bool,
    /// Whether the adapter has updates for experts, which PEFT stores in one tensor for each layer.
    pub adapts_experts: bool,
}

#[derive(Deserialize)]
struct ModelList {
    data: Vec<ServedModel>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ServedModel {
    pub id: String,
    #[serde(default)]
    owned_by: String,
}

impl ServedModel {
    /// Returns whether the server is `zrl serve`, which takes any export by name and can sample exactly as the ranks do.
    pub fn is_on_zrl(&self) -> bool {
        self.owned_by == "zrl"
    }
}

enum Fault {
    /// The server is down or busy, or has been restarted and lost the weights.
    Passing(String),
    /// The same call would fail again.
    Lasting(String),
}

pub(super) struct Client {
    agent: Agent,
    url: String,
    api_key: Option<String>,
    /// How long a call may take, and for how long one that fails is tried again.
    patience: Duration,
    /// Whether a call has failed since the server last loaded the weights.
    may_have_restarted: Mutex<bool>,
    /// Whether any load has succeeded, after which one that fails points to a dying server and not to its settings.
    has_loaded: AtomicBool,
    activity: Option<Activity>,
}

impl Client {
    pub fn new(url: &str, patience: Duration) -> Self {
        // Prompts and the key go to the named server alone. A connection is not kept, since one that the server had closed would
        // look like a restart.
        let config = http_config().proxy(None).max_redirects(0).max_idle_connections(0);
        Self {
            agent: config.build().into(),
            url: url.trim_end_matches('/').trim_end_matches("/v1").into(),
            api_key: std::env::var("VLLM_API_KEY").ok().filter(|key| !key.is_empty()),
            patience,
            may_have_restarted: Mutex::new(false),
            has_loaded: AtomicBool::new(false),
            activity: Activity::current(),
        }
    }

    /// Returns an error that names the server.
    pub fn failure(&self, cause: &str) -> Error {
        Error::Failure(format!("generation.server at {} has failed: {cause}", self.url))
    }

    /// Returns the server's base model. It waits for a server that is still starting.
    pub fn base_model(&self, gives_up: &dyn Fn() -> bool) -> Result<ServedModel> {
        let list: ModelList = self.with_retries(gives_up, || self.call("/v1/models", None, self.patience))?;
        list.data.into_iter().next().ok_or_else(|| self.failure("it has no model"))
    }

    pub fn load(&self, weights: &ExportedWeights, gives_up: &dyn Fn() -> bool) -> Result<()> {
        self.with_retries(gives_up, || self.load_once(weights))?;
        self.set_may_have_restarted(false);
        Ok(())
    }

    /// Records that the server has loaded weights, on any rank's request.
    pub fn note_load(&self) {
        self.has_loaded.store(true, Ordering::Relaxed);
    }

    /// Frees the server's copy of an adapter, if the server answers.
    pub fn unload(&self, weights: &ExportedWeights) {
        if weights.is_named {
            let _ = self.send(
                "/v1/unload_lora_adapter",
                Some(json!({ "lora_name": weights.name })),
                TIME_TO_UNLOAD,
            );
        }
    }

    pub fn complete(
        &self,
        request: &CompletionRequest,
        base_model: &ServedModel,
        weights: &ExportedWeights,
        gives_up: &dyn Fn() -> bool,
    ) -> Result<CompletionReply> {
        let model = if weights.is_named { &weights.name } else { &base_model.id };
        let time_limit = self.patience.saturating_add(TIME_FOR_A_TOKEN * request.max_tokens as u32);
        self.with_retries(gives_up, || {
            self.restore_if_needed(weights)?;
            let (route, body) =
                if base_model.is_on_zrl() { request.for_zrl(model) } else { request.for_vllm(model) };
            let reply: CompletionReply = self.call(route, Some(body), time_limit)?;
            if reply.was_aborted() {
                return Err(Fault::Passing("it aborted a request".into()));
            }
            // An adapter is asked for by its name, but whole weights can change between two requests unnoticed.
            if !weights.is_named && !reply.is_from(&weights.name) {
                return Err(Fault::Passing(
                    "it does not have this run's weights, as after a restart or another run's update".into(),
                ));
            }
            Ok(reply)
        })
    }

    /// A restarted server has the weights that it was started with. The lock holds back all other requests until it has ours.
    fn restore_if_needed(&self, weights: &ExportedWeights) -> Result<(), Fault> {
        let mut may_have_restarted = self.may_have_restarted.lock().unwrap_or_else(PoisonError::into_inner);
        if *may_have_restarted {
            // A frozen server fails this short call soon, where the load would keep every waiting thread for its whole limit.
            self.send("/v1/models", None, LONGEST_PAUSE)?;
            self.load_once(weights)?;
            *may_have_restarted = false;
        }
        Ok(())
    }

    /// Returns the value before.
    fn set_may_have_restarted(&self, value: bool) -> bool {
        std::mem::replace(&mut self.may_have_restarted.lock().unwrap_or_else(PoisonError::into_inner), value)
    }

    fn load_once(&self, weights: &ExportedWeights) -> Result<(), Fault> {
        let ExportedWeights { name, folder, is_named, adapts_experts } = weights;
        let post = |route, body| self.send(route, Some(body), self.patience).map(drop);
        if *is_named {
            // Another rank, or a call whose reply was lost, may have loaded this version already.
            let body = json!({ "lora_name": name, "lora_path": folder, "load_inplace": true, "is_3d_lora_weight": adapts_experts });
            post(LOAD_ADAPTER, body)?;
        } else {
            // The old label goes first, so that no reply from the new weights carries it.
            post(LABEL_WEIGHTS, json!({ "new_version": "loading" }))?;
            post(LOAD_WEIGHTS, json!({ "method": "reload_weights", "kwargs": { "weights_path": folder } }))?;
            // The server would otherwise reuse keys and values that the old weights have computed.
            let reset: Value = self.call(RESET_CACHE, Some(json!({})), self.patience)?;
            if reset["success"] != true {
                return Err(Fault::Passing("it could not empty its prefix cache".into()));
            }
            post(LABEL_WEIGHTS, json!({ "new_version": name }))?;
        }
        Ok(())
    }

    fn with_retries<T>(
        &self,
        gives_up: &dyn Fn() -> bool,
        attempt: impl Fn() -> Result<T, Fault>,
    ) -> Result<T> {
        let _waiting = blocked_on(Blocker::Unwatched);
        let mut first_failure = None;
        let mut pause = FIRST_PAUSE;
        loop {
            let cause = match attempt() {
                Ok(value) => return Ok(value),
                Err(Fault::Lasting(cause)) => return Err(self.failure(&cause)),
                Err(Fault::Passing(cause)) => cause,
            };
            if gives_up() || first_failure.get_or_insert_with(Instant::now).elapsed() >= self.patience {
                return Err(self.failure(&cause));
            }
            let is_news = !self.set_may_have_restarted(true);
            if is_news && let Some(activity) = &self.activity {
                let patience = humantime::format_duration(self.patience);
                activity.notify(&format!("{}. Trying again for up to {patience}", self.failure(&cause)));
            }
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    fn call<T: DeserializeOwned>(
        &self,
        route: &str,
        body: Option<Value>,
        time_limit: Duration,
    ) -> Result<T, Fault> {
        serde_json::from_slice(&self.send(route, body, time_limit)?)
            .map_err(|error| Fault::Lasting(format!("its reply to {route} is not vLLM's: {error}")))
    }

    /// Makes a POST if there is a `body`, and otherwise a GET.
    fn send(&self, route: &str, body: Option<Value>, time_limit: Duration) -> Result<Vec<u8>, Fault> {
        let mut request = ureq::http::Request::builder()
            .method(if body.is_some() { "POST" } else { "GET" })
            .uri(format!("{}{route}", self.url))
            .header("content-type", "application/json");
        if let Some(key) = &self.api_key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        let request = request
            .body(body.map(|body| body.to_string()).unwrap_or_default())
            .map_err(|error| Fault::Lasting(format!("its URL or VLLM_API_KEY is malformed: {error}")))?;
        let request = self.agent.configure_request(request).timeout_global(Some(time_limit)).build();

        let no_reply = |error| Fault::Passing(format!("it does not respond ({error})"));
        let mut response = self.agent.run(request).map_err(no_reply)?;
        let reply =
            response.body_mut().with_config().limit(MOST_REPLY_BYTES).read_to_vec().map_err(no_reply)?;
        if response.status().is_success() {
            return Ok(reply);
        }
        Err(self.fault_of(route, response.status().as_u16(), &reply))
    }

    fn fault_of(&self, route: &str, status: u16, reply: &[u8]) -> Fault {
        let parsed: Value = serde_json::from_slice(reply).unwrap_or_default();
        let message = parsed["error"]["message"].as_str();
        let mut text = message.map_or_else(|| String::from_utf8_lossy(reply).into_owned(), str::to_owned);
        if let Some(key) = &self.api_key {
            text = text.replace(key, "(the key)");
        }
        let quoted: String = text.chars().take(MOST_QUOTED_CHARACTERS).collect();
        let cause = format!("{route} gave status {status}, {:?}", quoted.trim());

        let is_first_load =
            [LOAD_ADAPTER, LOAD_WEIGHTS].contains(&route) && !self.has_loaded.load(Ordering::Relaxed);
        // vLLM's own errors have a message, and the reply for a route that it lacks has none.
        let advice = match (status, route, message) {
            (404, LOAD_ADAPTER, None) => "Start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
            (404, LOAD_WEIGHTS | LABEL_WEIGHTS, None) => "Start it with VLLM_SERVER_DEV_MODE=1",
            (403, "/inference/v1/generate", _) => {
                "For top_k, top_p and min_p, start it with --enable-scale-out --return-sampling-mask"
            }
            (400, _, Some(message)) if message.contains("requires top_k > 0") => {
                "For this run, start it without --return-sampling-mask"
            }
            (401, ..) => "Set VLLM_API_KEY to its key",
            (404 | 500, ..) if is_first_load => {
                "It must be able to read output.dir at the same path, and to load this model"
            }
            (404, _, Some(_)) | (408 | 429 | 500..=599, ..) => return Fault::Passing(cause),
            _ => return Fault::Lasting(cause),
        };
        Fault::Lasting(format!("{cause}. {advice}"))
    }
}

/// A server that has been given one version of the policy.
pub(super) struct LoadedServer {
    pub client: Arc<Client>,
    pub base_model: ServedModel,
    pub weights: ExportedWeights,
    pub vocabulary: usize,
}
