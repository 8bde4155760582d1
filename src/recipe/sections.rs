//! The sections that every objective shares, with each key's default.

use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::section::{Effect, Section, section};
use super::values::flexible::*;
use super::values::python_name::PythonName;
use super::values::sources::{Files, HeldOut};
use super::values::words::*;
use super::{Keys, Patterns, dotted};

pub(crate) const PERSIST_BELOW: usize = 100_000;

section!(ModelSettings {
    /// The model: a Hub id, a folder, another run's output folder, or one of its checkpoints. It is TRL's
    /// `model_name_or_path`. Weights must be safetensors.
    path: String = String::new() => Path,
    /// The branch, tag or commit of a model on the Hub. A run resolves it to a commit when it begins, and resumes with
    /// that commit.
    revision: Option<String> = None => Model,
    /// The tokenizer's Hub id or folder. By default it is that of `adapter` if the adapter has one, and otherwise the
    /// model's.
    tokenizer: Option<String> = None => Path,
    /// A PEFT adapter to start from, as a Hub id or a folder. Training continues with its rank, alpha, layers,
    /// tokenizer and chat template, so the `lora` section may be left out.
    adapter: Option<String> = None => Path,
    /// Tokens to add to the tokenizer. The embedding matrix and the LM head get a row for each, which starts as the
    /// mean row. A token written as `<|name|>` is special, so decoded completions leave it out.
    add_tokens: Vec<String> = Vec::new() => Result,
    /// Whether the weights are `pretrained`, or `random` from `train.seed`. Random weights need only config.json and a
    /// tokenizer, which suits a test of speed or memory.
    init: Init = Init::Pretrained => Result,
    /// With `nf4`, the frozen linear layers and experts are stored in four bits, as in QLoRA (Dettmers et al., 2023).
    /// They then take 28% of their size in bf16. Training such a model needs a `lora` section.
    quantize: Quantize = Quantize::None => Result,
    /// How the model is spread over the ranks. `full` gives each rank one shard, as ZeRO-3 and FSDP do. `replicated`
    /// gives each rank all of it, as DDP does, which needs more memory and no all-gathers.
    sharding: Sharding = Sharding::Full => Execution,
    /// The number of ranks that share one copy of the model, or `"node"` for those of one machine. The copies are
    /// replicas, as in FSDP's hybrid sharding, so only gradients cross between machines. `"auto"` shards over all ranks,
    /// unless whole machines have room for a copy and that is faster.
    shard_ranks: Auto<ShardRanks> = Auto(None) => Execution,
    /// The number of ranks among which a mixture's experts are divided, which is expert parallelism. Each of them owns
    /// whole experts, and tokens travel to those in place of the weights. With 1, experts are all-gathered like all else.
    /// `"auto"` takes whichever is faster, and is 1 for a replicated model. A model without experts ignores this key.
    expert_ranks: Auto<usize> = Auto(None) => Execution,
    /// Where the model's shards are kept between uses: on the device (`none`), in host memory (`cpu`), or in files
    /// under `output.offload_dir` (`disk`). Each pass then copies them to the device again.
    offload: Offload = Offload::None => Execution,
    /// Parameters of at most this many elements, such as norms and biases, stay all-gathered on every rank. It is
    /// DeepSpeed's `stage3_param_persistence_threshold`.
    persist_below: usize = PERSIST_BELOW => Execution,
    /// Whole layers stay all-gathered too, up to this total size, such as `"2GiB"`. That saves their all-gathers in
    /// later passes. `"auto"` takes as much as fits, and also delays the reduction of gradients until a step's last
    /// pass if there is room.
    persist_budget: Auto<Bytes> = Auto(None) => Execution,
});

