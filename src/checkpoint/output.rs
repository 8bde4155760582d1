//! The output folder: what it holds already, who may write to it, and what may be removed from it.

use std::fs::{self};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::RunState;
use super::names::{
    BASE, CHECKPOINTS, LOGS, MODEL, REPLACED, RUN_JSON, checkpoint_path, foreign_file, saved_steps, step_of,
};
use crate::distributed::World;
use crate::error::{AtPath, Error, Result, bad_input};
use crate::storage::{
    STAGING_PREFIX, StagedFile, WatchedFile, eventually, free_space, names_in, read_string,
    remove_atomically, try_lock,
};

const LOCK: &str = ".zrl-lock";
/// A run that was just killed has this long to release the lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);
/// A network drive has this long to show rank 0's lock file to the other machines.
const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(20);

/// A run's output folder, which no other run can use while this value lives.
pub(crate) struct OutputDir {
    pub folder: PathBuf,
    /// The cache may lie inside the folder, and is then no sign of another run.
    cache_dir: PathBuf,
    /// The content of the lock file, which is unique to this start of the run.
    token: String,
    _lock: Option<WatchedFile>,
}

impl OutputDir {
    /// Collective. Locks the folder, and checks that every rank sees this very folder, and can write to it.
    pub fn claim(world: &World, folder: &Path, cache_dir: PathBuf) -> Result<Self> {
        let as_input = |error: Error| Error::Input(format!("output.dir cannot be used: {error}"));
        let path = folder.join(LOCK);
        let mut lock = None;
        let token = world.on_first_rank(|| {
            let Some(mut file) = eventually(LOCK_TIMEOUT, || try_lock(&path)).map_err(as_input)? else {
                bad_input!("another run is using {}", folder.display());
            };
            let token = format!("{} {:?}", std::process::id(), SystemTime::now());
            let written = file
                .call(|file| file.set_len(0))
                .and_then(|()| file.write_all(token.as_bytes()))
                .and_then(|()| file.sync());
            lock = Some(file);
            written.writing(&path).map_err(as_input).map(|()| token)
        })?;
        let timeout =
            if world.rank_info.local_size == world.size() { Duration::ZERO } else { VISIBILITY_TIMEOUT };
        let seen = eventually(timeout, || Ok(read_string(&path).ok().filter(|text| *text == token)))?;
        world.all_gather_object(match seen {
            Some(_) => StagedFile::new(&path).map(drop).map_err(as_input),
            None => Err(Error::Input(format!(
                "rank {} does not see rank 0's output folder at {}. Put output.dir on a file system that all machines share",
                world.rank(),
                folder.display()
            ))),
        })?;
        Ok(Self { folder: folder.into(), cache_dir, token, _lock: lock })
    }

    /// Fails if another run has taken the folder. On a file system without locks, the run that started last has it.
    pub fn require_still_ours(&self) -> Result<()> {
        match read_string(&self.folder.join(LOCK)) {
            Ok(token) if token != self.token => {
                Err(Error::Failure(format!("another run has taken {}", self.folder.display())))
            }
            _ => Ok(()),
        }
    }

    /// Returns the state of the same run, or `None` if the folder is free. Any other content is refused.
    pub(super) fn same_run(&self, wanted: &RunState) -> Result<Option<RunState>> {
        let folder = self.folder.display();
        let advice = "Choose another output.dir, or add --overwrite";
        let Some(state) = RunState::read(&self.folder) else {
            return match names_in(&self.folder)?.into_iter().find(|name| !self.is_incidental(name)) {
                Some(name) => bad_input!("{folder} holds {name}, and no run of zrl's. {advice}"),
                None => Ok(None),
            };
        };
        if state.is_of_newer_zrl() {
            bad_input!("{folder} holds a run of a newer zrl. {advice}");
        }
        match state.differences(wanted, &self.folder) {
            Some(differences) => bad_input!("{folder} holds another run: {differences}. {advice}"),
            None => Ok(Some(state)),
        }
    }

    /// Returns whether an entry of the folder may be there although the folder is free.
    fn is_incidental(&self, name: &str) -> bool {
        let path = self.folder.join(name);
        let is_cache = path
            .canonicalize()
            .is_ok_and(|path| self.cache_dir.canonicalize().is_ok_and(|cache| cache.starts_with(path)));
        is_cache
            || [LOCK, REPLACED, BASE, "lost+found"].contains(&name)
            || (name == CHECKPOINTS && names_in(&path).is_ok_and(|names| names.is_empty()))
    }

    /// Returns the paths that a run writes. run.json comes last, so that the folder is still known as zrl's if
    /// their removal is cut short.
    pub(super) fn paths_of_a_run(&self, with_checkpoints: bool) -> Result<Vec<PathBuf>> {
        let checkpoints = self.folder.join(CHECKPOINTS);
        let mut saves = names_in(&checkpoints)?;
        saves.retain(|name| with_checkpoints && step_of(name.trim_end_matches(".damaged")).is_some());
        let saves = saves.into_iter().map(|name| checkpoints.join(name));
        Ok(saves
            .chain(LOGS.into_iter().chain([MODEL, RUN_JSON]).map(|name| self.folder.join(name)))
            .collect())
    }

    /// Returns those of `paths` that exist. It refuses any that holds an input, or a file that zrl did not write.
    pub(super) fn removable(&self, mut paths: Vec<PathBuf>, inputs: &[PathBuf]) -> Result<Vec<PathBuf>> {
        paths.retain(|path| path.exists());
        let is_ours = RunState::read(&self.folder).is_some();
        for path in &paths {
            let resolved = path.canonicalize().reading(path)?;
            if let Some(input) = inputs
                .iter()
                .find(|input| input.canonicalize().is_ok_and(|input| input.starts_with(&resolved)))
            {
                bad_input!(
                    "{} is an input of this run, and would be replaced. Choose another output.dir",
                    input.display()
                );
            }
            let foreign = foreign_file(path)?;
            if let Some(foreign) = foreign.as_ref().or(Some(path).filter(|_| !is_ours)) {
                bad_input!(
                    "{} is in the way, and zrl did not write it. Move it, or choose another output.dir",
                    foreign.display()
                );
            }
        }
        Ok(paths)
    }

    /// Removes `paths`, and whatever a killed run left half-written.
    pub fn remove(&self, paths: &[PathBuf]) -> Result<()> {
        let folders = [self.folder.clone(), self.folder.join(CHECKPOINTS)];
        let inside = folders.iter().flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten());
        let partial = inside.filter(|entry| entry.file_name().to_string_lossy().starts_with(STAGING_PREFIX));
        for path in partial.map(|entry| entry.path()).collect::<Vec<_>>().iter().chain(paths) {
            if path.is_dir() { remove_atomically(path)? } else { fs::remove_file(path).writing(path)? }
        }
        Ok(())
    }

    /// Returns the free space on the file system, plus the space that this run's checkpoints and export take already,
    /// unless they are kept beside the new ones.
    pub fn room(&self, keeps_them: bool) -> Result<u64> {
        let saves = saved_steps(&self.folder)?.into_iter().map(|step| checkpoint_path(&self.folder, step));
        let files = saves
            .chain([self.folder.join(MODEL)])
            .flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten());
        let held: u64 =
            files.filter(|_| !keeps_them).filter_map(|file| Some(file.metadata().ok()?.len())).sum();
        // The checkpoints' folder may be a link to another drive.
        Ok(free_space(&self.folder.join(CHECKPOINTS)).map_or(u64::MAX, |free| free.saturating_add(held)))
    }
}
