//! Checks that the libtorch loaded at run time is the version that zrl was built with.

use std::ffi::CStr;
use std::fs;
use std::path::{Path, PathBuf};

use super::ffi;
use crate::error::{Result, bad_input};

/// Returns the version of libtorch that zrl was built with.
pub(crate) fn version() -> String {
    // SAFETY: the shim returns a string literal.
    unsafe { CStr::from_ptr(ffi::zrl_torch_version()) }.to_string_lossy().into_owned()
}

/// Fails if the loaded libtorch is known to be another version. Every version has the same file names, so a wrong one
/// loads, and would then crash or miss a symbol in the middle of a run.
pub(crate) fn require_same_version() -> Result<()> {
    let Some(folder) = loaded_libtorch_folder() else { return Ok(()) };
    let Some(found) = version_in(&folder) else { return Ok(()) };
    let needed = version();
    if found != needed {
        bad_input!(
            "zrl needs libtorch {needed}, but {} has {found}. Run `pip install torch=={needed}` in that \
             environment, or install zrl in an environment of its own",
            folder.display()
        );
    }
    Ok(())
}

/// Returns the folder whose `lib/` holds the libc10.so that this process has loaded.
fn loaded_libtorch_folder() -> Option<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let mut mapped_files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let libc10 = mapped_files.find(|file| file.ends_with("libc10.so"))?;
    Some(libc10.parent()?.parent()?.into())
}

/// Reads the version from a wheel's version.py or a libtorch download's build-version, without a suffix such as
/// `+cpu`.
fn version_in(folder: &Path) -> Option<String> {
    let text =
        ["version.py", "build-version"].iter().find_map(|name| fs::read_to_string(folder.join(name)).ok())?;
    Some(regex::Regex::new(r"[0-9]+\.[0-9]+\.[0-9]+").ok()?.find(&text)?.as_str().into())
}