section!(ReferenceSettings {
    /// The reference model, which DPO, KTO and GRPO's KL term compare the policy with. By default it is the model that
    /// the policy starts from.
    path: Option<String> = None => Path,
    /// As `model.revision`, for the reference.
    revision: Option<String> = None => Model,
    /// As `model.tokenizer`, for the reference. Its vocabulary must be the policy's.
    tokenizer: Option<String> = None => Path,
    /// The reference's adapter. By default the reference is the policy as it starts, with `model.adapter`. An empty
    /// name gives the bare base.
    adapter: Option<String> = None => Path,
    /// As `model.init`, for the reference.
    init: Option<Init> = None => Model,
    /// As `model.quantize`, for the reference.
    quantize: Option<Quantize> = None => Model,
    /// As `model.sharding`, for the reference.
    sharding: Option<Sharding> = None => Execution,
    /// As `model.shard_ranks`, for the reference.
    shard_ranks: Option<Auto<ShardRanks>> = None => Execution,
    /// As `model.expert_ranks`, for the reference.
    expert_ranks: Option<Auto<usize>> = None => Execution,
    /// As `model.offload`, for the reference.
    offload: Option<Offload> = None => Execution,
    /// As `model.persist_below`, for the reference.
    persist_below: Option<usize> = None => Execution,
    /// As `model.persist_budget`, for the reference.
    persist_budget: Option<Auto<Bytes>> = None => Execution,
    /// Whether the reference's log-probs are kept in `output.cache_dir` for later epochs and runs, like TRL's
    /// `precompute_ref_log_probs`. Once all that a run needs is cached, the reference takes no memory.
    cache: bool = true => Execution,
    /// The number of steps after which the reference's weights move towards the policy's, as in TR-DPO (Gorbatovski et
    /// al., 2024). It is TRL's `ref_model_sync_steps`. Such a reference has no cache, and is saved in checkpoints.
    sync_every: Option<u64> = None => Result,
    /// The policy's share in the reference's new weights at each sync, from 0 to 1. It is TRL's
    /// `ref_model_mixup_alpha`.
    sync_alpha: f64 = 0.6 => Result,
});

// A key that is unset takes its value from `model.adapter`, or else has its default.
section!(LoraSettings {
    /// The rank of the LoRA matrices (Hu et al., 2021), which is PEFT's `r`. The default is 16, and usual values are 8
    /// to 64.
    rank: Option<usize> = None => Model,
    /// The update is scaled by `alpha / rank`. It is PEFT's `lora_alpha`. The default is 32, and twice the rank is a
    /// usual choice.
    alpha: Option<f64> = None => Model,
    /// The dropout on the adapter's input, which is 0 by default. Only `zrl sft` applies it. As in PEFT, an adapter on
    /// experts or routers can have none.
    dropout: Option<f64> = None => Model,
    /// The linear layers that get an adapter, as patterns such as `["q_proj", "v_proj"]`, or `"all-linear"`. It is
    /// PEFT's `target_modules`, and as there it also chooses the experts and routers of some families, unless
    /// `lora.target_parameters` is set. The default is every linear layer of the blocks, and no expert.
    targets: Option<Patterns> = None => Model,
    /// Patterns of the experts' tensors and the routers that get an adapter, such as `"experts"` or `"gate.weight"`.
    /// Each expert gets an update of its own. An empty list leaves them all frozen.
    target_parameters: Option<Patterns> = None => Model,
    /// Whether to scale by `alpha / sqrt(rank)` instead, as rank-stabilised LoRA does (Kalajdzievski, 2023). It is
    /// PEFT's `use_rslora`, and is off by default.
    rslora: Option<bool> = None => Model,
    /// The tokens, as text or ids, whose rows of the embedding matrix and the LM head are trained too. It is PEFT's
    /// `trainable_token_indices`. The default, `"auto"`, takes new tokens and those in the data that the model was
    /// never trained on, such as a base model's chat markers.
    train_tokens: Option<Auto<Vec<TokenName>>> = None => Model,
    /// Modules that are trained in full and saved with the adapter, such as `["lm_head"]`. As in PEFT, a saved LM head
    /// is no longer tied to the embedding matrix.
    modules_to_save: Option<Vec<String>> = None => Model,
});

impl LoraSettings {
    pub const RANK: usize = 16;
    pub const ALPHA: f64 = 32.0;
    pub const ALL_LINEAR: &str = "all-linear";

    /// Returns the section's keys, with the default for each that is unset.
    pub fn resolved(&self) -> Keys {
        dotted(json!({ "lora": {
            "rank": self.rank.unwrap_or(Self::RANK),
            "alpha": self.alpha.unwrap_or(Self::ALPHA),
            "dropout": self.dropout.unwrap_or_default(),
            "targets": self.targets.as_ref().map_or(json!(Self::ALL_LINEAR), |targets| json!(targets)),
            "rslora": self.rslora.unwrap_or_default(),
        }}))
    }
}

