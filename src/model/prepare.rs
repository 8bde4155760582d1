//! Collects what all of a model's stages need of a pack, and uploads it before the first one runs.

use super::ModelSpec;
use crate::error::Result;
use crate::ops::{Compute, DropoutState};
use crate::pack::{Pack, PreparedPack};

impl ModelSpec {
    pub fn prepare(
        &self,
        compute: Compute,
        pack: &Pack,
        dropout: Option<&DropoutState>,
    ) -> Result<PreparedPack> {
        let stages = || self.stages.iter().map(|(stage, _)| stage);
        let mut uploads: Vec<_> = stages().flat_map(|stage| stage.uploads(compute, pack)).collect();
        uploads.extend(self.token_rows.values().map(|rows| rows.upload()));
        if let Some(dropout) = dropout {
            let updates = self.lora.values().filter(|update| update.dropout > 0.0);
            let of_lora = updates.map(|update| (update.down, self.params[update.down.0].shape[1]));
            let sites = stages().flat_map(|stage| stage.dropout_sites(pack)).chain(of_lora);
            uploads.extend(sites.map(|(param, columns)| dropout.column_hashes(param, columns)));
        }
        PreparedPack::new(uploads, compute.device)
    }
}
