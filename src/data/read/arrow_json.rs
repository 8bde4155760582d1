//! Converts the cells of Arrow arrays to JSON values.

use polars_core::utils::arrow::array::{
    Array, BinaryArray, BinaryViewArray, BooleanArray, DictionaryArray, FixedSizeListArray, ListArray,
    MapArray, PrimitiveArray, StructArray, Utf8Array, Utf8ViewArray,
};
use polars_core::utils::arrow::datatypes::ArrowDataType;
use serde_json::Value;

use crate::data::images::as_data_uri;

/// The Arrow extension type that marks JSON text. `datasets` stores a value so where rows differ in its shape.
const JSON_EXTENSION: &str = "arrow.json";

/// Converts the cells of one row, and measures their text.
pub(super) struct JsonConverter {
    /// Whether binary cells hold JSON text. polars reads Parquet's JSON columns as plain bytes.
    pub bytes_are_json: bool,
    /// The total bytes of the text converted so far.
    pub size: usize,
    /// Whether the current cell is in a column of media, whose binary values become data URIs.
    pub is_media: bool,
    /// The total bytes of those, which do not count towards the limit on a row.
    pub media_size: usize,
}

/// Returns `$value` from the enclosing function if `$array` is of one of these types.
macro_rules! return_if_type {
    ($array:ident: $($kind:ty),+ => $value:expr) => {
        $(if let Some($array) = $array.as_any().downcast_ref::<$kind>() {
            return $value;
        })+
    };
}

impl JsonConverter {
    /// Returns `array[row]` as JSON, or `None` if its type is neither text, a number, nor made of those.
    pub fn cell_of_column(&mut self, array: &dyn Array, row: usize, is_media: bool) -> Option<Value> {
        self.is_media = is_media;
        self.cell(array, row)
    }

    fn cell(&mut self, array: &dyn Array, row: usize) -> Option<Value> {
        if array.is_null(row) || *array.dtype() == ArrowDataType::Null {
            return Some(Value::Null);
        }
        let is_json =
            matches!(array.dtype(), ArrowDataType::Extension(extension) if extension.name == JSON_EXTENSION);
        return_if_type!(array: Utf8ViewArray, Utf8Array<i32>, Utf8Array<i64> => self.text(array.value(row), is_json));
        return_if_type!(array: BinaryViewArray, BinaryArray<i32>, BinaryArray<i64> => {
            self.bytes(array.value(row))
        });
        return_if_type!(array: BooleanArray, PrimitiveArray<i8>, PrimitiveArray<i16>, PrimitiveArray<i32>, PrimitiveArray<i64>,
            PrimitiveArray<u8>, PrimitiveArray<u16>, PrimitiveArray<u32>, PrimitiveArray<u64>, PrimitiveArray<f32>,
            PrimitiveArray<f64> => Some(array.value(row).into()));
        if let ArrowDataType::Decimal(_, scale) = *array.dtype() {
            return_if_type!(array: PrimitiveArray<i128> => Some((array.value(row) as f64 / 10_f64.powi(scale as i32)).into()));
        }
        return_if_type!(array: DictionaryArray<i8>, DictionaryArray<i16>, DictionaryArray<i32>, DictionaryArray<u8>,
            DictionaryArray<u32> => self.cell(array.values().as_ref(), array.key_value(row)));
        return_if_type!(array: ListArray<i32>, ListArray<i64>, FixedSizeListArray, MapArray => {
            let items = array.value(row);
            (0..items.len()).map(|index| self.cell(items.as_ref(), index)).collect()
        });
        return_if_type!(array: StructArray => {
            // A struct has every key that any row has, with null where this row had none.
            let parts = array.fields().iter().zip(array.values()).filter(|(_, values)| !values.is_null(row));
            parts.map(|(field, values)| Some((field.name.to_string(), self.cell(values.as_ref(), row)?))).collect()
        });
        None
    }

    fn bytes(&mut self, bytes: &[u8]) -> Option<Value> {
        match std::str::from_utf8(bytes) {
            Ok(text) => self.text(text, self.bytes_are_json && !self.is_media),
            Err(_) if self.is_media => {
                self.media_size += bytes.len();
                Some(as_data_uri(bytes).into())
            }
            Err(_) => None,
        }
    }

    fn text(&mut self, text: &str, is_json: bool) -> Option<Value> {
        self.size += text.len();
        if is_json { serde_json::from_str(text).ok() } else { Some(text.into()) }
    }
}