section!(DataSettings {
    /// The training data: a file, a glob, a folder, a Hub data set, or a list of those. A table such as `{ path =
    /// "a.csv", weight = 2, limit = 1000 }` repeats a source's rows, or takes only its first ones.
    train: Files = Files::default() => Path,
    /// The held-out data, written as `data.train` is. A table of named sets reports each by its name. A fraction such
    /// as 0.1 holds out that share of `data.train`, with no prompt on both sides.
    eval: Option<HeldOut> = None => Result,
    /// Whether held-out rows stay although their prompt is also trained on. By default they are left out and counted,
    /// since they would flatter the metrics.
    keep_eval_overlap: bool = false => Result,
    /// The subset of a Hub data set, which `datasets` calls its configuration. It is TRL's `dataset_config`.
    subset: Option<String> = None => Model,
    /// The split of a data set to train on. The default is `"train"`.
    split: Option<String> = None => Model,
    /// The split of a data set to hold out. It is a split of `data.eval`, or of `data.train` if that key is unset.
    eval_split: Option<String> = None => Model,
    /// The encoding of text files, such as `"windows-1250"` or `"shift_jis"`. A byte order mark overrides it. No
    /// encoding is guessed, so a row with other bytes is an error.
    encoding: String = "utf-8".into() => Model,
    /// The chat template. `"auto"` is the model's own, and `"chat"` is the same even around a prompt that has chat
    /// markup already. `"none"` uses none. `"chatml"`, `"llama3"` and `"plain"` come with zrl, for base models. It may
    /// also name another model or a .jinja file, or be Jinja source. The export carries the template that was trained
    /// with.
    template: String = "auto".into() => Path,
    /// Whether a prompt of plain text goes through the chat template, as a user's message. In TRL it does not, so set
    /// this to false for TRL's tokens on such rows.
    wrap_plain_prompts: bool = true => Result,
    /// Whether SFT trains only on a conversation's assistant turns. The template needs no `{% generation %}` marks for
    /// that. With false, every token counts, as in TRL by default.
    assistant_only_loss: bool = true => Result,
    /// Variables for the chat template, such as `{ enable_thinking = false }`. A row's own `chat_template_kwargs`
    /// column wins. Sample with the same variables that you train with.
    chat_template_kwargs: Option<serde_json::Map<String, serde_json::Value>> = None => Result,
    /// Settings for the model's image processor, such as `{ do_image_splitting = false }` or `{ max_pixels = 262144 }`. They decide
    /// how many tokens an image becomes, and the exported model keeps them.
    processor_kwargs: Option<serde_json::Map<String, serde_json::Value>> = None => Result,
    /// For translation, the keys of the source and of the target in a `translation` column, such as `["en", "de"]`.
    languages: Option<[String; 2]> = None => Result,
    /// The system prompt of every row that has none. Rows with their own keep it.
    system_prompt: String = String::new() => Result,
    /// Text that is put before every plain-text prompt, such as T5's `"translate English to German: "`.
    source_prefix: String = String::new() => Result,
    /// The most tokens in a prompt and one completion together. With `"auto"` no row is truncated, and one beyond the
    /// model's context is dropped and counted. With a number, a conversation loses its oldest turns first, and never
    /// its system prompt or tools. For GRPO it must exceed `generation.max_tokens`.
    max_length: Auto<usize> = Auto(None) => Result,
    /// What happens to a row that is longer than `data.max_length`: `cut` truncates it, and `drop` leaves it out.
    /// `split` keeps all of a plain text, in windows of that length.
    overlong: Overlong = Overlong::Cut => Result,
    /// The fewest tokens of a prompt that truncation leaves. The default is a quarter of `data.max_length`. Setting it
    /// also lets a conversation's completions lose their ends, where the row would otherwise be dropped.
    min_prompt_length: Option<usize> = None => Result,
    /// Whether malformed rows are left out and counted. By default the first one is an error that gives its line.
    skip_bad_rows: bool = false => Result,
    /// Whether the rows come in a new order in each epoch, which follows from `train.seed`. With false they come in the
    /// order of the files.
    shuffle: bool = true => Result,
    /// The column that has each role, where its name does not say, as in `{ prompt = "ask", chosen = "good", rejected =
    /// "bad" }`. For `input`, `label` and `margin`, an empty name says that no column has that role.
    columns: Columns = Columns::default() => Result,
});

impl DataSettings {
    /// Returns whether `data.template` is Jinja source, and not the name of a template.
    pub fn has_inline_template(&self) -> bool {
        self.template.contains("{{")
    }
}

