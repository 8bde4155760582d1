//! The names under which clients know the server's models.

use std::path::Path;

use super::catalog::{Catalog, NamedModel};
use super::queue::ServedWeights;
use crate::recipe::Recipe;

/// The name of the base model, and the other names that stand for it.
pub(in crate::serve) struct BaseNames {
    pub listed: String,
    others: Vec<String>,
}

impl BaseNames {
    /// `given` is the recipe as the user wrote it, and `recipe` has the folders that its runs stand for.
    pub fn new(given: &Recipe, recipe: &Recipe) -> Self {
        let path = &recipe.model.path;
        // A LoRA run's name is that of its adapter, and not of its base.
        let typed = if given.model.adapter == recipe.model.adapter { &given.model.path } else { path };
        Self { listed: short_name(typed), others: vec![typed.clone(), path.clone(), short_name(path)] }
    }

    pub fn has(&self, name: &str) -> bool {
        name == self.listed || self.others.iter().any(|other| other == name)
    }
}

/// Returns a catalog with the adapter that the server is started with, if there is one. It is named after its run or its folder.
pub(in crate::serve) fn catalog_of(given: &Recipe, adapter: Option<&Path>, base: &BaseNames) -> Catalog {
    Catalog::new(adapter.map(|folder| {
        let short = short_name(given.model.adapter.as_ref().unwrap_or(&given.model.path));
        let name = if base.has(&short) { format!("{short}-adapter") } else { short };
        NamedModel { name, weights: ServedWeights::Adapter(folder.into()), is_loaded: false }
    }))
}

/// Returns a Hub id as it is, and of a folder's path the last part.
fn short_name(path: &str) -> String {
    let folder = Path::new(path).canonicalize().ok();
    folder.and_then(|folder| Some(folder.file_name()?.to_string_lossy().into())).unwrap_or(path.into())
}
