//! Parses rows of CSV into cells, with polars.

use std::io::{self, Cursor};
use std::sync::Arc;

use polars_core::prelude::{DataType, Field, PolarsResult, Schema};
use polars_io::SerReader;
use polars_io::csv::read::CsvReadOptions;

use super::csv_rows::CsvRow;

/// Returns the cells of each of `rows`, none of which may have a fault. Every cell is text, so `007` and `null` stay as written.
pub(super) fn cells_of(rows: &[&CsvRow], delimiter: u8) -> io::Result<Vec<Vec<String>>> {
    let Some(width) = rows.iter().map(|row| row.fields).max() else { return Ok(Vec::new()) };
    // polars looks for a byte order mark or a compressed stream at the start, so a header of its own comes first.
    let mut text = b"header\n".to_vec();
    for row in rows {
        text.extend_from_slice(&row.text[..row.text.len() - 1]);
        text.push(b'\n');
    }

    let parse = || -> PolarsResult<_> {
        let schema: Schema =
            (0..width).map(|index| Field::new(index.to_string().into(), DataType::String)).collect();
        let table = CsvReadOptions::default()
            .with_has_header(false)
            .with_skip_lines(1)
            .with_schema(Some(Arc::new(schema)))
            .with_n_threads(Some(1))
            .map_parse_options(|options| options.with_separator(delimiter))
            .into_reader_with_file_handle(Cursor::new(text))
            .finish()?;
        let mut cells: Vec<_> = rows.iter().map(|row| Vec::with_capacity(row.fields)).collect();
        for (index, column) in table.columns().iter().enumerate() {
            let values = column.str()?.downcast_iter().flat_map(|chunk| chunk.iter());
            for ((row, own), value) in rows.iter().zip(&mut cells).zip(values) {
                if index < row.fields {
                    own.push(value.unwrap_or_default().to_owned());
                }
            }
        }
        Ok((table.height(), cells))
    };
    match parse().map_err(io::Error::other)? {
        (height, cells) if height == rows.len() => Ok(cells),
        (height, _) => Err(io::Error::other(format!(
            "polars finds {height} of {} rows, which is a bug in zrl",
            rows.len()
        ))),
    }
}
