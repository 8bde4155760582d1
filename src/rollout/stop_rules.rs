//! The tokens and strings that end a completion.

use crate::data::Tokenizer;
use crate::recipe::GenerationSettings;

pub(crate) struct StopRules<'run> {
    tokenizer: &'run Tokenizer,
    pub tokens: Vec<u32>,
    pub strings: Vec<String>,
}

impl<'run> StopRules<'run> {
    /// `tokens` are the model's own end tokens.
    pub fn new(settings: &GenerationSettings, mut tokens: Vec<u32>, tokenizer: &'run Tokenizer) -> Self {
        let mut strings = settings.stop_strings.clone();
        for text in &settings.stop {
            match tokenizer.single_token(text) {
                Some(token) => tokens.push(token),
                None => strings.push(text.clone()),
            }
        }
        // A special token is no part of a completion's text, so only its id can match it.
        tokens.extend(settings.stop_strings.iter().filter_map(|text| {
            tokenizer.single_token(text).filter(|&token| tokenizer.decode_completion(&[token]).is_empty())
        }));
        Self { tokenizer, tokens, strings }
    }

    /// Returns whether a completion ends with its newest token. It must not have ended before.
    pub fn has_stopped(&self, completion: &[u32]) -> bool {
        if completion.last().is_some_and(|token| self.tokens.contains(token)) {
            return true;
        }
        let Some(longest) = self.strings.iter().map(String::len).max() else { return false };
        let has_string =
            |tokens: &[u32]| self.end_of_stop_string(&self.tokenizer.decode_completion(tokens)).is_some();
        // A token has at least one byte. Decoding may change a text's start, so the whole text confirms a match.
        has_string(&completion[completion.len().saturating_sub(longest + 1)..]) && has_string(completion)
    }

    /// Returns where the first stop string in `text` ends. The token that completes it may go on beyond that.
    pub fn end_of_stop_string(&self, text: &str) -> Option<usize> {
        self.strings.iter().filter_map(|string| Some(text.find(string.as_str())? + string.len())).min()
    }
}
