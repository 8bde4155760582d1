//! Qwen4's table of n-gram embeddings in its files: the hash from an n-gram to its rows, and the reading of those.

use tch::{Kind, Tensor};

use super::tensor_set::TensorSet;
use crate::error::{Result, bad_input};
use crate::model::ngram_table::{NgramShape, RowReader};

struct StoredTable {
    files: TensorSet,
    /// The name and the first row of each tensor that holds a part of the table.
    parts: Vec<(String, usize)>,
    /// The factor of each of an n-gram's tokens, newest first.
    multipliers: Vec<i64>,
    /// The number of each head's rows, and its first.
    sizes: Vec<i64>,
    offsets: Vec<i64>,
}

/// Opens the table that the `files` hold in `module`.
pub(super) fn row_reader(files: TensorSet, module: &str, shape: NgramShape) -> Result<RowReader> {
    let table = StoredTable::open(files, module, shape)?;
    Ok(Box::new(move |ngrams| {
        let rows: Vec<_> = ngrams.iter().flat_map(|ngram| table.rows_of(ngram, shape.heads)).collect();
        table.read(&rows, shape.width / shape.all_heads())
    }))
}

impl StoredTable {
    fn open(files: TensorSet, module: &str, shape: NgramShape) -> Result<Self> {
        let integers = |name: &str, count: usize| -> Result<Vec<i64>> {
            let name = format!("{module}.{name}");
            let file = files.file_of(&name)?;
            if files.shape(&name)? != [count] || file.info(&name)?.dtype != safetensors::Dtype::I64 {
                bad_input!("{name} must have {count} int64 values");
            }
            Ok(file.read_as(&name, Kind::Int64, 0..count)?.try_into()?)
        };
        let multipliers = integers("layer_multipliers", shape.longest)?;
        let sizes = integers("ngram_heads_vocab_sizes", shape.all_heads())?;
        let offsets = integers("ngram_heads_offsets", shape.all_heads())?;

        let shards = (0..).map(|index| format!("{module}.ngram_embedding.shard_{index}.weight"));
        let mut names: Vec<_> = shards.take_while(|name| files.has(name)).collect();
        if names.is_empty() {
            names.push(format!("{module}.ngram_embedding.weight"));
        }
        let (mut parts, mut rows, mut dtype) = (Vec::new(), 0, None);
        for name in names {
            let columns = shape.width / shape.all_heads();
            let own_rows = match files.file_of(&name)?.describe(&name)? {
                (&[own_rows, own_columns], kind)
                    if own_columns == columns && *dtype.get_or_insert(kind) == kind =>
                {
                    own_rows
                }
                (other, _) => bad_input!(
                    "{name} is {other:?}, but must have {columns} columns, and the dtype of the table's other shards"
                ),
            };
            parts.push((name, rows));
            rows += own_rows;
        }
        let is_inside = |(&size, &offset): (&i64, &i64)| {
            size > 0 && offset >= 0 && offset.saturating_add(size) <= rows as i64
        };
        if !sizes.iter().zip(&offsets).all(is_inside) {
            bad_input!(
                "the n-gram table of {module} has {rows} rows, which are too few for its heads. A shard may be missing"
            );
        }
        Ok(Self { files, parts, multipliers, sizes, offsets })
    }

    /// Yields the row of each head, for the n-grams of two tokens first.
    fn rows_of(&self, ngram: &[u32], heads: usize) -> impl Iterator<Item = usize> {
        let hashes = ngram.iter().zip(&self.multipliers).scan(0, |hash, (&token, multiplier)| {
            *hash ^= multiplier.wrapping_mul(token.into());
            Some(*hash)
        });
        let by_head = hashes.skip(1).flat_map(move |hash| std::iter::repeat_n(hash, heads));
        by_head
            .zip(self.sizes.iter().zip(&self.offsets))
            .map(|(hash, (&size, offset))| (hash.rem_euclid(size) + offset) as usize)
    }

    fn read(&self, rows: &[usize], columns: usize) -> Result<Tensor> {
        let place_of = |&row: &usize| {
            let (name, first) = &self.parts[self.parts.partition_point(|&(_, first)| first <= row) - 1];
            (name.as_str(), (row - first) * columns)
        };
        self.files.read_scattered(&self.parts[0].0, &rows.iter().map(place_of).collect::<Vec<_>>(), columns)
    }
}
