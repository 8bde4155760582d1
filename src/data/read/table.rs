//! Reads Parquet and Arrow files. Only the columns in use are decoded, so the others may be of any type.

use std::io::{self, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use polars_core::prelude::{ArrowField, ArrowSchema, PolarsResult};
use polars_core::utils::arrow::array::Array;
use polars_core::utils::arrow::compute::concatenate::concatenate_unchecked;
use polars_core::utils::arrow::io::ipc::read::{
    FileReader, StreamReader, StreamState, read_file_metadata, read_stream_metadata,
};
use polars_io::SerReader;
use polars_io::parquet::read::_internal::to_deserializer;
use polars_io::parquet::read::{FileMetadata, ParquetReader, infer_schema};
use serde_json::Value;

use super::arrow_json::JsonConverter;
use super::arrow_size::check_arrow_expansion;
use super::file::{DataFile, check_expansion, is_compressed, open};
use super::record::{
    MAX_BATCH_BYTES, MAX_BATCH_RECORDS, MAX_RECORD_BYTES, RawBatch, RawRecord, Sink, too_long,
};
use crate::error::{AtPath, Result};
use crate::storage::WatchedFile;

/// A column of a Parquet row group is decoded whole, at 16 bytes or more for each value. Writers make groups of at most
/// about a million rows.
const MAX_VALUES_IN_A_COLUMN_CHUNK: i64 = 10_000_000;
const ARROW_FILE_MAGIC_BYTES: u64 = 8;

#[derive(Clone, Copy)]
pub(super) enum Format {
    Parquet,
    ArrowFile,
    ArrowStream,
}

/// An iterator over row groups or record batches, each of which is one array for each column in use.
type Chunks = Box<dyn Iterator<Item = PolarsResult<Vec<Box<dyn Array>>>>>;

struct Table {
    columns: Vec<String>,
    /// The indices in `columns` of the columns in use, in ascending order.
    used: Vec<usize>,
    chunks: Chunks,
    bytes_are_json: bool,
}

pub(super) fn read(file: &DataFile, format: Format, sink: &mut dyn Sink) -> Result<()> {
    let name = Path::new(&file.name);
    let source = seekable(&file.path).reading(name)?;
    let Table { columns, used, mut chunks, bytes_are_json } =
        catching_panics(name, || open_table(source, format, sink))?;
    let batch = |records| RawBatch { columns: columns.clone(), records, ..RawBatch::default() };
    // An empty batch lets the sink check the columns before any row is decoded.
    sink.take(batch(Vec::new()))?;

    let needed = sink.needs(&columns);
    let media = sink.media(&columns);
    let mut records = Vec::new();
    let mut bytes = 0;
    let mut line = 0;
    while let Some(arrays) = catching_panics(name, || chunks.next().transpose())? {
        for row in 0..arrays.first().map_or(0, |array| array.len()) {
            let mut converter = JsonConverter { bytes_are_json, size: 0, is_media: false, media_size: 0 };
            let cell = |(&column, array): (&usize, &dyn Array)| match converter.cell_of_column(
                array,
                row,
                media.contains(&columns[column]),
            ) {
                Some(value) => Ok((columns[column].clone(), value)),
                None if media.contains(&columns[column]) => Ok((columns[column].clone(), true.into())),
                None if !needed.contains(&columns[column]) => Ok((columns[column].clone(), Value::Null)),
                None => Err(format!("the column `{}` holds neither text nor messages", columns[column])),
            };
            let fields = used.iter().zip(arrays.iter().map(Box::as_ref)).map(cell).collect();
            bytes += converter.size + converter.media_size;
            line += 1;
            records.push(RawRecord {
                line,
                fields: if converter.size > MAX_RECORD_BYTES { Err(too_long()) } else { fields },
            });
            if records.len() == MAX_BATCH_RECORDS || bytes > MAX_BATCH_BYTES {
                sink.take(batch(std::mem::take(&mut records)))?;
                if sink.is_full() {
                    return Ok(());
                }
                bytes = 0;
            }
        }
    }
    sink.take(batch(records))
}

/// Reads the file's schema, asks the sink which columns it uses, and prepares to decode only those.
fn open_table(mut source: WatchedFile, format: Format, sink: &dyn Sink) -> PolarsResult<Table> {
    let choose = |schema: &ArrowSchema| {
        let columns: Vec<_> = schema.iter_names().map(ToString::to_string).collect();
        let wanted = [sink.uses(&columns), sink.media(&columns)].concat();
        let used: Vec<_> = (0..columns.len()).filter(|&index| wanted.contains(&columns[index])).collect();
        (columns, used)
    };
    source.rewind()?;
    Ok(match format {
        Format::ArrowFile => {
            check_arrow_expansion(&source, ARROW_FILE_MAGIC_BYTES)?;
            let metadata = read_file_metadata(&mut source)?;
            let (columns, used) = choose(&metadata.schema);
            let batches = FileReader::new(source, metadata, Some(used.clone()), None);
            Table {
                columns,
                used,
                chunks: Box::new(batches.map(|batch| Ok(batch?.into_arrays()))),
                bytes_are_json: false,
            }
        }
        Format::ArrowStream => {
            check_arrow_expansion(&source, 0)?;
            let metadata = read_stream_metadata(&mut source)?;
            let (columns, used) = choose(&metadata.schema);
            let chunks = StreamReader::new(source, metadata, Some(used.clone())).map(|state| match state? {
                StreamState::Some(batch) => Ok(batch.into_arrays()),
                StreamState::Waiting => Err(io::Error::other("it ends too soon").into()),
            });
            Table { columns, used, chunks: Box::new(chunks), bytes_are_json: false }
        }
        Format::Parquet => {
            let mut metadata =
                source.call(|file| ParquetReader::new(file.try_clone()?).get_metadata().cloned())?;
            // Without the writer's hints, a column of categories is read as the text that it is stored as.
            let hints = Arc::make_mut(&mut metadata).key_value_metadata.take().unwrap_or_default();
            let bytes_are_json = hints
                .iter()
                .filter_map(|hint| hint.value.as_ref())
                .any(|hint| hint.contains(r#""_type": "Json""#));

            let schema = infer_schema(&metadata)?;
            let (columns, used) = choose(&schema);
            let fields: Vec<_> =
                used.iter().filter_map(|&index| Some(schema.get_at_index(index)?.1.clone())).collect();
            let chunks = (0..metadata.row_groups.len()).map(move |group| {
                fields.iter().map(|field| read_column(&source, &metadata, group, field)).collect()
            });
            Table { columns, used, chunks: Box::new(chunks), bytes_are_json }
        }
    })
}

/// Decodes one column of a Parquet row group. Unlike a polars `Series`, an Arrow array can be of any type, whichever
/// features polars was built with.
fn read_column(
    source: &WatchedFile,
    metadata: &FileMetadata,
    group: usize,
    field: &ArrowField,
) -> PolarsResult<Box<dyn Array>> {
    let file_length = source.size()?;
    let mut chunks = Vec::new();
    for chunk in metadata.row_groups[group].columns_under_root_iter(&field.name).into_iter().flatten() {
        let range = chunk.byte_range();
        check_expansion(range.end.saturating_sub(range.start), chunk.uncompressed_size() as u64)?;
        if chunk.num_values() > MAX_VALUES_IN_A_COLUMN_CHUNK {
            return Err(io::Error::other(format!(
                "a row group has {} values of `{}`, and the limit is {MAX_VALUES_IN_A_COLUMN_CHUNK}. Save it with a smaller row_group_size",
                chunk.num_values(),
                field.name
            )).into());
        }
        let mut bytes = vec![0; range.end.min(file_length).saturating_sub(range.start) as usize];
        source.read_exact_at(&mut bytes, range.start)?;
        chunks.push((chunk, bytes.into()));
    }
    let (mut arrays, _) = to_deserializer(chunks, field.clone(), None)?;
    if arrays.len() == 1 { Ok(arrays.remove(0)) } else { concatenate_unchecked(&arrays) }
}

/// Opens the file itself, or a temporary decompressed copy if it is compressed, since the readers must seek.
fn seekable(path: &Path) -> io::Result<WatchedFile> {
    let mut file = WatchedFile::open(path)?;
    let mut start = [0; 4];
    io::Read::read_exact(&mut file, &mut start)?;
    if is_compressed(&start) {
        file = WatchedFile::new(tempfile::tempfile()?, &std::env::temp_dir());
        io::copy(&mut open(path)?, &mut file)?;
    }
    Ok(file)
}

/// Runs `read` and turns a panic into an error. polars panics on some damaged files, and on types that it was built
/// without.
fn catching_panics<T>(name: &Path, read: impl FnOnce() -> PolarsResult<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(read));
    outcome
        .map_err(|_| "it is damaged, or a column in use has a type other than plain text or messages")
        .reading(name)?
        .reading(name)
}
