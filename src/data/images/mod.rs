//! The images of rows, from the cell that names one to the number that its tokens hold.
//!
//! reference.rs reads the bytes that a path or a data URI stands for. An `ImageProcessor` (processor.rs), which the model provides, says
//! which tokens they become. stored.rs keeps the images of a token store, and notices when their files change. An `ImageCatalog`
//! (catalog.rs) numbers all images of a command, and finds their bytes again when a pass needs their embeddings.

mod catalog;
mod processor;
mod reference;
mod stored;

pub(crate) use catalog::ImageCatalog;
pub(super) use processor::RowImage;
pub(crate) use processor::{ImageLayout, ImageProcessor};
pub(crate) use reference::data_uri_of;
pub(super) use reference::{ImageFolder, as_data_uri};
pub(super) use stored::{ImageWriter, StoredImages};