section!(Columns {
    /// The column of prompts, as text or messages.
    prompt: Option<String> = None => Result,
    /// The column of a pair's preferred completion.
    chosen: Option<String> = None => Result,
    /// The column of a pair's other completion.
    rejected: Option<String> = None => Result,
    /// The column of single completions.
    completion: Option<String> = None => Result,
    /// The column of whole conversations.
    messages: Option<String> = None => Result,
    /// The column of plain text, all of which is trained on.
    text: Option<String> = None => Result,
    /// The column of system prompts.
    system: Option<String> = None => Result,
    /// The column of text that follows the prompt, as in Alpaca.
    input: Option<String> = None => Result,
    /// The column of the tools' schemas.
    tools: Option<String> = None => Result,
    /// The column of each row's image, or of its list of images. The default is one called `images` or `image`.
    images: Option<String> = None => Result,
    /// The column that says whether a completion is good, for KTO.
    label: Option<String> = None => Result,
    /// The column that says by how much a reward model should prefer the chosen completion.
    margin: Option<String> = None => Result,
    /// The column of the first completion of a pair that has a winner.
    response_a: Option<String> = None => Result,
    /// The column of the second completion of such a pair.
    response_b: Option<String> = None => Result,
    /// The column that names the better of those two.
    winner: Option<String> = None => Result,
});

section!(TrainSettings {
    /// The number of rows in an optimizer step, over all ranks. It is TRL's `per_device_train_batch_size` times
    /// `gradient_accumulation_steps` times the number of ranks. In GRPO it counts prompts, and not samples.
    batch_size: usize = 8 => Result,
    /// The most tokens in a micro-batch, which is packed with no padding. A longer row gets a micro-batch of its own.
    /// The value changes only speed and memory, and `"auto"` takes the fastest that fits.
    micro_tokens: Auto<usize> = Auto(None) => Execution,
    /// The number of times that the data is gone through, which may be a fraction. It is TRL's `num_train_epochs`.
    epochs: f64 = 1.0 => Result,
    /// The number of steps to train for. If it is set, `train.epochs` is ignored, and the data repeats as often as
    /// needed.
    max_steps: Option<u64> = None => Result,
    /// The kind of device to compute on. `auto` takes GPUs if there are any.
    device: DeviceChoice = DeviceChoice::Auto => Execution,
    /// The precision of weights and activations in a pass. `auto` is bf16 where the device is fast at it, and otherwise
    /// fp32. Master weights, gradient sums and optimizer state are always fp32.
    precision: Precision = Precision::Auto => Result,
    /// With `fp8`, the dense linear layers compute their outputs and their inputs' gradients in 8-bit floats, in the policy and
    /// in every frozen model. It needs a GPU of compute capability 8.9 or later. It changes results, so it is never chosen for you.
    matmul_precision: MatmulPrecision = MatmulPrecision::Bf16 => Result,
    /// The kernels that a GPU computes with. `auto` uses each of zrl's fused kernels that passes its check at the
    /// start. With `libtorch`, none of them is compiled or run.
    kernels: KernelChoice = KernelChoice::Auto => Execution,
    /// The dtype in which gradients are summed over ranks. `bf16` halves that traffic, and rounds the sums. The sum
    /// over a step's micro-batches is always in fp32.
    reduce_dtype: ReduceDtype = ReduceDtype::Fp32 => Result,
    /// Whether to use gradient checkpointing, which frees activations and recomputes them in the backward pass.
    /// `"auto"` applies it to only as many layers as pays.
    recompute: Auto<bool> = Auto(None) => Execution,
    /// The memory that a rank may use on its device, such as `"20GiB"`. The plan keeps within it. The default is all
    /// that is free.
    memory: Option<Bytes> = None => Execution,
    /// A file with the output of `zrl doctor --json`. The plan then uses this machine's measured speeds in place of a
    /// data sheet's.
    rates: Option<PathBuf> = None => Path,
    /// Where the inputs of checkpointed layers wait for the backward pass: on the device (`none`), in host memory
    /// (`cpu`) or in files (`disk`). It lets longer rows fit. `"auto"` offloads them only if the run would not fit otherwise.
    offload_activations: Auto<Offload> = Auto(None) => Execution,
    /// The number of ranks that share each pack, which is context parallelism as in DeepSpeed-Ulysses. Each holds an equal
    /// part of the activations. `"auto"` is 1, unless a row needs more memory than one rank has.
    context_ranks: Auto<usize> = Auto(None) => Execution,
    /// The most tokens that a checkpointed layer's norms and MLP compute at once. A longer pack passes through them in
    /// tiles, which saves memory. `"auto"` is 8192 on a GPU and 4096 on a CPU, or the micro-batch size if that is more.
    tile_tokens: Auto<usize> = Auto(None) => Execution,
    /// Patterns of parameters that are not trained, such as `["lm_head", "*norm"]`. They take no gradient or optimizer
    /// state, and checkpoints leave them out.
    freeze: Patterns = Patterns::default() => Result,
    /// The number of last layers that are trained. All before them is frozen, and the backward pass stops there. With
    /// LoRA, only those layers get adapters.
    last_layers: Option<usize> = None => Result,
    /// Whether the model's and the adapter's dropout apply. Only `zrl sft` uses any, since dropout would add noise to
    /// the difference between two models' log-probs.
    dropout: bool = true => Result,
    /// The weight of the load-balancing loss of a mixture of experts. TRL takes `router_aux_loss_coef` from the model's
    /// config, where 0.001 is usual.
    router_aux_loss: f64 = 0.0 => Result,
    /// A Python function that replaces the objective's loss, as `"losses.py:mine"`. It gets the tokens' log-probs as
    /// torch tensors.
    loss: Option<PythonName> = None => Result,
    /// Whether to report at the end how the steps' time was divided among matmuls, attention, the LM head and the rest.
    /// `--profile` sets it too.
    profile: bool = false => Execution,
    /// A file for a Chrome trace of rank 0's operators and GPU kernels in the last step, as `torch.profiler` writes it.
    trace: Option<PathBuf> = None => Path,
    /// The seed of the rows' order, the held-out rows, new weights, dropout and samples. None of those depends on the
    /// number of ranks.
    seed: u64 = 42 => Result,
    /// The number of steps between evaluations on `data.eval`. A run with held-out data always ends with an evaluation.
    eval_every: Option<u64> = None => Execution,
    /// Whether to evaluate before the first step too, which gives the later metrics a baseline.
    eval_on_start: bool = false => Execution,
    /// A checkpoint, or a run's folder, whose weights and optimizer state this new run starts with. The run has its own
    /// data and schedule, and must train the same parameters. To resume a run, repeat its command instead.
    init_from: Option<PathBuf> = None => Path,
    /// How often a checkpoint is saved: a time such as `"30m"`, a number of steps, or `"never"`. A run that is stopped
    /// early saves in any case.
    save_every: SaveEvery = SaveEvery::Time(Span(Duration::from_secs(30 * 60))) => Execution,
    /// The number of latest checkpoints that are kept, like TRL's `save_total_limit`. Each takes 12 bytes for each
    /// trained parameter.
    keep_last: usize = 2 => Execution,
    /// A held-out metric, such as `"eval_loss"`, by which the best checkpoint is kept too. Each metric knows whether
    /// higher or lower is better.
    keep_best: Option<String> = None => Execution,
    /// Whether a run that cannot be learning saves and stops with the cause, as when no step has had a gradient. It
    /// also refuses data that has lost most of its rows.
    health_check: bool = true => Execution,
    /// The run saves and stops with status 75 before this much time has passed, such as `"11h30m"`. Set it a little
    /// below a cluster job's limit.
    max_time: Option<Span> = None => Execution,
    /// How long a rank may be silent or make no progress before the job is ended with a message that names it. Slow
    /// work that advances is never ended.
    timeout: Span = Span(Duration::from_secs(5 * 60)) => Execution,
});

