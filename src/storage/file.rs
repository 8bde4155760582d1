//! Opens, reads and writes files so that no call can hang unnoticed. Each call names its file to the heartbeat, and
//! moves few enough bytes that a slow file system still shows progress.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

use crate::activity::{is_interrupted, on_file};

const BYTES_IN_A_CALL: usize = 1 << 20;
/// Data is synced whenever this much has been written, since one sync of a whole checkpoint could take many minutes.
const BYTES_IN_A_SYNC: usize = 256 << 20;
/// The limit on a file that is read whole, such as a config or a tokenizer.
const MAX_SMALL_FILE_BYTES: u64 = 256 << 20;

/// An open file, with the name by which messages refer to it.
pub(crate) struct WatchedFile {
    file: File,
    path: PathBuf,
    unsynced_bytes: AtomicUsize,
}

impl WatchedFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::with_options(path, File::options().read(true))
    }

    pub fn create(path: &Path) -> io::Result<Self> {
        Self::with_options(path, File::options().write(true).create(true).truncate(true))
    }

    /// Opens a regular file or a folder. A FIFO could block for ever, and a device could be endless.
    pub fn with_options(path: &Path, options: &mut OpenOptions) -> io::Result<Self> {
        let opened = Self::open_anything(path, options)?;
        let kind = on_file(path, || opened.file.metadata())?.file_type();
        if kind.is_file() || kind.is_dir() { Ok(opened) } else { Err(not_regular()) }
    }

    /// Opens a file of any kind, without waiting for a FIFO's other end.
    pub(super) fn open_anything(path: &Path, options: &mut OpenOptions) -> io::Result<Self> {
        let file = match on_file(path, || options.custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)) {
            Err(error) if error.raw_os_error() == Some(rustix::io::Errno::NXIO.raw_os_error()) => {
                Err(not_regular())
            }
            opened => opened,
        }?;
        fcntl_setfl(&file, fcntl_getfl(&file)? - OFlags::NONBLOCK)?;
        Ok(Self::new(file, path))
    }

    pub fn new(file: File, path: &Path) -> Self {
        Self { file, path: path.into(), unsynced_bytes: AtomicUsize::new(0) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes any other call on the file.
    pub fn call<T>(&self, call: impl FnOnce(&File) -> T) -> T {
        on_file(&self.path, || call(&self.file))
    }

    pub fn size(&self) -> io::Result<u64> {
        Ok(self.call(File::metadata)?.len())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.call(File::sync_all)
    }

    pub fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        for (part, offset) in bytes.chunks_mut(BYTES_IN_A_CALL).zip((offset..).step_by(BYTES_IN_A_CALL)) {
            self.read_with(|file| file.read_exact_at(part, offset))?;
        }
        Ok(())
    }

    pub fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_scratch_at(bytes, offset)?;
        self.note_written(bytes.len())
    }

    /// Writes data that will never be synced.
    pub fn write_scratch_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        for (part, offset) in bytes.chunks(BYTES_IN_A_CALL).zip((offset..).step_by(BYTES_IN_A_CALL)) {
            self.call(|file| file.write_all_at(part, offset))?;
        }
        Ok(())
    }

    /// Reads the rest of a file that is meant to be small.
    pub(super) fn read_small(self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if self.size()? > MAX_SMALL_FILE_BYTES
            || self.take(MAX_SMALL_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_SMALL_FILE_BYTES
        {
            return Err(io::Error::other(format!(
                "it is larger than the limit of {} MiB",
                MAX_SMALL_FILE_BYTES >> 20
            )));
        }
        Ok(bytes)
    }

    fn read_with<T>(&self, read: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
        if is_interrupted() { Err(io::Error::other("the run is stopping")) } else { self.call(read) }
    }

    fn note_written(&self, bytes: usize) -> io::Result<()> {
        if self.unsynced_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes < BYTES_IN_A_SYNC {
            return Ok(());
        }
        self.unsynced_bytes.store(0, Ordering::Relaxed);
        self.call(File::sync_data)
    }
}

impl Read for WatchedFile {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = bytes.len().min(BYTES_IN_A_CALL);
        self.read_with(|mut file| file.read(&mut bytes[..len]))
    }
}

impl Seek for WatchedFile {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

impl Write for &WatchedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.call(|mut file| file.write(&bytes[..bytes.len().min(BYTES_IN_A_CALL)]))?;
        self.note_written(written).map(|()| written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Write for WatchedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns the content of a small file.
pub(crate) fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    WatchedFile::open(path)?.read_small()
}

/// Returns the content of a small UTF-8 file.
pub(crate) fn read_string(path: &Path) -> io::Result<String> {
    String::from_utf8(read_bytes(path)?).map_err(io::Error::other)
}

pub(super) fn not_regular() -> io::Error {
    io::Error::other("it is a FIFO, a socket or a device, and not a regular file")
}
