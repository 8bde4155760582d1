//! The images of one command, by the numbers that their tokens hold. It keeps where each is, and not its pixels.

use std::cell::RefCell;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use xxhash_rust::xxh3::xxh3_128;

use super::reference::read_image_file;
use crate::error::{AtPath, Error, Result};
use crate::storage::WatchedFile;

/// Every rank adds the same images in the same order, so a number means the same on all.
#[derive(Default)]
pub(crate) struct ImageCatalog(RefCell<Vec<CatalogedImage>>);

pub(in crate::data) struct CatalogedImage {
    hash: u128,
    /// A hash of the file and of the processor's settings, which together decide what a tower is given.
    key: u128,
    tokens: usize,
    bytes: ImageBytes,
}

pub(super) enum ImageBytes {
    File(PathBuf),
    /// The image came in a data file, and a token store has it.
    Stored(Rc<WatchedFile>, Range<u64>),
    Held(Vec<u8>),
}

pub(super) fn hash_of(bytes: &[u8]) -> u128 {
    xxh3_128(bytes)
}

impl CatalogedImage {
    /// `processor` is the processor's fingerprint.
    pub(super) fn new(hash: u128, processor: &str, tokens: usize, bytes: ImageBytes) -> Self {
        Self { hash, key: hash_of(format!("{hash} {processor}").as_bytes()), tokens, bytes }
    }
}

impl ImageCatalog {
    /// Adds images, and returns the number of the first.
    pub(in crate::data) fn add(&self, images: impl IntoIterator<Item = CatalogedImage>) -> u32 {
        let all = &mut *self.0.borrow_mut();
        let first = all.len();
        all.extend(images);
        first as u32
    }

    pub(super) fn number_of(&self, hash: u128) -> Option<u32> {
        self.0.borrow().iter().position(|image| image.hash == hash).map(|index| index as u32)
    }

    pub fn clear(&self) {
        self.0.take();
    }

    pub fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    /// Returns a hash that is equal for images of which any one tower gives the same embeddings.
    pub fn key(&self, number: u32) -> u128 {
        self.0.borrow()[number as usize].key
    }

    /// Returns the number of tokens of the largest image.
    pub fn most_tokens(&self) -> usize {
        self.0.borrow().iter().map(|image| image.tokens).max().unwrap_or(0)
    }

    /// Returns an image's file, and fails if that is not what it was when the rows were read.
    pub fn bytes(&self, number: u32) -> Result<Vec<u8>> {
        let image = &self.0.borrow()[number as usize];
        let (path, bytes) = match &image.bytes {
            ImageBytes::Held(bytes) => return Ok(bytes.clone()),
            ImageBytes::File(path) => (path.as_path(), read_image_file(path).map_err(Error::Failure)?),
            ImageBytes::Stored(file, range) => {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                file.read_exact_at(&mut bytes, range.start).reading(file.path())?;
                (file.path(), bytes)
            }
        };
        if hash_of(&bytes) != image.hash {
            return Err(Error::Failure(format!("{} has changed since the rows were read", path.display())));
        }
        Ok(bytes)
    }
}
