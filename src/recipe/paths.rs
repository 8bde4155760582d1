//! Accepts paths as people write them: with `~`, or with the backslashes of Windows.

use std::path::Path;

use super::Recipe;
use crate::error::{Result, bad_input};

/// Expands `~` and turns backslashes into slashes in every path, unless a file has the name as it is written.
pub(super) fn adapt_paths(recipe: &mut Recipe) -> Result<()> {
    let Recipe { model, reference, reward_model, teacher, data, train, output, .. } = recipe;
    let mut paths = vec![("model.path", &mut model.path)];
    paths.extend((!data.has_inline_template()).then_some(("data.template", &mut data.template)));
    paths.push(("reward_model.path", &mut reward_model.path));
    paths.push(("teacher.path", &mut teacher.path));
    paths.extend(data.train.0.iter_mut().map(|source| ("data.train", &mut source.path)));
    if let Some(held_out) = &mut data.eval {
        paths.extend(held_out.sources_mut().map(|source| ("data.eval", &mut source.path)));
    }
    let optional = [
        ("model.tokenizer", &mut model.tokenizer),
        ("model.adapter", &mut model.adapter),
        ("reference.adapter", &mut reference.adapter),
        ("reward_model.tokenizer", &mut reward_model.tokenizer),
        ("reward_model.adapter", &mut reward_model.adapter),
        ("teacher.tokenizer", &mut teacher.tokenizer),
        ("teacher.adapter", &mut teacher.adapter),
        ("reference.path", &mut reference.path),
        ("reference.tokenizer", &mut reference.tokenizer),
    ];
    paths.extend(optional.into_iter().filter_map(|(key, path)| Some((key, path.as_mut()?))));
    for (key, path) in paths {
        *path = adapt(key, path)?;
    }
    let folders = [
        ("train.init_from", &mut train.init_from),
        ("train.rates", &mut train.rates),
        ("train.trace", &mut train.trace),
        ("output.dir", &mut output.dir),
        ("output.cache_dir", &mut output.cache_dir),
        ("output.offload_dir", &mut output.offload_dir),
    ];
    for (key, path) in folders {
        *path = path.as_ref().map(|path| adapt(key, &path.to_string_lossy())).transpose()?.map(Into::into);
    }
    Ok(())
}

fn adapt(key: &str, path: &str) -> Result<String> {
    if path.contains(char::is_control) {
        bad_input!("{key} is {path:?}: in double quotes, a backslash begins an escape. Write paths with /");
    }
    if Path::new(path).exists() {
        return Ok(path.into());
    }
    let path = path.replace('\\', "/");
    // No shell has seen a recipe's paths, so `~` is still in them.
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => Ok(home.join(rest).to_string_lossy().into()),
        _ => Ok(path),
    }
}
