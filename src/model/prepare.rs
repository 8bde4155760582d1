//! Collects what all of a model's stages need of a pack, and uploads it before the first one runs.

use super::ModelSpec;
use crate::error::Result;
use crate::ops::{Compute, DropoutState, cache_uploads};
use crate::pack::{Pack, PreparedPack, Upload};

impl ModelSpec {
    pub fn prepare(
        &self,
        compute: Compute,
        pack: &Pack,
        dropout: Option<&DropoutState>,
    ) -> Result<PreparedPack> {
        let mut uploads = self.uploads(compute, pack);
        if let Some(dropout) = dropout {
            let updates = self.lora.values().filter(|update| update.dropout > 0.0);
            let of_lora = updates.map(|update| (update.down, self.params[update.down.0].shape[1]));
            let sites = self.stages.iter().flat_map(|(stage, _)| stage.dropout_sites(pack)).chain(of_lora);
            uploads.extend(sites.map(|(param, columns)| dropout.column_hashes(param, columns)));
        }
        PreparedPack::new(uploads, compute.device)
    }

    /// Returns the uploads of a pass without dropout.
    pub(crate) fn uploads<'pass>(&'pass self, compute: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        let mut uploads: Vec<_> =
            self.stages.iter().flat_map(|(stage, _)| stage.uploads(compute, pack)).collect();
        uploads.extend(self.token_rows.values().map(|rows| rows.upload()));
        let attending = self.cached_layers.iter().filter(|layer| !layer.is_indexer);
        uploads.extend(attending.flat_map(|layer| cache_uploads(compute, pack, layer.heads)));
        uploads
    }
}
