//! Qwen4's table of n-gram embeddings, which stays in its files and is never trained.
//!
//! At its published size the table has 95 GiB, of which a token reads 16 rows. Those depend on the tokens alone, so the host reads them
//! before a pass, and they go to the device with the pack's other uploads. An export copies the table unchanged.

use std::cell::OnceCell;

use tch::{Kind, Tensor};

use crate::error::{Error, Result};
use crate::ops::random;
use crate::pack::{Pack, Upload, text_or};

/// This is the deviation of a randomly initialised table's rows.
const DEVIATION: f32 = 0.02;

#[derive(Clone, Copy)]
pub(in crate::model) struct NgramShape {
    /// The most tokens in an n-gram. The fewest are two.
    pub longest: usize,
    /// The number of rows that each n-gram is hashed to.
    pub heads: usize,
    /// The width of all of a token's rows together.
    pub width: usize,
    /// No n-gram reaches back past this token.
    pub end_token: u32,
}

pub(in crate::model) struct NgramTable {
    /// The name of the module that holds the table and the constants of its hash.
    pub module: String,
    pub shape: NgramShape,
    /// The table once its model has been loaded.
    reader: OnceCell<RowReader>,
}

/// Maps each token's n-gram, newest token first, to its rows of the table.
pub(super) type RowReader = Box<dyn Fn(&[Vec<u32>]) -> Result<Tensor>>;

impl NgramShape {
    pub fn all_heads(self) -> usize {
        (self.longest - 1) * self.heads
    }
}

impl NgramTable {
    pub fn new(module: String, shape: NgramShape) -> Self {
        Self { module, shape, reader: OnceCell::new() }
    }

    /// Gives the table its rows, which are random without a `reader`.
    pub fn open(&self, reader: Option<RowReader>) {
        let width = self.shape.width;
        let draw = move |ngram: &Vec<u32>| {
            random::normal(
                ngram.iter().fold(0, |key, &token| random::bits(key, token.into())),
                0..width,
                DEVIATION,
            )
        };
        let at_random = move |ngrams: &[Vec<u32>]| {
            Ok(Tensor::f_cat(&ngrams.iter().map(draw).collect::<Result<Vec<_>>>()?, 0)?)
        };
        // Models on one base share the table, and the first of them opens it.
        let _ = self.reader.set(reader.unwrap_or(Box::new(at_random)));
    }

    /// Returns the upload of the rows of each of this rank's tokens, side by side. An image's tokens count as the `placeholder`.
    pub fn upload<'pass>(&'pass self, pack: &'pass Pack, kind: Kind, placeholder: u32) -> Upload<'pass> {
        Upload::new("the n-grams' embeddings", &self.module, move || {
            let Some(reader) = self.reader.get() else {
                return Err(Error::Failure("an n-gram table was not opened, which is a bug in zrl".into()));
            };
            let ngrams = &mut self.ngrams(pack)[pack.own_tokens()];
            ngrams.iter_mut().flatten().for_each(|token| *token = text_or(*token, placeholder));
            Ok(vec![reader(ngrams)?.f_to_kind(kind)?.f_view([-1, self.shape.width as i64])?])
        })
    }

    /// Returns each token with those before it, newest first. From an earlier end token on, and before the first token, all are that one.
    fn ngrams(&self, pack: &Pack) -> Vec<Vec<u32>> {
        let NgramShape { longest, end_token, .. } = self.shape;
        let mut ngrams = Vec::new();
        for (index, segment) in pack.segments.iter().enumerate() {
            let mut tokens = pack.tokens_before(index);
            for &token in &pack.tokens[segment.tokens.clone()] {
                let earlier = tokens.iter().rev().copied().take_while(|&earlier| earlier != end_token);
                ngrams.push(
                    [token]
                        .into_iter()
                        .chain(earlier)
                        .chain(std::iter::repeat(end_token))
                        .take(longest)
                        .collect(),
                );
                tokens.push(token);
            }
        }
        ngrams
    }
}
