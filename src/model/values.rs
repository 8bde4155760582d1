//! The initial values of a model's parameters, which are read from files or drawn from a seed.

use std::cell::OnceCell;
use std::ops::Range;

use serde_json::Value;
use tch::{Device, Kind, Tensor};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Adapter, ModelSpec, Param, ParamRole, WeightFiles};
use crate::error::Result;
use crate::hub::Repo;
use crate::ops::random;
use crate::recipe::Init;
use crate::reporter::Silent;

/// The default `initializer_range` of transformers.
const DEVIATION: f64 = 0.02;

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
        Self { repo, base, adapter, config, init, seed, files: OnceCell::new() }
    }

    /// Returns a range of the flattened parameter, in any floating-point dtype.
    pub fn read(&self, param: &Param, elements: Range<usize>) -> Result<Tensor> {
        match self.adapter.filter(|_| param.is_adapter()) {
            Some(adapter) if param.role == ParamRole::Score && !adapter.config.classifies() => {
                self.read(&param.in_whole_model(), elements)
            }
            Some(adapter) => match &adapter.saved {
                Some((_, file)) => file.read(&param.name, elements),
                None => self.draw(param, elements, adapter.seed),
            },
            None if self.init == Init::Random || self.base.is_new(param) => {
                self.draw(param, elements, self.seed)
            }
            None => {
                let files = self.files.get_or_init(|| WeightFiles::open(self.repo, self.base, &Silent));
                files.as_ref().map_err(Clone::clone)?.read(param, elements)
            }
        }
    }

    /// Initialises a range of a parameter from the distribution that transformers or PEFT uses.
    fn draw(&self, param: &Param, elements: Range<usize>, seed: u64) -> Result<Tensor> {
        let key = xxh3_64_with_seed(param.name.as_bytes(), seed);
        let full =
            |value: f64| Ok(Tensor::f_full([elements.len() as i64], value, (Kind::Float, Device::Cpu))?);
        match param.role {
            ParamRole::Gain => full(1.0),
            ParamRole::Bias | ParamRole::Up => full(0.0),
            ParamRole::Down => random::uniform_tensor(key, elements, (param.shape[1] as f32).sqrt().recip()),
            ParamRole::Table
            | ParamRole::Linear
            | ParamRole::Expert
            | ParamRole::Router
            | ParamRole::Score => {
                let deviation = self.config["initializer_range"].as_f64().unwrap_or(DEVIATION);
                random::normal(key, elements, deviation as f32)
            }
        }
    }
}
