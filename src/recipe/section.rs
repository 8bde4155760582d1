//! The macro that declares a section of a recipe, and the effect that each key has on a run.

/// How a key bears on a run's result. It decides whether the key is part of the run's fingerprint, and so whether a
/// stopped run may be resumed with another value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    /// The key changes the result, so its value is part of the fingerprint.
    Result,
    /// The key helps to define a model or the data. The fingerprint has that input's content in place of the key.
    Model,
    /// The key names a file or a folder, which may differ between machines. An input counts by its content.
    Path,
    /// The key changes only speed, memory or what is reported.
    Execution,
}

/// A section of a recipe.
pub(super) trait Section {
    /// The name and the effect of each key. A nested section's keys have the effect of the key that holds them.
    const EFFECTS: &[(&str, Effect)];

    fn effects(&self) -> &'static [(&'static str, Effect)] {
        Self::EFFECTS
    }
}

/// Declares a section. Each key is written as `name: Type = default => Effect`, so none can lack an effect.
macro_rules! section {
    ($name:ident { $($(#[$doc:meta])* $key:ident: $kind:ty = $default:expr => $effect:ident),* $(,)? }) => {
        #[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
        #[serde(default)]
        #[schemars(deny_unknown_fields)]
        pub(crate) struct $name { $($(#[$doc])* pub $key: $kind,)* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)* }
            }
        }

        impl Section for $name {
            const EFFECTS: &[(&str, Effect)] = &[$((stringify!($key), Effect::$effect)),*];
        }
    };
}

pub(super) use section;
