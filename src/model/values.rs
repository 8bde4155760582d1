//! The initial values of a model's parameters, which are read from files or drawn from a seed.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::ops::Range;

use serde_json::Value;
use tch::{Device, Kind, Tensor};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::hf::config::text_config;
use super::{Adapter, Fill, ModelSpec, NewRows, Param, ParamRole, WeightFiles};
use crate::error::Result;
use crate::hub::Repo;
use crate::ops::random;
use crate::recipe::Init;
use crate::reporter::Silent;

/// The default `initializer_range` of transformers.
const DEVIATION: f64 = 0.02;
/// An embedding matrix or LM head is averaged this many rows at a time, so that it is never in memory whole.
const ROWS_AT_ONCE: usize = 512;

/// Reads any range of any parameter of a model, so that a rank loads only its own shard.
pub(crate) struct WeightReader<'source> {
    repo: &'source Repo,
    base: &'source ModelSpec,
    adapter: Option<&'source Adapter>,
    /// The base model's config.json.
    config: &'source Value,
    init: Init,
    /// The seed of the base's random weights. An adapter has its own.
    seed: u64,
    /// The base's files are opened on first use, so that loading an adapter touches none of them.
    files: OnceCell<Result<WeightFiles>>,
    /// The mean row of each embedding matrix or LM head that has grown, by name.
    mean_rows: RefCell<HashMap<String, Tensor>>,
}

impl<'source> WeightReader<'source> {
    pub(super) fn new(
        repo: &'source Repo,
        base: &'source ModelSpec,
        adapter: Option<&'source Adapter>,
        config: &'source Value,
        init: Init,
        seed: u64,
    ) -> Self {
        Self {
            repo,
            base,
            adapter,
            config,
            init,
            seed,
            files: OnceCell::new(),
            mean_rows: RefCell::default(),
        }
    }

    /// Returns a range of the flattened parameter, in any floating-point dtype.
    pub fn read(&self, param: &Param, elements: Range<usize>) -> Result<Tensor> {
        match self.adapter.filter(|_| param.is_adapter()) {
            Some(adapter) if param.role == ParamRole::Score && !adapter.config.classifies() => {
                self.read(&param.in_whole_model(), elements)
            }
            Some(adapter) => match (&adapter.saved, param.copy_of) {
                (Some((_, file)), _) => file.read(&param.name, elements),
                (None, Some(vocab_matrix)) if param.role == ParamRole::TokenRows => {
                    let rows =
                        self.rows(&self.base.params[vocab_matrix.0], adapter.extras.tokens_of(vocab_matrix))?;
                    Ok(rows.f_view([-1])?.f_narrow(0, elements.start as i64, elements.len() as i64)?)
                }
                (None, Some(original)) => self.read(&self.base.params[original.0], elements),
                (None, None) => self.draw(param, elements, adapter.seed),
            },
            None if self.init == Init::Random || self.base.is_new(param) => {
                self.draw(param, elements, self.seed)
            }
            None => match self.base.new_rows.as_ref().filter(|_| param.role == ParamRole::VocabMatrix) {
                Some(new_rows) => self.read_grown(param, elements, new_rows),
                None => self.files()?.read(param, elements),
            },
        }
    }

    /// Does what `read` does, but returns the bytes of the blocks of a parameter that stays in its published format.
    pub fn read_for_shard(&self, param: &Param, elements: Range<usize>) -> Result<Tensor> {
        match param.published_format() {
            Some(format) => self.files()?.read_blocks(param, format, elements),
            None => self.read(param, elements),
        }
    }

    /// Returns the rows of an embedding matrix or LM head for `tokens`, of which there must be at least one, in fp32.
    pub(super) fn rows(&self, vocab_matrix: &Param, tokens: &[u32]) -> Result<Tensor> {
        let width = vocab_matrix.shape[1] as usize;
        let mut rows = Vec::new();
        for first in tokens.iter().map(|&token| token as usize * width) {
            rows.push(self.read(vocab_matrix, first..first + width)?.f_to_kind(Kind::Float)?);
        }
        Ok(Tensor::f_stack(&rows, 0)?)
    }

