//! Translates the keys that all of TRL's trainers share: those of the model, the optimizer and the outputs.

use serde_json::{Value, json};

use super::draft::Draft;
use super::files::{Settings, as_number};
use crate::recipe::Method;

pub(super) fn model(trl: &mut Settings, draft: &mut Draft) {
    draft.carry(trl, &[("model_name_or_path", "model.path"), ("model_revision", "model.revision")]);
    if trl.take_flag("use_peft") == Some(true) {
        lora(trl, draft);
    }
    if trl.take_flag("load_in_4bit") == Some(true) {
        draft.set("load_in_4bit", "model.quantize", "nf4");
        trl.take_as("bnb_4bit_quant_type", |kind| (kind == "nf4").then_some(()));
    }

    let is_fp16 = trl.take_flag("fp16") == Some(true);
    if is_fp16 {
        draft.lose("fp16", "zrl computes in bf16 instead");
    }
    let dtypes = ["dtype", "torch_dtype", "model_init_kwargs.dtype"].map(|key| trl.take_text(key));
    let has_half_weights = dtypes.iter().flatten().any(|dtype| dtype.ends_with("float16"));
    let is_half = trl.take_flag("bf16") != Some(false) || is_fp16 || has_half_weights;
    draft.set("bf16", "train.precision", if is_half { "bf16" } else { "fp32" });
    if trl.take_flag("use_cpu") == Some(true) {
        draft.set("use_cpu", "train.device", "cpu");
    }

    let recomputes =
        [("gradient_checkpointing", "train.recompute"), ("activation_checkpointing", "train.recompute")];
    draft.carry(trl, &recomputes);
    if trl.take_flag("activation_offloading") == Some(true) {
        draft.set("activation_offloading", "train.offload_activations", "cpu");
    }
    if trl.take_flag("disable_dropout") == Some(true) {
        draft.set("disable_dropout", "train.dropout", false);
    }
    draft.carry(trl, &[("router_aux_loss_coef", "train.router_aux_loss")]);
    if !draft.sets("train", "router_aux_loss") {
        draft.note(
            "For a mixture of experts, copy router_aux_loss_coef from config.json to train.router_aux_loss.",
        );
    }
}

fn lora(trl: &mut Settings, draft: &mut Draft) {
    draft.carry_or(trl, "lora_r", "lora.rank", 16);
    draft.carry_or(trl, "lora_alpha", "lora.alpha", 32);
    draft.carry_or(trl, "lora_dropout", "lora.dropout", 0.05);
    draft.carry(trl, &[("use_rslora", "lora.rslora")]);
    for (source, key) in [
        ("lora_target_parameters", "lora.target_parameters"),
        ("lora_modules_to_save", "lora.modules_to_save"),
    ] {
        if let names @ [_, ..] = &trl.take_list(source)[..] {
            draft.set(source, key, names);
        }
    }
    let targets = match &trl.take_list("lora_target_modules")[..] {
        // These are PEFT's defaults for the decoder families.
        [] => json!(["q_proj", "v_proj"]),
        [only] if only == "all-linear" => only.clone(),
        names => names.into(),
    };
    draft.set("lora_target_modules", "lora.targets", targets);
    draft.set("use_peft", "lora.train_tokens", json!([]));
}

