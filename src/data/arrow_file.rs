//! Helpers for zrl's own Arrow files, which are written once and never changed.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, ArrowPrimitiveType, LargeListArray, PrimitiveArray, RecordBatch};
use arrow_buffer::{Buffer, OffsetBuffer};
use arrow_ipc::convert::try_fb_to_schema;
use arrow_ipc::reader::{FileDecoder, read_footer_length};
use arrow_schema::Field;
use polars_utils::mmap::MMapSemaphore;

use crate::error::{AtPath, Result};
use crate::storage::WatchedFile;

/// Maps the file and returns its batches, which point into the mapping, so that the ranks of a machine share one copy.
/// The caller must have checked the file's fingerprint.
pub(super) fn map(file: &WatchedFile) -> Result<Vec<RecordBatch>> {
    let mapping = file.call(MMapSemaphore::new_from_file).reading(file.path())?;
    decode(&Buffer::from(bytes::Bytes::from_owner(mapping))).ok_or("it is damaged").reading(file.path())
}

/// Returns the batches of an Arrow IPC file without copying them, or `None` if the file is damaged.
pub(super) fn decode(file: &Buffer) -> Option<Vec<RecordBatch>> {
    let (body, trailer) = file.split_last_chunk()?;
    let footer_start = body.len().checked_sub(read_footer_length(*trailer).ok()?)?;
    let footer = arrow_ipc::root_as_footer(&body[footer_start..]).ok()?;
    let decoder = FileDecoder::new(Arc::new(try_fb_to_schema(footer.schema()?).ok()?), footer.version());
    let batch = |block: &arrow_ipc::Block| {
        let len = block.bodyLength() as usize + block.metaDataLength() as usize;
        decoder.read_record_batch(block, &file.slice_with_length(block.offset() as usize, len)).ok()?
    };
    footer.recordBatches()?.iter().map(batch).collect()
}

/// Builds a column with one number in each row.
pub(super) fn numbers<T: ArrowPrimitiveType>(values: impl Iterator<Item = T::Native>) -> ArrayRef {
    Arc::new(PrimitiveArray::<T>::from_iter_values(values))
}

/// Builds a column with a list of numbers in each row.
pub(super) fn lists<T: ArrowPrimitiveType>(lists: impl Iterator<Item = impl AsRef<[T::Native]>>) -> ArrayRef {
    let mut lengths = Vec::new();
    let mut values = Vec::new();
    for list in lists {
        lengths.push(list.as_ref().len());
        values.extend_from_slice(list.as_ref());
    }
    let item = Arc::new(Field::new_list_field(T::DATA_TYPE, false));
    Arc::new(LargeListArray::new(
        item,
        OffsetBuffer::from_lengths(lengths),
        numbers::<T>(values.into_iter()),
        None,
    ))
}

/// Returns one row of a column that `lists` built.
pub(super) fn list_at<T: ArrowPrimitiveType>(column: &ArrayRef, row: usize) -> &[T::Native] {
    let lists = column.as_list::<i64>();
    let offsets = lists.value_offsets();
    &lists.values().as_primitive::<T>().values()[offsets[row] as usize..offsets[row + 1] as usize]
}

/// Returns one row of a column that `numbers` built.
pub(super) fn number_at<T: ArrowPrimitiveType>(column: &ArrayRef, row: usize) -> T::Native {
    column.as_primitive::<T>().value(row)
}