    fn files(&self) -> Result<&WeightFiles> {
        self.files
            .get_or_init(|| WeightFiles::open(self.repo, self.base, &Silent))
            .as_ref()
            .map_err(Clone::clone)
    }

    /// Reads a range of an embedding matrix or LM head whose new rows each start as the mean of the rows before them.
    fn read_grown(&self, vocab_matrix: &Param, elements: Range<usize>, new_rows: &NewRows) -> Result<Tensor> {
        let width = vocab_matrix.shape[1] as usize;
        let clamp = |row: usize| (row * width).clamp(elements.start, elements.end);
        let new = clamp(new_rows.tokens.start)..clamp(new_rows.tokens.end);
        if new.is_empty() {
            return self.files()?.read(vocab_matrix, elements);
        }

        let repeated =
            self.mean_row(vocab_matrix, new_rows.tokens.start)?.f_repeat([(new.len() / width + 2) as i64])?;
        let mut pieces = vec![repeated.f_narrow(0, (new.start % width) as i64, new.len() as i64)?];
        if elements.start < new.start {
            pieces.insert(0, self.files()?.read(vocab_matrix, elements.start..new.start)?);
        }
        if new.end < elements.end {
            pieces.push(self.files()?.read(vocab_matrix, new.end..elements.end)?);
        }
        Ok(Tensor::f_cat(&pieces, 0)?)
    }

    /// Returns the mean of the first rows of an embedding matrix or LM head, in the file's dtype. Every rank sums them in the same order.
    fn mean_row(&self, vocab_matrix: &Param, rows: usize) -> Result<Tensor> {
        if let Some(mean) = self.mean_rows.borrow().get(&vocab_matrix.name) {
            return Ok(mean.shallow_clone());
        }
        let files = self.files()?;
        let width = vocab_matrix.shape[1];
        let mut sum = Tensor::f_zeros([width], (Kind::Double, Device::Cpu))?;
        for first in (0..rows).step_by(ROWS_AT_ONCE) {
            let values = files.read(
                vocab_matrix,
                first * width as usize..rows.min(first + ROWS_AT_ONCE) * width as usize,
            )?;
            sum = sum.f_add(&values.f_view([-1, width])?.f_sum_dim_intlist(0, false, Kind::Double)?)?;
        }
        let mean =
            sum.f_div_scalar(rows.max(1) as f64)?.f_to_kind(files.read(vocab_matrix, 0..1)?.f_kind()?)?;
        self.mean_rows.borrow_mut().insert(vocab_matrix.name.clone(), mean.shallow_clone());
        Ok(mean)
    }

    /// Initialises a range of a parameter from the distribution that transformers or PEFT uses.
    fn draw(&self, param: &Param, elements: Range<usize>, seed: u64) -> Result<Tensor> {
        let key = xxh3_64_with_seed(param.name.as_bytes(), seed);
        let full =
            |value: f64| Ok(Tensor::f_full([elements.len() as i64], value, (Kind::Float, Device::Cpu))?);
        let fill = match param.role {
            ParamRole::Down => {
                return random::uniform_tensor(key, elements, (param.shape[1] as f32).sqrt().recip());
            }
            ParamRole::Gain => Fill::Ones,
            ParamRole::Bias | ParamRole::Up => Fill::Zeros,
            ParamRole::Plain(fill) | ParamRole::Buffer(fill) => fill,
            ParamRole::VocabMatrix
            | ParamRole::TokenRows
            | ParamRole::Linear
            | ParamRole::Expert
            | ParamRole::Router
            | ParamRole::Score => Fill::Normal,
        };
        match fill {
            Fill::Zeros => full(0.0),
            Fill::Ones => full(1.0),
            Fill::LogRate => {
                Ok(random::uniform_tensor(key, elements, 7.995)?.f_add_scalar(8.005)?.f_log()?)
            }
            Fill::Normal => {
                let deviation = text_config(self.config)["initializer_range"].as_f64().unwrap_or(DEVIATION);
                random::normal(key, elements, deviation as f32)
            }
        }
    }
}
