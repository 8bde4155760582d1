//! What the data layer needs of a model's image processor.

use std::sync::Arc;

use serde::Deserialize;

use super::catalog::{CatalogedImage, ImageBytes, ImageCatalog, hash_of};
use super::reference::{ImageFolder, describe};
use crate::error::{Error, Result};

pub(crate) trait ImageProcessor {
    /// Returns the catalog in which the command's images get their numbers.
    fn catalog(&self) -> &ImageCatalog;

    /// Returns whether rows may name files on this machine.
    fn reads_paths(&self) -> bool;

    /// Returns a hash of all that decides how an image is processed.
    fn fingerprint(&self) -> Result<String>;

    /// Returns the layout of each of these image files, or the reason why it cannot be used.
    fn layouts(&self, images: &[&[u8]]) -> Result<Vec<Result<ImageLayout, String>>>;
}

/// The tokens that a processor makes of one image.
#[derive(Deserialize, PartialEq, Eq, Hash)]
pub(crate) struct ImageLayout {
    /// The text that a chat template prints for an image.
    pub mark: String,
    /// The text that replaces `mark`. It has the placeholders, and any markup around and between them.
    pub text: String,
    /// The id of the placeholder token, which the image's embeddings replace.
    pub placeholder: u32,
    /// The number of placeholders.
    pub tokens: usize,
    /// The number of placeholders in a row of the image's grid.
    pub columns: usize,
}

/// One of a row's images, once it has been read.
#[derive(Clone)]
pub(in crate::data) struct RowImage {
    pub number: u32,
    pub hash: u128,
    pub layout: Arc<ImageLayout>,
}

impl RowImage {
    /// Reads the images of a prompt that comes from no file, and adds them to the catalog.
    pub fn read_all(references: &[String], processor: &dyn ImageProcessor) -> Result<Vec<Self>> {
        let mut images = Vec::new();
        for reference in references {
            let bytes = ImageFolder::default().read(reference).map_err(Error::Input)?;
            let (hash, catalog) = (hash_of(&bytes), processor.catalog());
            let layout = processor.layouts(&[&bytes])?.pop().unwrap_or(Err(String::new()));
            let layout =
                layout.map_err(|reason| Error::Input(format!("{}: {reason}", describe(reference))))?;
            let image =
                CatalogedImage::new(hash, &processor.fingerprint()?, layout.tokens, ImageBytes::Held(bytes));
            let number = catalog.number_of(hash).unwrap_or_else(|| catalog.add([image]));
            images.push(Self { number, hash, layout: Arc::new(layout) });
        }
        Ok(images)
    }
}
