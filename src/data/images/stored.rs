//! The images of a token store: a list of them all, and the bytes of those that came inside the data files.
//!
//! A store's name in the cache follows from the data files alone. So its list also has the state of each file that a row names, and
//! a store whose images have changed does not open.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::catalog::{CatalogedImage, ImageBytes, hash_of};
use super::processor::{ImageLayout, ImageProcessor, RowImage};
use super::reference::{ImageFolder, describe, read_image_file};
use crate::activity;
use crate::error::{AtPath, Error, Result};
use crate::storage::{WatchedFile, fingerprint, fingerprint_file, read_json, write_json};

const LIST: &str = "images.json";
const BYTES: &str = "images.bin";
/// A younger file is hashed every time, since a write within the same tick of a coarse clock would not change its times.
const MIN_STAMPED_AGE: Duration = Duration::from_secs(3);

#[derive(Default, Serialize, Deserialize)]
pub(in crate::data) struct StoredImages {
    processor: String,
    /// The folder of each data file, since the rows that rewards get have full paths.
    folders: Vec<String>,
    bytes_fingerprint: String,
    /// The distinct images, in the order of their numbers.
    images: Vec<StoredImage>,
    files: Vec<NamedFile>,
}

#[derive(Serialize, Deserialize)]
struct StoredImage {
    hash: u128,
    tokens: usize,
    place: Place,
}

#[derive(Serialize, Deserialize)]
enum Place {
    /// The image is the file with this index in `StoredImages::files`.
    File(usize),
    Bytes(Range<u64>),
}

/// A file that a row names.
#[derive(Serialize, Deserialize)]
struct NamedFile {
    data_file: usize,
    reference: String,
    stamp: Option<[i64; 4]>,
    /// A file that could not be read has no hash.
    hash: Option<u128>,
}

/// Reads the images of rows while a store is built.
pub(in crate::data) struct ImageWriter<'run> {
    processor: &'run dyn ImageProcessor,
    folders: &'run [ImageFolder],
    stored: StoredImages,
    bytes: WatchedFile,
    bytes_written: u64,
    by_hash: HashMap<u128, Result<RowImage, String>>,
    /// Images of one size have one layout, whose text can be long.
    layouts: HashSet<Arc<ImageLayout>>,
    /// The index in `StoredImages::files` of each file, by its data file and its reference.
    files: HashMap<(usize, String), usize>,
}

impl<'run> ImageWriter<'run> {
    /// `folders` has the folder of each data file.
    pub fn new(
        store: &Path,
        processor: &'run dyn ImageProcessor,
        folders: &'run [ImageFolder],
    ) -> Result<Self> {
        let stored = StoredImages {
            processor: processor.fingerprint()?,
            folders: names_of(folders),
            ..StoredImages::default()
        };
        let bytes = WatchedFile::create(&store.join(BYTES)).writing(store)?;
        let (by_hash, layouts, files) = Default::default();
        Ok(Self { processor, folders, stored, bytes, bytes_written: 0, by_hash, layouts, files })
    }

