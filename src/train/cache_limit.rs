//! Holds the cache to `output.cache_limit`.

use crate::distributed::World;
use crate::recipe::Recipe;
use crate::reporter::Reporter;
use crate::storage::prune_cache;

/// Prunes each machine's cache. A run calls this once its tokens and its frozen models' log-probs are marked as in use.
pub(crate) fn apply_cache_limit(world: &World, recipe: &Recipe, report: &dyn Reporter) {
    if world.rank_info.local_rank == 0
        && let Err(error) = prune_cache(&recipe.cache_dir(), recipe.output.cache_limit.0, false)
    {
        report.warn_of("cache", &format!("the cache was not pruned: {error}"));
    }
}
