//! What an adapter trains beside its LoRA matrices: PEFT's `modules_to_save` and `trainable_token_indices`.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use serde_json::Value;

use super::peft::{PREFIX, PeftConfig};
use crate::model::spec::HEAD;
use crate::model::{ModelSpec, ParamRole};
use crate::ops::{ParamId, TokenRows};

const TOKEN_ROWS: &str = "token_adapter.trainable_tokens_delta";

#[derive(Clone, Default)]
pub(in crate::model) struct Extras {
    saved: Vec<ModuleParam>,
    /// Each embedding matrix or LM head that has trained rows, with their tokens.
    token_rows: Vec<(ParamId, Vec<u32>)>,
}

/// A parameter under the name that one module has for it. A tied embedding matrix is two of these, as it is two modules to PEFT.
#[derive(Clone)]
pub(super) struct ModuleParam {
    pub id: ParamId,
    pub name: String,
    stage: usize,
}

impl Extras {
    /// Finds what `config` names in `base`, or says why zrl cannot train that.
    pub fn of(base: &ModelSpec, config: &PeftConfig) -> Result<Self, String> {
        let saved = saved_params(base, &config.modules_to_save());
        for ModuleParam { id, name, .. } in &saved {
            match base.params[id.0].role {
                ParamRole::Expert => return Err(format!("modules_to_save cannot hold an expert's {name}")),
                ParamRole::Buffer(_) => return Err(format!("modules_to_save cannot hold the buffer {name}")),
                ParamRole::VocabMatrix if base.has_encoder() => {
                    return Err(
                        "modules_to_save cannot hold the embedding or the head of an encoder-decoder".into(),
                    );
                }
                ParamRole::VocabMatrix if config.ties_saved_modules() && is_tied(base) => {
                    return Err("ensure_weight_tying = true is not implemented for modules_to_save".into());
                }
                _ => {}
            }
        }

        let mut token_rows: Vec<(ParamId, Vec<u32>)> = Vec::new();
        for (index, vocab_matrix) in vocab_modules(base).iter().enumerate() {
            let Some(tokens) = tokens_for(config.trainable_token_indices(), vocab_matrix, index == 0)? else {
                continue;
            };
            if base.has_encoder() || saved.iter().any(|param| param.id == vocab_matrix.id) {
                return Err("trainable tokens are not implemented for an encoder-decoder, or for a table in modules_to_save".into());
            }
            if tokens.iter().any(|&token| token as usize >= base.vocabulary)
                || BTreeSet::from_iter(&tokens).len() < tokens.len()
            {
                return Err(format!(
                    "trainable tokens must differ, and lie in the vocabulary of {}",
                    base.vocabulary
                ));
            }
            // A tied head follows the embedding's rows, and can have no others.
            match token_rows.first() {
                _ if index == 0 || !is_tied(base) => token_rows.push((vocab_matrix.id, tokens)),
                Some((_, of_embedding)) if *of_embedding == tokens => {}
                _ => {
                    return Err(
                        "a tied head with other trainable tokens than its embedding is not implemented"
                            .into(),
                    );
                }
            }
        }
        Ok(Self { saved, token_rows })
    }

    /// Returns whether a parameter is trained in full, and so takes no LoRA update.
    pub fn saves(&self, id: ParamId) -> bool {
        self.saved.iter().any(|param| param.id == id)
    }

    pub fn tokens_of(&self, vocab_matrix: ParamId) -> &[u32] {
        self.token_rows.iter().find(|(id, _)| *id == vocab_matrix).map_or(&[], |(_, tokens)| tokens)
    }

    /// Returns the name and the shape of each tensor that the adapter's file must hold for these extras.
    pub fn tensors(&self, base: &ModelSpec) -> Vec<(String, Vec<i64>)> {
        let mut model = base.clone();
        self.attach_to(&mut model);
        model.params.split_off(base.params.len()).into_iter().map(|param| (param.name, param.shape)).collect()
    }

