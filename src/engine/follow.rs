//! Moves a frozen model towards a trained one, shard by shard (Gorbatovski et al., 2024).

use tch::Kind;

use super::layout::windows;
use super::{Engine, Model};
use crate::error::{Error, Result};
use crate::torch::synchronize;

impl Engine {
    /// Each of `follower`'s weights takes `share` of `leader`'s. Both have one layout, so it needs no collective.
    pub(crate) fn blend(&mut self, follower: &mut Model, leader: &Model, share: f64) -> Result<()> {
        self.check(follower)?;
        let places = |model: &Model| {
            model
                .units
                .iter()
                .map(|unit| (unit.layout.params.clone(), unit.layout.shard_len()))
                .collect::<Vec<_>>()
        };
        if places(follower) != places(leader) {
            return Err(Error::Failure("models that are laid out differently cannot be blended".into()));
        }
        synchronize(self.compute.device)?;
        for (own, other) in follower.units.iter().zip(&leader.units) {
            for window in windows(own.layout.shard_len()) {
                let theirs = other.exact().read(window.clone())?.f_to_device(own.exact().home())?;
                let blended =
                    own.exact().read(window.clone())?.f_lerp(&theirs.f_to_kind(Kind::Float)?, share)?;
                own.write_weights(window.start, &blended)?;
            }
            own.copy.take();
        }
        Ok(())
    }
}
