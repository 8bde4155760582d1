//! What a run that an earlier release began needs, so that it resumes to the numbers that it would have had.
//!
//! A stored run records its `Release`. `OldRule` lists every way in which such a run differs from a new one, and the code that
//! has two behaviours asks `Release::keeps` for its rule. encoding.rs is the one algorithm that only old runs use.

mod encoding;

pub(crate) use encoding::guess_encoding;

/// Version 0.1 truncated rows to this length by default.
pub(crate) const OLD_MAX_LENGTH: usize = 1024;
/// Version 0.1 truncated the prompts of `zrl generate --input` to this length.
pub(crate) const OLD_PROMPT_LENGTH: usize = 32_768;

/// The rules under which a run began.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(crate) enum Release {
    /// The first release of version 0.1, whose runs have no record of their rules.
    First,
    LastOf0_1,
    #[default]
    Current,
}

#[derive(Clone, Copy)]
pub(crate) enum OldRule {
    /// A row that loses a message, a tool or a call is kept and reported, and no margin is read.
    LossyRows,
    /// A row that a reward cannot grade gets 0.
    UngradableRows,
    /// An adapter trains no token rows.
    NoTokenRows,
    /// The run's fingerprint has the base's tokenizer and template, even where its adapter has its own.
    BaseTokenizer,
    /// Rows become the tokens of version 0.1. They are truncated through their markup, turns stay as the template renders
    /// them, `loss_weight` and columns of media are ignored, and a reward model's input is truncated too.
    Tokens,
    /// A data file's encoding is guessed.
    GuessedEncoding,
    /// Held-out rows stay although their prompt is trained on.
    EvalOverlap,
    /// `exact` takes reasoning for a part of the answer, and `number` compares integers as floats.
    Grades,
    /// A prompt need not show its tools, and an episode whose results do not fit counts as finished.
    Episodes,
    /// CISPO's cap is `grpo.epsilon`.
    CispoCap,
    /// GRPO's loss is not corrected for the sampler.
    NoSamplerCorrection,
    /// `lora.targets` chooses no experts or routers.
    LinearTargets,
    /// A file that is missing from the Hub's cache counts as absent.
    TrustedHubCache,
    /// There is no health check, and nothing is refused that version 0.1 accepted.
    NoNewChecks,
}

impl Release {
    /// `stored` is the value that `Self::pin` gave when the run began, if it has one.
    pub fn of_pin(stored: Option<&str>) -> Self {
        [Self::First, Self::LastOf0_1]
            .into_iter()
            .find(|release| Some(release.pin()) == stored)
            .unwrap_or_default()
    }

    pub fn pin(self) -> &'static str {
        match self {
            Self::First => "1",
            Self::LastOf0_1 => "2",
            Self::Current => "3",
        }
    }

    pub fn keeps(self, rule: OldRule) -> bool {
        match rule {
            OldRule::LossyRows | OldRule::UngradableRows | OldRule::NoTokenRows | OldRule::BaseTokenizer => {
                self == Self::First
            }
            _ => self < Self::Current,
        }
    }

    /// Returns the warning for a resumed run whose rows or rewards may have been corrected since it began.
    pub fn corrections(self, has_episodes: bool) -> Option<&'static str> {
        match self {
            Self::First => Some(
                "this run began under zrl 0.1.0. Where they apply, it goes on with these corrections: turns marked \"loss\": false \
                 and rows labelled bad are left out; roles, tool calls, reasoning, and input and winner columns are read as meant; \
                 the number reward reads LaTeX; and the template's end of a turn ends a completion",
            ),
            Self::LastOf0_1 if has_episodes => Some(
                "this run began under zrl 0.1.0, and goes on with these corrections: a special token in a tool's output stays text, \
                 and an argument gets its schema's type",
            ),
            _ => None,
        }
    }
}
