//! The libtorch that zrl was built with, and the one that it has been given.

use std::ffi::CStr;
use std::fs;
use std::path::Path;

use super::ffi;
use crate::error::{Result, bad_input};

pub(crate) fn version() -> String {
    // SAFETY: the shim returns a string literal.
    unsafe { CStr::from_ptr(ffi::zrl_torch_version()) }.to_string_lossy().into_owned()
}

/// Another version has the same file names, and would crash or fail on a missing symbol in the middle of a run.
pub(crate) fn require_same_version() -> Result<()> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mut files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let folder = files.find(|file| file.ends_with("libc10.so")).and_then(|file| file.parent()?.parent());
    match (folder.and_then(|folder| Some((folder.display(), version_in(folder)?))), version()) {
        (Some((folder, found)), needed) if found != needed => bad_input!(
            "zrl needs libtorch {needed}, but {folder} has {found}. Run `pip install torch=={needed}` in that \
             environment, or give zrl one of its own"
        ),
        _ => Ok(()),
    }
}

/// From a wheel's version.py or a download's build-version, without the build's suffix.
fn version_in(folder: &Path) -> Option<String> {
    let text =
        ["version.py", "build-version"].iter().find_map(|name| fs::read_to_string(folder.join(name)).ok())?;
    Some(regex::Regex::new(r"[0-9]+\.[0-9]+\.[0-9]+").ok()?.find(&text)?.as_str().into())
}
