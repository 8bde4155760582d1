//! The values that a model's parameters start with: from files, or drawn from a seed.

use std::cell::OnceCell;
use std::ops::Range;

use tch::{Device, Kind, Tensor};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{ModelSource, Param, ParamRole, WeightFiles};
use crate::error::Result;
use crate::ops::random;
use crate::recipe::Init;
use crate::reporter::Silent;

/// transformers' default `initializer_range`.
const DEVIATION: f64 = 0.02;

pub(crate) struct WeightReader<'source> {
    source: &'source ModelSource,
    /// Opened on first use, so that loading an adapter touches no file of its base.
    files: OnceCell<Result<WeightFiles>>,
}

impl<'source> WeightReader<'source> {
    pub(super) fn new(source: &'source ModelSource) -> Self {
        Self { source, files: OnceCell::new() }
    }

    /// Elements of the flattened parameter, in any floating-point type.
    pub fn read(&self, param: &Param, elements: Range<usize>) -> Result<Tensor> {
        let source = self.source;
        match source.adapter.as_ref().filter(|_| param.is_adapter()) {
            Some(adapter) if param.role == ParamRole::Score && !adapter.config.classifies() => {
                self.read(&param.in_whole_model(), elements)
            }
            Some(adapter) => match &adapter.saved {
                Some((_, file)) => file.read(&param.name, elements),
                None => self.draw(param, elements, adapter.seed),
            },
            None if source.init == Init::Random || source.base.is_new(param) => {
                self.draw(param, elements, source.seed)
            }
            None => {
                let files = self.files.get_or_init(|| WeightFiles::open(&source.repo, &source.base, &Silent));
                files.as_ref().map_err(Clone::clone)?.read(param, elements)
            }
        }
    }

    /// From the distributions of transformers and PEFT.
    fn draw(&self, param: &Param, elements: Range<usize>, seed: u64) -> Result<Tensor> {
        let key = xxh3_64_with_seed(param.name.as_bytes(), seed);
        let all =
            |value: f64| Ok(Tensor::f_full([elements.len() as i64], value, (Kind::Float, Device::Cpu))?);
        match param.role {
            ParamRole::Gain => all(1.0),
            ParamRole::Bias | ParamRole::Up => all(0.0),
            ParamRole::Down => random::uniform_tensor(key, elements, (param.shape[1] as f32).sqrt().recip()),
            ParamRole::Table
            | ParamRole::Linear
            | ParamRole::Expert
            | ParamRole::Router
            | ParamRole::Score => {
                let deviation = self.source.config["initializer_range"].as_f64().unwrap_or(DEVIATION);
                random::normal(key, elements, deviation as f32)
            }
        }
    }
}