    /// Adds the parameters to `model`. A saved module's stage reads the copy in place of the original.
    pub fn attach_to(&self, model: &mut ModelSpec) {
        for ModuleParam { id, name, stage } in &self.saved {
            let original = model.params[id.0].clone();
            let copy = model.attach(format!("{PREFIX}{name}"), &original.shape, original.role, *stage);
            model.params[copy.0].copy_of = Some(*id);
            model.stages[*stage].1.retain(|read| read != id);
        }

        let mut token_rows = HashMap::new();
        for (id, tokens) in &self.token_rows {
            let vocab_matrix = model.params[id.0].clone();
            let name = format!("{PREFIX}{}.{TOKEN_ROWS}", vocab_matrix.name.trim_end_matches(".weight"));
            let rows = model.attach(
                name,
                &[tokens.len() as i64, vocab_matrix.shape[1]],
                ParamRole::TokenRows,
                vocab_matrix.stage,
            );
            model.params[rows.0].copy_of = Some(*id);
            for (_, read) in
                model.stages.iter_mut().filter(|(_, read)| read.contains(id) && !read.contains(&rows))
            {
                read.push(rows);
            }
            token_rows.insert(*id, TokenRows { rows, tokens: tokens.clone() });
        }
        model.token_rows = Rc::new(token_rows);
    }
}

impl ModuleParam {
    /// Returns whether `module` is how the name of this parameter's module, or of one that contains it, ends.
    pub fn is_in(&self, module: &str) -> bool {
        self.full_name_of(module).is_some()
    }

    /// Returns the full name of the module that `is_in` finds.
    pub fn full_name_of(&self, module: &str) -> Option<String> {
        let start = format!(".{}", self.name).find(&format!(".{module}."))?;
        Some(self.name[..start + module.len()].into())
    }

    /// Returns the last part of the module's name, such as `lm_head`.
    pub fn short_module_name(&self) -> &str {
        self.name.rsplit('.').nth(1).unwrap_or_default()
    }
}

/// Returns the base's parameters by module. A reward model's head is left out, since every adapter saves it.
fn module_params(base: &ModelSpec) -> Vec<ModuleParam> {
    let last_stage = base.stages.len() - 1;
    let mut params = Vec::new();
    for (id, param) in
        (0..).map(ParamId).zip(&base.params).filter(|(_, param)| param.role != ParamRole::Score)
    {
        params.push(ModuleParam { id, name: param.name.clone(), stage: param.stage });
        if param.role == ParamRole::VocabMatrix
            && param.stage < last_stage
            && base.stages[last_stage].1.contains(&id)
        {
            params.push(ModuleParam { id, name: HEAD.into(), stage: last_stage });
        }
    }
    params
}

pub(super) fn saved_params(base: &ModelSpec, modules: &[String]) -> Vec<ModuleParam> {
    let mut params = module_params(base);
    params.retain(|param| modules.iter().any(|module| param.is_in(module)));
    params
}

/// Returns the embedding, and then the head if the model has one, even if that is tied.
pub(super) fn vocab_modules(base: &ModelSpec) -> Vec<ModuleParam> {
    let mut params = module_params(base);
    params.retain(|param| base.params[param.id.0].role == ParamRole::VocabMatrix);
    params
}

pub(super) fn is_tied(base: &ModelSpec) -> bool {
    matches!(&vocab_modules(base)[..], [embedding, head] if embedding.id == head.id)
}

/// Returns a module's tokens in `trainable_token_indices`, which is a list for the embedding, or a list for each module.
fn tokens_for(
    indices: &Value,
    vocab_matrix: &ModuleParam,
    is_embedding: bool,
) -> Result<Option<Vec<u32>>, String> {
    let listed = match indices {
        Value::Object(by_module) => {
            by_module.iter().find(|(module, _)| vocab_matrix.is_in(module)).map(|(_, tokens)| tokens)
        }
        Value::Null => None,
        list => is_embedding.then_some(list),
    };
    let tokens = listed.map(|tokens| serde_json::from_value::<Vec<u32>>(tokens.clone())).transpose();
    let tokens =
        tokens.map_err(|_| format!("trainable_token_indices = {indices} is not a list of token ids"))?;
    Ok(tokens.filter(|tokens| !tokens.is_empty()))
}