section!(OptimizerSettings {
    /// AdamW's peak learning rate. The default is 1e-6, but 2e-5 for SFT and 1e-4 for a reward model. With an adapter
    /// those are 1e-5, 1e-4 and 1e-3.
    lr: Option<f64> = None => Result,
    /// How the learning rate falls after the warm-up, as TRL's `lr_scheduler_type` says.
    schedule: Schedule = Schedule::Linear => Result,
    /// The share of `optimizer.lr` at which a linear or cosine schedule ends, as in transformers' `cosine_with_min_lr`.
    /// A usual value is 0.1.
    min_lr_rate: f64 = 0.0 => Result,
    /// The length of the linear warm-up of the learning rate: a number of steps, or a fraction of all steps such as
    /// 0.1.
    warmup: Warmup = Warmup::Steps(0) => Result,
    /// AdamW's decoupled weight decay. It never applies to norms or biases, unless a group sets its own.
    weight_decay: f64 = 0.0 => Result,
    /// The largest global norm of the gradient, which is TRL's `max_grad_norm`. With 0, nothing is clipped.
    clip: f64 = 1.0 => Result,
    /// The decay rates of AdamW's first and second moments, which are TRL's `adam_beta1` and `adam_beta2`.
    betas: [f64; 2] = [0.9, 0.999] => Result,
    /// The term that is added to AdamW's denominator, which is TRL's `adam_epsilon`.
    epsilon: f64 = 1e-8 => Result,
    /// `compact` holds a trained parameter in 8.1 bytes, where `fp32` takes 18. Its master weights are still exactly fp32, but its
    /// moments have 8 bits and its gradients are summed in bf16. That changes results beyond rounding, so zrl never chooses it. A
    /// resumed run may change it.
    state: OptimizerState = OptimizerState::Fp32 => Execution,
    /// Where the fp32 master weights and AdamW's moments are kept: `"none"`, `"cpu"` or `"disk"`. `"auto"` offloads
    /// only the part that does not fit. The update still runs on the device, and gives the same result.
    offload: Auto<Offload> = Auto(None) => Execution,
    /// Parameters with a learning rate or a weight decay of their own, as in `[{ params = "mlp", lr = 1e-5,
    /// weight_decay = 0.1 }]`. A parameter belongs to the first group that matches, and every group follows the same
    /// schedule.
    groups: Vec<ParamGroup> = Vec::new() => Result,
});