    /// Returns the image or the fault of each of `references`, which come from the data file with this index.
    pub fn read<'row>(
        &mut self,
        data_file: usize,
        references: impl Iterator<Item = &'row String>,
    ) -> Result<HashMap<String, Result<RowImage, String>>> {
        let mut hashes = Vec::new();
        let mut new: Vec<(u128, Vec<u8>, Option<usize>)> = Vec::new();
        for reference in references {
            let path = self.folders[data_file].file_of(reference).ok().flatten();
            let stamp = path.as_deref().and_then(stamp_of);
            let read = self.folders[data_file].read(reference).map(|bytes| (hash_of(&bytes), bytes));
            let hash = read.as_ref().map(|(hash, _)| *hash).map_err(String::clone);
            let file = path.map(|_| {
                let files = &mut self.stored.files;
                *self.files.entry((data_file, reference.clone())).or_insert_with(|| {
                    files.push(NamedFile {
                        data_file,
                        reference: reference.clone(),
                        stamp,
                        hash: hash.clone().ok(),
                    });
                    files.len() - 1
                })
            });
            if let Ok((hash, bytes)) = read
                && !self.by_hash.contains_key(&hash)
                && new.iter().all(|(other, ..)| *other != hash)
            {
                new.push((hash, bytes, file));
            }
            hashes.push((reference, hash));
        }

        let all_bytes: Vec<_> = new.iter().map(|(_, bytes, _)| &bytes[..]).collect();
        let layouts = if new.is_empty() { Vec::new() } else { self.processor.layouts(&all_bytes)? };
        for ((hash, bytes, file), layout) in new.iter().zip(layouts) {
            let image = match layout {
                Ok(layout) => Ok(self.add(*hash, layout, bytes, *file)?),
                Err(reason) => Err(reason),
            };
            self.by_hash.insert(*hash, image);
        }
        let image_of = |(reference, hash): (&String, Result<u128, String>)| {
            let named = |reason| format!("{}: {reason}", describe(reference));
            (reference.clone(), hash.and_then(|hash| self.by_hash[&hash].clone().map_err(named)))
        };
        Ok(hashes.into_iter().map(image_of).collect())
    }

    fn add(
        &mut self,
        hash: u128,
        layout: ImageLayout,
        bytes: &[u8],
        file: Option<usize>,
    ) -> Result<RowImage> {
        let place = match file {
            Some(index) => Place::File(index),
            None => {
                let start = self.bytes_written;
                self.bytes.write_all_at(bytes, start).writing(self.bytes.path())?;
                self.bytes_written += bytes.len() as u64;
                Place::Bytes(start..self.bytes_written)
            }
        };
        self.stored.images.push(StoredImage { hash, tokens: layout.tokens, place });
        let layout = self.layouts.get(&layout).cloned().unwrap_or_else(|| Arc::new(layout));
        self.layouts.insert(layout.clone());
        Ok(RowImage { number: self.stored.images.len() as u32 - 1, hash, layout })
    }

    pub fn finish(mut self, cache_dir: &Path) -> Result<()> {
        self.stored.bytes_fingerprint = fingerprint_file(self.bytes.path(), cache_dir)?;
        write_json(&self.bytes.path().with_file_name(LIST), &self.stored)
    }
}

impl StoredImages {
    /// Opens the images of the `store`, and fails unless they are what reading the rows again would give. Returns them with a
    /// hash of their content and of their processing.
    pub fn open(
        store: &Path,
        processor: &dyn ImageProcessor,
        folders: &[ImageFolder],
        cache_dir: &Path,
    ) -> Result<(Vec<CatalogedImage>, String)> {
        let stored: Self = read_json(&store.join(LIST))?;
        let bytes = store.join(BYTES);
        if stored.processor != processor.fingerprint()?
            || stored.bytes_fingerprint != fingerprint_file(&bytes, cache_dir)?
            || (!stored.files.is_empty() && stored.folders != names_of(folders))
        {
            return Err("its images are of another processor or folder, or are damaged").reading(store);
        }
        let mut paths = Vec::new();
        for NamedFile { data_file, reference, stamp, hash } in &stored.files {
            activity::advance();
            let path = folders[*data_file].file_of(reference).map_err(Error::Input)?.unwrap_or_default();
            let is_untouched = stamp.is_some() && *stamp == stamp_of(&path);
            if !is_untouched && *hash != read_image_file(&path).ok().map(|bytes| hash_of(&bytes)) {
                return Err("it has changed while the rows were being read").reading(&path);
            }
            paths.push(path);
        }

        let of_files: Vec<_> = stored.files.iter().map(|file| file.hash).collect();
        let content = fingerprint(&(&stored.processor, of_files));
        let bytes = Rc::new(WatchedFile::open(&bytes).reading(&bytes)?);
        let cataloged = |StoredImage { hash, tokens, place }| {
            let bytes = match place {
                Place::File(index) => ImageBytes::File(paths[index].clone()),
                Place::Bytes(range) => ImageBytes::Stored(bytes.clone(), range),
            };
            CatalogedImage::new(hash, &stored.processor, tokens, bytes)
        };
        Ok((stored.images.into_iter().map(cataloged).collect(), content))
    }
}

/// A temporary folder has another name each time, and no row that is stored has that name.
fn names_of(folders: &[ImageFolder]) -> Vec<String> {
    folders.iter().filter(|own| !own.is_temporary).map(|own| own.path.to_string_lossy().into()).collect()
}

/// Returns numbers of which one changes whenever the file does, so that most files need not be read again.
fn stamp_of(path: &Path) -> Option<[i64; 4]> {
    let file = path.metadata().ok()?;
    let is_settled = file.modified().ok()?.elapsed().ok()? >= MIN_STAMPED_AGE;
    is_settled.then(|| [file.ino() as i64, file.len() as i64, file.ctime(), file.ctime_nsec()])
}
