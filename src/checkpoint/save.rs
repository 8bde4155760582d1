//! Writes a checkpoint, in place or in the background. It gets its name only once every rank has synced its part.
//!
//! Ranks wait for each other through the store and not in a collective, so the waiting can be left to another thread.

use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use super::Manifest;
use crate::activity::{Activity, Blocker, blocked_on};
use crate::distributed::Exchange;
use crate::engine::{Engine, Model, RankState, WrittenFile};
use crate::error::{Error, Result};
use crate::model::HfAssets;
use crate::recipe::ModelRole;
use crate::storage::StagedDir;
use crate::torch::{available_host_memory, catch_out_of_memory, memory};

/// A save that all ranks have agreed to make.
pub(crate) struct Save<'model> {
    engine: &'model Engine,
    states: Vec<(ModelRole, RankState<'model>)>,
    commit: Commit,
}

/// All that a save needs besides the tensors.
struct Commit {
    folder: PathBuf,
    /// Only rank 0 has the folder's guard, with the config and the tokenizer that go into it.
    staged: Option<(StagedDir, HfAssets)>,
    manifest: Manifest,
    exchange: Exchange,
}

/// A save that a thread is writing. Dropping it waits for that thread, so that a run that fails keeps the checkpoint.
pub(crate) struct BackgroundSave<T>(Option<JoinHandle<Result<T>>>);

impl<'model> Save<'model> {
    /// Collective. Begins to save the policy, and the frozen models whose weights are no longer those of their files.
    pub fn begin(
        mut manifest: Manifest,
        engine: &'model Engine,
        policy: &'model Model,
        changed_frozen: &[(ModelRole, &'model Model)],
        target: &Path,
    ) -> Result<Self> {
        let world = &engine.world;
        world.enter("the saving of a checkpoint");
        engine.require_finite(policy)?;
        let mut staged = None;
        let staged_name = world.on_first_rank(|| {
            let (folder, _) = staged.insert((StagedDir::new(target)?, policy.assets.clone()));
            Ok(folder.path().file_name().unwrap_or_default().to_string_lossy().into_owned())
        })?;

        manifest.updates = policy.updates();
        manifest.precision = engine.compute.precision();
        let models = [(ModelRole::POLICY, policy)].into_iter().chain(changed_frozen.iter().copied());
        let states = models.map(|(role, model)| (role, engine.state_of(model, &file_suffix(role)))).collect();
        let folder = target.with_file_name(staged_name);
        Ok(Self {
            engine,
            states,
            commit: Commit { folder, staged, manifest, exchange: world.background_exchange() },
        })
    }

    /// Collective. Writes the checkpoint straight from the models, with no memory beyond a window.
    pub fn write_in_place(self) -> Result<()> {
        let write = |(role, state): &(ModelRole, RankState)| Ok((*role, state.write(&self.commit.folder)?));
        let written = self.states.iter().map(write).collect();
        self.commit.finish(written)
    }

    /// Collective. Copies the state to host memory and leaves the writing to a thread, which then runs `afterwards`.
    /// If some rank has no room for the copy, the save is given back.
    pub fn write_in_background<T: Send + 'static>(
        self,
        afterwards: impl FnOnce() -> T + Send + 'static,
    ) -> Result<std::result::Result<BackgroundSave<T>, Self>> {
        let world = &self.engine.world;
        // Memory that the system has only promised would get the run killed when it is touched.
        let on_machine = self.states.iter().map(|(_, state)| state.bytes()).sum::<u64>()
            * world.rank_info.local_size as u64;
        let has_room = available_host_memory().is_none_or(|available| on_machine < available / 10 * 9);
        if world.all_gather_object(Ok(has_room))?.contains(&false) {
            return Ok(Err(self));
        }
        let copy = |(role, state): &(ModelRole, RankState)| Ok((*role, state.snapshot()?));
        let snapshots = match world
            .agree(catch_out_of_memory(|| self.states.iter().map(copy).collect::<Result<Vec<_>>>()))
        {
            Err(Error::OutOfMemory(failure)) if !failure.on_gpu => return Ok(Err(self)),
            snapshots => snapshots?,
        };

        let commit = self.commit;
        let parent = Activity::current();
        let thread = std::thread::Builder::new().spawn(move || {
            let phase = format!("the saving of step {}", commit.manifest.progress.step);
            let _watched = parent.map(|parent| parent.enter_background(&phase));
            let written = snapshots
                .into_iter()
                .map(|(role, snapshot)| Ok((role, snapshot.write(&commit.folder)?)))
                .collect();
            memory::trim();
            commit.finish(written).map(|()| afterwards())
        });
        let thread = thread.map_err(|error| Error::Failure(format!("cannot start a thread: {error}")))?;
        Ok(Ok(BackgroundSave(Some(thread))))
    }
}

impl Commit {
    /// Sends this rank's files to rank 0, which commits the folder if all ranks have written theirs.
    fn finish(self, written: Result<Vec<(ModelRole, WrittenFile)>>) -> Result<()> {
        let Self { staged, mut manifest, exchange, .. } = self;
        let roles: Vec<_> = written.iter().flatten().map(|(role, _)| *role).collect();
        let files = written.map(|written| written.into_iter().map(|(_, file)| file).collect::<Vec<_>>());
        exchange.gather_and_reply(files, |by_rank| {
            for files in by_rank {
                for (&role, file) in roles.iter().zip(files?) {
                    manifest.add_rank_file(role, file);
                }
            }
            staged.map_or(Ok(()), |(folder, assets)| manifest.commit(&assets, folder))
        })?
    }
}

impl<T> BackgroundSave<T> {
    pub fn has_ended(&self) -> bool {
        self.0.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Waits for the save. Its outcome is the same on every rank.
    pub fn wait(mut self) -> Result<T> {
        self.join()
    }

    fn join(&mut self) -> Result<T> {
        let _waiting = blocked_on(Blocker::Peers);
        let outcome = self.0.take().and_then(|thread| thread.join().ok());
        outcome.unwrap_or_else(|| Err(Error::Failure("the thread that writes it has died".into())))
    }
}

impl<T> Drop for BackgroundSave<T> {
    fn drop(&mut self) {
        let _ = self.join();
    }
}

/// Format 1 fixes the suffixes of the policy and the reference.
fn file_suffix(role: ModelRole) -> String {
    match role {
        ModelRole::POLICY => String::new(),
        ModelRole::REFERENCE => "-frozen".into(),
        ModelRole(name) => format!("-{name}"),
    }
}