/// Parameters with a learning rate or a decay of their own.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ParamGroup {
    /// The group's parameters, as patterns like those of `train.freeze`.
    pub params: Patterns,
    /// The group's peak learning rate, which follows the same schedule. The default is `optimizer.lr`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lr: Option<f64>,
    /// The group's weight decay. The default is `optimizer.weight_decay`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight_decay: Option<f64>,
}

section!(OutputSettings {
    /// The folder for metrics, checkpoints and the trained model, which every rank must see. The default is
    /// `runs/RECIPE-COMMAND`. The same command resumes the run that it finds there.
    dir: Option<PathBuf> = None => Path,
    /// The dtype of the exported weights. `auto` is that of `train.precision`, and fp32 for an adapter.
    dtype: Dtype = Dtype::Auto => Execution,
    /// The folder that caches tokens and the reference's log-probs. The default is `~/.cache/zrl`.
    cache_dir: Option<PathBuf> = None => Path,
    /// The size beyond which the cache's least recently used entries are removed when a run starts. Nothing that a live
    /// run uses is removed.
    cache_limit: Bytes = Bytes(100 << 30) => Execution,
    /// The folder for all that is offloaded to disk, which should be on a fast local file system. The default is
    /// `output.cache_dir`.
    offload_dir: Option<PathBuf> = None => Path,
    /// The trackers that get the metrics too: `"wandb"`, `"mlflow"` or both. A resumed run continues its run there.
    /// TRL's `"tensorboard"` and `"none"` change nothing, since TensorBoard's events are always written.
    report_to: OneOrMore<Tracker> = OneOrMore(Vec::new()) => Execution,
    /// The repository on the Hub, as `"owner/name"`, to which the finished model is uploaded. The token is checked
    /// before the first step, and an older model's files there are deleted.
    push_to_hub: Option<String> = None => Execution,
    /// Whether that repository must be private. One that is public already is then refused before the first step.
    hub_private: bool = true => Execution,
});

impl OutputSettings {
    /// Returns the trackers that Python reports to.
    pub fn trackers(&self) -> Vec<Tracker> {
        self.report_to
            .0
            .iter()
            .copied()
            .filter(|name| matches!(name, Tracker::Wandb | Tracker::Mlflow))
            .collect()
    }
}

section!(ServeSettings {
    /// The largest size of one uploaded file.
    max_upload: Bytes = Bytes(512 << 20) => Execution,
    /// The largest size of all uploads together.
    max_stored: Bytes = Bytes(20 << 30) => Execution,
    /// The most jobs that may wait in the queue.
    max_queue: usize = 64 => Execution,
    /// The largest LoRA rank that a job may ask for.
    max_rank: usize = 256 => Execution,
    /// The largest batch size that a job may ask for.
    max_batch_size: usize = 256 => Execution,
    /// The most epochs that a job may ask for.
    max_epochs: f64 = 50.0 => Execution,
    /// The most steps that a job may have.
    max_steps: u64 = 100_000 => Execution,
    /// The most completions that may be in progress or waiting, over all requests.
    max_completions: usize = 512 => Execution,
    /// The most tokens in a request's prompt and completion together. The model's own context limits them too.
    max_length: usize = 32_768 => Execution,
});
