//! The output folder: what it holds already, who may write to it, and what may be removed from it.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::distributed::World;
use crate::error::{AtPath, Error, Result, bad_input};
use crate::storage::{
    STAGING_PREFIX, StagedFile, eventually, free_space, names_in, read_json, remove_atomically, try_lock,
};
use crate::train::checkpoint::{self, CHECKPOINTS, Manifest};
use crate::train::fingerprint::RunFingerprint;
use crate::train::logs::LOGS;
use crate::train::record::{RECORD, RECORD_FORMAT, RunRecord};

pub(crate) const MODEL: &str = "model";
const LOCK: &str = ".zrl-lock";
/// Time for a run that was just killed to let go of the lock, and for a network drive to show a new file.
const PATIENCE: Duration = Duration::from_secs(3);
const PATIENCE_ACROSS_MACHINES: Duration = Duration::from_secs(20);

/// The run that a folder holds. A checkpoint can stand in for a lost run.json.
pub(crate) fn previous_run(folder: &Path) -> Option<RunRecord> {
    let from_checkpoint = |&step: &u64| Manifest::read(&checkpoint::path_of(folder, step)).ok();
    let manifest = || checkpoint::saved_steps(folder).ok()?.iter().find_map(from_checkpoint);
    read_json(&folder.join(RECORD))
        .ok()
        .or_else(|| manifest().map(|saved| RunRecord::new(saved.identity, saved.pins)))
}

/// A folder that no other run can use while this lasts.
pub(crate) struct Output {
    pub folder: PathBuf,
    /// It may lie inside, and is no sign of another run.
    cache_dir: PathBuf,
    token: String,
    _lock: Option<File>,
}

impl Output {
    /// Collective. It also checks that every rank sees this very folder, and can write to it.
    pub fn claim(world: &World, folder: &Path, cache_dir: PathBuf) -> Result<Self> {
        let as_input = |error: Error| Error::Input(format!("output.dir cannot be used: {error}"));
        let (path, mut lock) = (folder.join(LOCK), None);
        let token = world.on_first_rank(|| {
            let Some(mut file) = eventually(PATIENCE, || try_lock(&path)).map_err(as_input)? else {
                bad_input!("another run is using {}", folder.display());
            };
            let token = format!("{} {:?}", std::process::id(), SystemTime::now());
            let written = file
                .set_len(0)
                .and_then(|()| file.write_all(token.as_bytes()))
                .and_then(|()| file.sync_all());
            lock = Some(file);
            written.writing(&path).map_err(as_input).map(|()| token)
        })?;
        let patience = if world.rank_info.local_size == world.size() {
            Duration::ZERO
        } else {
            PATIENCE_ACROSS_MACHINES
        };
        let seen = eventually(patience, || Ok(fs::read_to_string(&path).ok().filter(|text| *text == token)))?;
        world.all_gather_object(match seen {
            Some(_) => StagedFile::new(&path).map(drop).map_err(as_input),
            None => Err(Error::Input(format!(
                "rank {} does not see rank 0's output folder at {}. Put output.dir on a drive that all machines share",
                world.rank(),
                folder.display()
            ))),
        })?;
        Ok(Self { folder: folder.into(), cache_dir, token, _lock: lock })
    }

    /// Where a drive has no locks, the run that came last has the folder, and this is how the other finds out.
    pub fn require_still_ours(&self) -> Result<()> {
        match fs::read_to_string(self.folder.join(LOCK)) {
            Ok(token) if token != self.token => {
                Err(Error::Failure(format!("another run has taken {}", self.folder.display())))
            }
            _ => Ok(()),
        }
    }

    /// The same run's record, or `None` if the folder is free. Anything else is refused.
    pub fn same_run(&self, identity: &RunFingerprint) -> Result<Option<RunRecord>> {
        let (folder, advice) = (self.folder.display(), "Choose another output.dir, or add --overwrite");
        let Some(record) = previous_run(&self.folder) else {
            return match names_in(&self.folder)?.into_iter().find(|name| !self.is_incidental(name)) {
                Some(name) => bad_input!("{folder} holds {name}, and no run of zrl's. {advice}"),
                None => Ok(None),
            };
        };
        if record.format > RECORD_FORMAT {
            bad_input!("{folder} holds a run of a newer zrl. {advice}");
        }
        match record.identity.differences(identity, ["there", "here"]) {
            Some(differences) => bad_input!("{folder} holds another run: {differences}. {advice}"),
            None => Ok(Some(record)),
        }
    }

    fn is_incidental(&self, name: &str) -> bool {
        let path = self.folder.join(name);
        let is_cache = path
            .canonicalize()
            .is_ok_and(|path| self.cache_dir.canonicalize().is_ok_and(|cache| cache.starts_with(path)));
        is_cache
            || [LOCK, "lost+found"].contains(&name)
            || (name == CHECKPOINTS && names_in(&path).is_ok_and(|names| names.is_empty()))
    }

    /// The paths that a run writes. The record comes last, so that the folder is still known as zrl's if their
    /// removal is cut short.
    pub fn written(&self, with_checkpoints: bool) -> Result<Vec<PathBuf>> {
        let checkpoints = self.folder.join(CHECKPOINTS);
        let mut saves = names_in(&checkpoints)?;
        saves.retain(|name| {
            with_checkpoints && checkpoint::step_of(name.trim_end_matches(".damaged")).is_some()
        });
        let saves = saves.into_iter().map(|name| checkpoints.join(name));
        Ok(saves.chain(LOGS.into_iter().chain([MODEL, RECORD]).map(|name| self.folder.join(name))).collect())
    }

    /// Those of `paths` that exist. It refuses if they hold an input, or something that zrl did not write.
    pub fn removable(&self, mut paths: Vec<PathBuf>, inputs: &[PathBuf]) -> Result<Vec<PathBuf>> {
        paths.retain(|path| path.exists());
        let is_ours = previous_run(&self.folder).is_some();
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
            let foreign = checkpoint::foreign_file(path)?;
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

    /// The space that is free, counting what the checkpoints here take up already.
    pub fn room(&self) -> Result<u64> {
        let saves = checkpoint::saved_steps(&self.folder)?
            .into_iter()
            .map(|step| checkpoint::path_of(&self.folder, step));
        let files = saves
            .chain([self.folder.join(MODEL)])
            .flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten());
        let held: u64 = files.filter_map(|file| Some(file.metadata().ok()?.len())).sum();
        // The checkpoints' folder may be a link to another drive.
        Ok(free_space(&self.folder.join(CHECKPOINTS)).map_or(u64::MAX, |free| free.saturating_add(held)))
    }
}
