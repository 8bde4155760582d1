//! Values that may be written in more than one way.

use std::borrow::Cow;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use toml::Value;

use crate::recipe::Patterns;

/// Implements `JsonSchema` from the list of a type's forms. They may use the schema of its `T`.
macro_rules! schema_of {
    ($name:ident $(<$inner:ident> with $of_inner:ident)?, $forms:tt) => {
        impl$(<$inner: JsonSchema>)? JsonSchema for $name$(<$inner>)? {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_generator: &mut SchemaGenerator) -> Schema {
                $(let $of_inner = _generator.subschema_for::<$inner>();)?
                json_schema!({ "anyOf": $forms })
            }
        }
    };
}

pub(super) use schema_of;

schema_of!(Auto<T> with value, [{ "const": "auto" }, value]);
schema_of!(OneOrMore<T> with value, [value, { "type": "array", "items": value }]);
schema_of!(Patterns, [{ "type": "string" }, { "type": "array", "items": { "type": "string" } }]);

/// Implements `Deserialize` from a function of the TOML value, and gives the forms that it accepts: in words, and
/// for the schema.
macro_rules! written_as {
    ($name:ident, $forms:literal, $schemas:tt, $read:expr) => {
        schema_of!($name, $schemas);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
                let value = Value::deserialize(source)?;
                let read: fn(&Value) -> Option<Self> = $read;
                read(&value).ok_or_else(|| D::Error::custom(format!("{value} is not {}", $forms)))
            }
        }
    };
}

/// A setting that is either `"auto"`, which is held as `None`, or a value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Auto<T>(pub Option<T>);

impl<'de, T: DeserializeOwned> Deserialize<'de> for Auto<T> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        match Value::deserialize(source)? {
            Value::String(word) if word == "auto" => Ok(Self(None)),
            value => match T::deserialize(value) {
                Ok(value) => Ok(Self(Some(value))),
                Err(error) => Err(D::Error::custom(format!("{} or \"auto\"", error.message()))),
            },
        }
    }
}

impl<T: Serialize> Serialize for Auto<T> {
    fn serialize<S: Serializer>(&self, sink: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(value) => value.serialize(sink),
            None => sink.serialize_str("auto"),
        }
    }
}

/// A setting that is written as one value or as a list of values.
#[derive(Clone, Debug)]
pub(crate) struct OneOrMore<T>(pub Vec<T>);

impl<'de, T: DeserializeOwned> Deserialize<'de> for OneOrMore<T> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let items = match Value::deserialize(source)? {
            Value::Array(items) => items,
            one => vec![one],
        };
        let read =
            |item| T::deserialize(item).map_err(|error: toml::de::Error| D::Error::custom(error.message()));
        items.into_iter().map(read).collect::<Result<_, _>>().map(Self)
    }
}

impl<T: Serialize> Serialize for OneOrMore<T> {
    fn serialize<S: Serializer>(&self, sink: S) -> Result<S::Ok, S::Error> {
        match &self.0[..] {
            [one] => one.serialize(sink),
            several => several.serialize(sink),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Bytes(pub u64);

written_as!(Bytes, "a size such as \"2GiB\"", [{ "type": "string" }, { "type": "integer", "minimum": 0 }], |value| match value {
    Value::Integer(bytes) => u64::try_from(*bytes).ok().map(Bytes),
    _ => value.as_str()?.parse::<bytesize::ByteSize>().ok().map(|size| Bytes(size.as_u64())),
});

#[derive(Clone, Copy, Debug)]
pub(crate) struct Span(pub Duration);

/// The limit on a time. Longer times overflow clocks, and no run needs them.
const LONGEST_SPAN: Duration = Duration::from_secs(365 * 24 * 3600);

written_as!(Span, "a time such as \"90s\" or \"11h30m\", of at most a year", [{ "type": "string" }], |value| {
    let span = humantime::parse_duration(value.as_str()?).ok()?;
    (!span.is_zero() && span <= LONGEST_SPAN).then_some(Span(span))
});

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, sink: S) -> Result<S::Ok, S::Error> {
        sink.collect_str(&humantime::format_duration(self.0))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum SaveEvery {
    Steps(u64),
    Time(Span),
    Never,
}

written_as!(SaveEvery, "a number of steps, a time such as \"30m\", or \"never\"", [{ "type": "string" }, { "type": "integer", "minimum": 1 }], |value| match value {
    Value::Integer(steps @ 1..) => Some(SaveEvery::Steps(*steps as u64)),
    Value::String(word) if word == "never" => Some(SaveEvery::Never),
    _ => Span::deserialize(value.clone()).ok().map(SaveEvery::Time),
});

impl Serialize for SaveEvery {
    fn serialize<S: Serializer>(&self, sink: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Steps(steps) => steps.serialize(sink),
            Self::Time(span) => span.serialize(sink),
            Self::Never => sink.serialize_str("never"),
        }
    }
}

/// The number of ranks over which one copy of a model is sharded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ShardRanks {
    Count(usize),
    /// The ranks of one machine.
    Node,
}

written_as!(ShardRanks, "a number of ranks, or \"node\"", [{ "const": "node" }, { "type": "integer", "minimum": 1 }], |value| match value {
    Value::Integer(count @ 1..) => Some(ShardRanks::Count(*count as usize)),
    _ => (value.as_str()? == "node").then_some(ShardRanks::Node),
});

impl Serialize for ShardRanks {
    fn serialize<S: Serializer>(&self, sink: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Count(count) => count.serialize(sink),
            Self::Node => sink.serialize_str("node"),
        }
    }
}

/// A token, written as its text or as its id.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "expected a token's text or id")]
pub(crate) enum TokenName {
    Id(u32),
    Text(String),
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(untagged)]
pub(crate) enum Warmup {
    Steps(u64),
    Fraction(f64),
}

written_as!(Warmup, "a number of steps, or a fraction below 1", [{ "type": "number", "minimum": 0 }], |value| match value {
    Value::Float(share) => (0.0..1.0).contains(share).then_some(Warmup::Fraction(*share)),
    _ => u64::try_from(value.as_integer()?).ok().map(Warmup::Steps),
});
