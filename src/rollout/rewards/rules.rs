//! The rewards that follow from a completion's text or length alone.

use regex::Regex;
use serde_json::{Map, Value};

use super::Rollout;
use crate::error::{Error, Result};
use crate::recipe::{RewardKind, RewardRule};

/// Matches a number, with or without commas between thousands. A dash after a word or a digit is no sign.
const NUMBER: &str =
    r"(?:\B-)?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)(?:\.[0-9]+)?|\B\.[0-9]+)(?:[eE][-+]?[0-9]+\b)?";
const TOLERANCE: f64 = 1e-6;

pub(super) struct Rule<'recipe> {
    settings: &'recipe RewardRule,
    pattern: Option<Regex>,
    number: Regex,
    max_tokens: usize,
}

impl<'recipe> Rule<'recipe> {
    pub fn new(settings: &'recipe RewardRule, max_tokens: usize) -> Result<Self> {
        let compile = |pattern| Regex::new(pattern).map_err(|error| Error::Input(error.to_string()));
        let pattern = settings.pattern.as_deref().map(compile).transpose()?;
        Ok(Self { settings, pattern, number: compile(NUMBER)?, max_tokens })
    }

    /// Returns the row's right answer, if the rule needs one. An error's text continues "row 3 of data.train".
    pub fn expected(&self, fields: &Map<String, Value>) -> Result<String, String> {
        let kind = self.settings.kind;
        let column = self.settings.column.as_deref().unwrap_or("answer");
        let loosely = || {
            fields.iter().find(|(name, _)| name.trim().eq_ignore_ascii_case(column)).map(|(_, value)| value)
        };
        let text = match fields.get(column).or_else(loosely) {
            _ if !matches!(kind, RewardKind::Exact | RewardKind::Number) => return Ok(String::new()),
            Some(Value::String(text)) => text.trim().into(),
            Some(Value::Null) => String::new(),
            Some(other) => other.to_string(),
            None => {
                let known: Vec<_> = fields.keys().map(String::as_str).collect();
                return Err(format!(
                    "has no `{column}` for the reward `{}`. Set its column to one of {}",
                    self.settings.name(),
                    known.join(", ")
                ));
            }
        };
        match kind {
            RewardKind::Number if self.last_number(&text).is_none() => {
                Err(format!("has no number in `{column}`"))
            }
            // In 1,5 or 3/4 only the last number would count.
            RewardKind::Number
                if self.number.find_iter(&text).count() > 1
                    && !text.contains(|letter: char| letter.is_alphabetic() || "#=".contains(letter)) =>
            {
                Err(format!("has {text:?} in `{column}`, which is not one number with a decimal point"))
            }
            _ if text.is_empty() => Err(format!("has nothing in `{column}`")),
            _ => Ok(text),
        }
    }

    pub fn grade(&self, Rollout { prompt, completion }: &Rollout) -> f64 {
        let expected = self.expected(&prompt.columns).unwrap_or_default();
        let text = completion.text.as_str();
        let given = match &self.pattern {
            Some(pattern) => {
                let last = pattern.captures_iter(text).last();
                last.and_then(|found| found.iter().skip(1).flatten().next().or(found.get(0)))
                    .map(|found| found.as_str())
            }
            None => Some(text),
        };
        match (self.settings.kind, self.settings.target) {
            (_, Some(target)) => -(completion.tokens.len().abs_diff(target) as f64) / self.max_tokens as f64,
            (RewardKind::Exact, _) => f64::from(given.map(str::trim) == Some(&expected)),
            (RewardKind::Number, _) => {
                let both = given.and_then(|given| self.last_number(given)).zip(self.last_number(&expected));
                f64::from(both.is_some_and(|(ours, theirs)| {
                    (ours - theirs).abs() <= self.settings.tolerance.unwrap_or(TOLERANCE)
                }))
            }
            _ => f64::from(given.is_some()),
        }
    }

    fn last_number(&self, text: &str) -> Option<f64> {
        self.number.find_iter(text).last()?.as_str().replace(',', "").parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::rollout::Completion;
    use crate::rollout::rewards::PromptRow;

    fn grade(rule: Value, expected: Value, completion: &str) -> f64 {
        let completion = &Completion { text: completion.into(), tokens: vec![0; 72], finished: true };
        let prompt = &PromptRow { row: 0, columns: [("answer".into(), expected)].into_iter().collect() };
        Rule::new(&serde_json::from_value(rule).unwrap(), 512).unwrap().grade(&Rollout { prompt, completion })
    }

    #[test]
    fn the_last_number_counts_however_it_is_written() {
        let cases = [
            (json!("6 x 12 = 72\n#### 72"), "3 or 72.", 1.0),
            (json!(72), "72, or 3", 0.0),
            (json!("1234.5"), "It costs $1,234.50.", 1.0),
            (json!(4), "pages 3-4", 1.0),
            (json!(-4), "x = -4", 1.0),
            (json!(4), "x = -4", 0.0),
            (json!(2345), "1,2345", 1.0),
            (json!(0.5), "about .5", 1.0),
            (json!(5), "the end.5", 1.0),
            (json!(1e21), "1e21", 1.0),
            (json!(0), "none", 0.0),
        ];
        for (expected, completion, reward) in cases {
            assert_eq!(grade(json!({ "kind": "number" }), expected, completion), reward, "{completion}");
        }
        assert_eq!(grade(json!({ "kind": "number", "tolerance": 0.01 }), json!(0.333), "0.33"), 1.0);
    }

    #[test]
    fn an_answer_that_would_be_misread_is_refused() {
        let settings = serde_json::from_value(json!({ "kind": "number" })).unwrap();
        let rule = Rule::new(&settings, 512).unwrap();
        let is_read =
            |text: &str| rule.expected(&[("Answer ".into(), json!(text))].into_iter().collect()).is_ok();
        assert_eq!(
            ["1,500", "1,5", "3/4", "1 500", "12:30", ""].map(is_read),
            [true, false, false, false, false, false]
        );
    }

    #[test]
    fn text_patterns_and_lengths_are_graded() {
        let exact = json!({ "kind": "exact" });
        let tagged = json!({ "kind": "exact", "pattern": "<a>(.*?)</a>" });
        assert_eq!(
            [" Rome\n", "rome", "Rome."].map(|text| grade(exact.clone(), json!("Rome"), text)),
            [1.0, 0.0, 0.0]
        );
        let texts = ["<a>Oslo</a> no, <a> Rome</a>", "Rome"];
        assert_eq!(texts.map(|text| grade(tagged.clone(), json!("Rome"), text)), [1.0, 0.0]);
        let regex = json!({ "kind": "regex", "pattern": "^[A-Z]+$" });
        assert_eq!(["YES", "Yes"].map(|text| grade(regex.clone(), json!(null), text)), [1.0, 0.0]);
        assert_eq!(grade(json!({ "kind": "length", "target": 200 }), json!(null), ""), -0.25);
    }
}
