//! Parquet and Arrow files. Only the columns in use are decoded, so the others may be of any type.

use std::fs::File;
use std::io::{self, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use polars_core::prelude::{AnyValue, DataFrame, PolarsResult};
use polars_io::SerReader;
use polars_io::prelude::{IpcReader, IpcStreamReader, ParquetReader};
use serde_json::Value;

use super::{Batch, DataFile, Fields, LONGEST_RECORD, RECORDS_IN_A_BATCH, Record, Sink, open, too_long};
use crate::error::{AtPath, Result};

#[derive(Clone, Copy)]
pub(super) enum Format {
    Parquet,
    ArrowFile,
    ArrowStream,
}

pub(super) fn read(file: &DataFile, format: Format, sink: &mut dyn Sink) -> Result<()> {
    let name = Path::new(&file.name);
    let source = seekable(&file.path).reading(name)?;
    let rewound = || (&source).rewind().and_then(|()| source.try_clone());
    let schema = guarded(name, || match format {
        Format::Parquet => ParquetReader::new(rewound()?).schema(),
        Format::ArrowFile => IpcReader::new(rewound()?).schema(),
        Format::ArrowStream => IpcStreamReader::new(rewound()?).arrow_schema().map(Into::into),
    })?;
    let columns: Vec<_> = schema.iter_names().map(ToString::to_string).collect();
    sink.take(Batch { columns: columns.clone(), ..Batch::default() })?;
    let used = sink.uses(&columns);
    let used = || Some(columns.iter().filter(|column| used.contains(column)).cloned().collect());

    let mut records_so_far = 0;
    let mut emit = |table: DataFrame| {
        for start in (0..table.height()).step_by(RECORDS_IN_A_BATCH) {
            let rows = guarded(name, || rows(&table.slice(start as i64, RECORDS_IN_A_BATCH)))?;
            let records: Vec<_> =
                (records_so_far + 1..).zip(rows).map(|(line, fields)| Record { line, fields }).collect();
            records_so_far += records.len() as u64;
            sink.take(Batch { columns: columns.clone(), records, has_lines: false })?;
        }
        Ok(())
    };
    match format {
        Format::ArrowFile => {
            emit(guarded(name, || IpcReader::new(rewound()?).with_columns(used()).finish())?)
        }
        Format::ArrowStream => {
            emit(guarded(name, || IpcStreamReader::new(rewound()?).with_columns(used()).finish())?)
        }
        Format::Parquet => {
            let mut metadata = guarded(name, || ParquetReader::new(rewound()?).get_metadata().cloned())?;
            // Without the writer's hints, a column of categories is read as the text that it is stored as.
            Arc::make_mut(&mut metadata).key_value_metadata = None;
            let mut start = 0;
            for rows in metadata.row_groups.iter().map(|group| group.num_rows()) {
                emit(guarded(name, || {
                    let mut reader = ParquetReader::new(rewound()?);
                    reader.set_metadata(metadata.clone());
                    reader.with_columns(used()).with_slice(Some((start, rows))).finish()
                })?)?;
                start += rows;
            }
            Ok(())
        }
    }
}

/// The file itself, or a temporary copy if it must be decompressed.
fn seekable(path: &Path) -> io::Result<File> {
    let (mut file, mut start) = (File::open(path)?, [0; 2]);
    io::Read::read_exact(&mut file, &mut start)?;
    if start == [0x1f, 0x8b] {
        file = tempfile::tempfile()?;
        io::copy(&mut open(path)?, &mut file)?;
    }
    Ok(file)
}

/// polars panics on some damaged files, and on types that it was built without.
fn guarded<T>(name: &Path, read: impl FnOnce() -> PolarsResult<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(read));
    outcome
        .map_err(|_| "it is damaged, or a column in use has a type other than plain text or messages")
        .reading(name)?
        .reading(name)
}

fn rows(table: &DataFrame) -> PolarsResult<Vec<Result<Fields, String>>> {
    let mut rows = vec![(Fields::new(), 0); table.height()];
    for column in table.columns() {
        for ((fields, bytes), cell) in rows.iter_mut().zip(column.as_materialized_series().rechunk().iter()) {
            fields.insert(column.name().to_string(), json(cell, bytes));
        }
    }
    Ok(rows
        .into_iter()
        .map(|(fields, bytes)| if bytes > LONGEST_RECORD { Err(too_long()) } else { Ok(fields) })
        .collect())
}

/// Adds the size of the cell's text to `bytes`.
fn json(cell: AnyValue, bytes: &mut usize) -> Value {
    let text = match &cell {
        AnyValue::Binary(text) => std::str::from_utf8(text).ok(),
        other => other.get_str(),
    };
    if let Some(text) = text {
        *bytes += text.len();
        return text.into();
    }
    match cell {
        AnyValue::Null => Value::Null,
        AnyValue::Boolean(truth) => truth.into(),
        AnyValue::List(items) => items.rechunk().iter().map(|item| json(item, bytes)).collect(),
        AnyValue::Struct(..) => json(cell.into_static(), bytes),
        // A struct has every key that any row has, with null where this row had none.
        AnyValue::StructOwned(parts) => {
            let present = parts.1.iter().zip(parts.0).filter(|(_, value)| !value.is_null());
            present.map(|(field, value)| (field.name.to_string(), json(value, bytes))).collect()
        }
        number if number.is_integer() => number.extract::<i64>().into(),
        number if number.is_float() => number.extract::<f64>().into(),
        // Neither text nor messages, for which the row is refused.
        _ => Value::Object(Fields::new()),
    }
}
