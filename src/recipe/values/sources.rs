//! Where rows come from: the values of `data.train` and `data.eval`.

use std::borrow::Cow;
use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::json;
use toml::Value;

use super::flexible::schema_of;

const MAX_WEIGHT: f64 = 1000.0;

/// A file, a glob, a folder or a Hub data set, with the options that apply to it alone.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DataSource {
    pub path: String,
    /// How many times each row is trained on in an epoch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<f64>,
    /// The most rows to take, from the start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subset: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub split: Option<String>,
}

impl DataSource {
    pub fn at(path: &str) -> Self {
        Self { path: path.into(), ..Self::default() }
    }

    fn read(value: &Value) -> Result<Self, String> {
        let source = match value {
            Value::String(path) => Self::at(path),
            Value::Table(_) => {
                Self::deserialize(value.clone()).map_err(|error| error.message().to_owned())?
            }
            _ => Self::default(),
        };
        if source.path.is_empty() {
            return Err(format!("{value} is not a file or a list of files"));
        }
        if source.weight.is_some_and(|weight| !(weight > 0.0 && weight <= MAX_WEIGHT)) {
            return Err(format!(
                "the weight of {} must be more than 0, and at most {MAX_WEIGHT}",
                source.path
            ));
        }
        if source.limit == Some(0) {
            return Err(format!("the limit of {} must be at least 1", source.path));
        }
        Ok(source)
    }
}

/// One source of rows, or a list of them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Files(pub Vec<DataSource>);

impl Files {
    fn read(value: &Value) -> Result<Self, String> {
        let items = value
            .as_array()
            .filter(|items| !items.is_empty())
            .map_or(std::slice::from_ref(value), Vec::as_slice);
        items.iter().map(DataSource::read).collect::<Result<_, _>>().map(Self)
    }
}

impl<'de> Deserialize<'de> for Files {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        Self::read(&Value::deserialize(source)?).map_err(D::Error::custom)
    }
}

impl Serialize for Files {
    /// A source without options is written as its path alone.
    fn serialize<S: Serializer>(&self, sink: S) -> Result<S::Ok, S::Error> {
        let written = |source: &DataSource| {
            if *source == DataSource::at(&source.path) { json!(source.path) } else { json!(source) }
        };
        sink.collect_seq(self.0.iter().map(written))
    }
}

schema_of!(Files, [
    { "type": "string" },
    { "type": "object", "required": ["path"] },
    { "type": "array", "items": { "type": ["string", "object"] } }
]);

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub(crate) enum HeldOut {
    Files(Files),
    /// Several sets, each of which is reported under its own name too.
    Named(BTreeMap<String, Files>),
    Fraction(f64),
}

impl HeldOut {
    /// Yields each source, in the order in which its rows are read.
    pub fn sources_mut(&mut self) -> impl Iterator<Item = &mut DataSource> {
        let sets: Vec<_> = match self {
            Self::Files(files) => vec![files],
            Self::Named(sets) => sets.values_mut().collect(),
            Self::Fraction(_) => Vec::new(),
        };
        sets.into_iter().flat_map(|files| &mut files.0)
    }

    /// Yields the name of each named set.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        let sets = if let Self::Named(sets) = self { Some(sets) } else { None };
        sets.into_iter().flat_map(BTreeMap::keys)
    }

    fn read(value: &Value) -> Result<Self, String> {
        let mut held_out = match value {
            Value::Float(share) if *share > 0.0 && *share < 1.0 => Self::Fraction(*share),
            Value::Table(sets) if !sets.is_empty() && !sets.contains_key("path") => {
                let read = |(name, files): (&String, _)| Ok((name.clone(), Files::read(files)?));
                Self::Named(sets.iter().map(read).collect::<Result<_, String>>()?)
            }
            Value::String(_) | Value::Array(_) | Value::Table(_) => Self::Files(Files::read(value)?),
            _ => {
                return Err(format!("{value} is not a file, a list of files, or a fraction between 0 and 1"));
            }
        };
        let is_word = |name: &str| {
            !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || "_-".contains(letter))
        };
        if let Some(name) = held_out.names().find(|name| !is_word(name)) {
            return Err(format!(
                "the name {name:?} must be letters, digits, _ and -, since it becomes part of a metric's"
            ));
        }
        if held_out.sources_mut().any(|source| source.weight.is_some()) {
            return Err("held-out rows count once each, so they take no weight".into());
        }
        Ok(held_out)
    }
}

impl<'de> Deserialize<'de> for HeldOut {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        Self::read(&Value::deserialize(source)?).map_err(D::Error::custom)
    }
}

schema_of!(HeldOut, [
    { "type": ["string", "array", "object"] },
    { "type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1 }
]);