/// TRL counts optimizer updates, of which `updates_per_step` make a step of zrl's.
pub(super) fn schedule(trl: &mut Settings, method: Option<Method>, updates_per_step: u64, draft: &mut Draft) {
    draft.carry_or(trl, "num_train_epochs", "train.epochs", 3);
    if let Some(updates @ 1.0..) = trl.take_number("max_steps") {
        draft.set("max_steps", "train.max_steps", (updates as u64).div_ceil(updates_per_step));
    }
    let default_lr = method.map(|method| match method {
        Method::Sft => 2e-5,
        Method::Reward => 1e-4,
        _ => 1e-6,
    });
    let peak_lr = trl.keys.get("learning_rate").and_then(as_number).or(default_lr);
    if let Some(lr) = trl.take("learning_rate").or(default_lr.map(Value::from)) {
        draft.set("learning_rate", "optimizer.lr", lr);
    }
    let renamed = [
        ("seed", "train.seed"),
        ("weight_decay", "optimizer.weight_decay"),
        ("max_grad_norm", "optimizer.clip"),
        ("adam_epsilon", "optimizer.epsilon"),
    ];
    draft.carry(trl, &renamed);
    let betas = [trl.take_number("adam_beta1"), trl.take_number("adam_beta2")];
    if betas != [None; 2] {
        draft.set(
            "adam_beta1",
            "optimizer.betas",
            json!([betas[0].unwrap_or(0.9), betas[1].unwrap_or(0.999)]),
        );
    }
    trl.take_as("optim", |name| {
        ["adamw_torch", "adamw_torch_fused"].iter().any(|adamw| name == adamw).then_some(())
    });

    let kind = trl.take_text("lr_scheduler_type").unwrap_or("linear".into());
    let schedule = kind.trim_end_matches("_with_warmup").trim_end_matches("_with_min_lr");
    draft.set("lr_scheduler_type", "optimizer.schedule", schedule);
    if kind == "cosine_with_min_lr" {
        let of_lr =
            trl.take_number("lr_scheduler_kwargs.min_lr").zip(peak_lr).map(|(least, peak)| least / peak);
        let rate = trl.take_number("lr_scheduler_kwargs.min_lr_rate").or(of_lr);
        draft.set("lr_scheduler_kwargs", "optimizer.min_lr_rate", rate.unwrap_or(0.0));
    }
    let warmups = [trl.take_number("warmup_steps"), trl.take_number("warmup_ratio")];
    // transformers' constant schedule ignores a warm-up.
    match warmups.into_iter().flatten().find(|&warmup| warmup > 0.0).filter(|_| kind != "constant") {
        Some(updates @ 1.0..) => {
            draft.set("warmup_steps", "optimizer.warmup", (updates as u64).div_ceil(updates_per_step))
        }
        Some(share) => draft.set("warmup_steps", "optimizer.warmup", share),
        None => {}
    }
}

pub(super) fn output(trl: &mut Settings, updates_per_step: u64, draft: &mut Draft) {
    draft.carry(trl, &[("output_dir", "output.dir"), ("save_total_limit", "train.keep_last")]);
    match take_strategy(trl, "save_strategy") {
        Some(false) => draft.set("save_strategy", "train.save_every", "never"),
        _ if trl.has("save_strategy") => {}
        is_by_steps => {
            if let Some(updates) = trl.take_count("save_steps").or(is_by_steps.map(|_| 500)) {
                draft.set("save_steps", "train.save_every", updates.div_ceil(updates_per_step));
            }
        }
    }
    if take_strategy(trl, "eval_strategy") == Some(true) {
        let logging_steps = trl.keys.get("logging_steps").and_then(Value::as_u64).unwrap_or(10);
        let updates = trl.take_count("eval_steps").unwrap_or(logging_steps);
        draft.set("eval_steps", "train.eval_every", updates.div_ceil(updates_per_step));
    }
    draft.carry(trl, &[("eval_on_start", "train.eval_on_start")]);
    let wants_best = trl.take_flag("load_best_model_at_end") == Some(true);
    if let Some(metric) = trl.take_text("metric_for_best_model").or(wants_best.then(|| "loss".into())) {
        draft.set(
            "metric_for_best_model",
            "train.keep_best",
            format!("eval_{}", metric.trim_start_matches("eval_")),
        );
    }
    if wants_best {
        draft.lose(
            "load_best_model_at_end",
            "zrl keeps the best checkpoint for `zrl export`, and exports the last step",
        );
    }

    // TensorBoard's events are always written.
    let mut trackers = trl.take_list("report_to");
    trackers.retain(|name| name != "none" && name != "tensorboard");
    let (known, unknown): (Vec<_>, Vec<_>) =
        trackers.into_iter().partition(|name| name == "wandb" || name == "mlflow");
    if !known.is_empty() {
        draft.set("report_to", "output.report_to", known);
    }
    if !unknown.is_empty() {
        draft.lose("report_to", "zrl reports only to wandb, mlflow and TensorBoard");
    }
    if trl.take_flag("push_to_hub") == Some(true) {
        draft.set("push_to_hub", "output.push_to_hub", trl.take_text("hub_model_id").unwrap_or_default());
        if !trl.has("hub_private_repo") {
            draft.note("A new repository on the Hub is private, unless output.hub_private = false.");
        }
        draft.carry(trl, &[("hub_private_repo", "output.hub_private")]);
    }
}

/// Takes the strategy "steps" as true and "no" as false. YAML 1.1 reads a bare `no` as false itself.
fn take_strategy(trl: &mut Settings, key: &str) -> Option<bool> {
    trl.take_as(key, |strategy| {
        (strategy == "steps" || strategy == "no" || strategy == false).then_some(strategy == "steps")
    })
}
