//! The rewards that follow from a completion's text or length alone.

use regex::Regex;
use serde_json::{Map, Value};

use super::Rollout;
use super::numbers::NumberReader;
use crate::data::parse_structured;
use crate::error::{Error, Result};
use crate::recipe::{RewardKind, RewardRule};

const TOLERANCE: f64 = 1e-6;

pub(super) struct Rule<'recipe> {
    settings: &'recipe RewardRule,
    pattern: Option<Regex>,
    numbers: NumberReader,
    max_tokens: usize,
    /// Version 0.1 took reasoning for a part of an exact answer, and compared integers as floats.
    pub keeps_old_grades: bool,
}

impl<'recipe> Rule<'recipe> {
    pub fn new(settings: &'recipe RewardRule, max_tokens: usize) -> Result<Self> {
        let compile = |pattern| Regex::new(pattern).map_err(|error| Error::Input(error.to_string()));
        let pattern = settings.pattern.as_deref().map(compile).transpose()?;
        Ok(Self { settings, pattern, numbers: NumberReader::new()?, max_tokens, keeps_old_grades: false })
    }

    /// Returns the row's right answer, if the rule needs one. An error's text continues "row 3 of data.train".
    pub fn expected(&self, fields: &Map<String, Value>) -> Result<String, String> {
        let kind = self.settings.kind;
        let column = self.settings.column.as_deref().unwrap_or("answer");
        let text = match find_field(fields, column) {
            _ if !matches!(kind, RewardKind::Exact | RewardKind::Number)
                && self.settings.column.is_none() =>
            {
                return Ok(String::new());
            }
            Some(Value::String(text)) => text.trim().into(),
            Some(Value::Null) => String::new(),
            Some(other) => other.to_string(),
            None => {
                return Err(format!(
                    "has no `{column}` for the reward `{}`. Set its column to one of {}",
                    self.settings.name(),
                    field_names(fields).join(", ")
                ));
            }
        };
        match kind {
            RewardKind::Number if !text.contains(|letter: char| letter.is_ascii_digit()) => {
                Err(format!("has no number in `{column}`"))
            }
            RewardKind::Number if self.numbers.of_reference(&text).is_none() => Err(format!(
                "has {:?} in `{column}`, which is not one number with a decimal point, nor a fraction. To compare \
                 expressions, use the Python reward trl.rewards:accuracy_reward",
                text.chars().take(80).collect::<String>()
            )),
            _ if text.is_empty() => Err(format!("has nothing in `{column}`")),
            _ => Ok(text),
        }
    }

    pub fn grade(&self, Rollout { prompt, completion, .. }: &Rollout) -> f64 {
        let expected = self.expected(&prompt.columns).unwrap_or_default();
        let text = completion.text.as_str();
        // A pattern may expect the tag with which the template has already opened the completion.
        let opened = format!("{}{text}", prompt.opening_tag);
        let given = match &self.pattern {
            Some(pattern) => last_match(pattern, text).or_else(|| last_match(pattern, &opened)),
            None => Some(text),
        };
        match self.settings.kind {
            RewardKind::Length => {
                -(completion.tokens.len().abs_diff(self.settings.target.unwrap_or(0)) as f64)
                    / self.max_tokens as f64
            }
            RewardKind::Overlong => {
                let ramp = self.settings.soft_punish_cache.unwrap_or(1) as f64;
                ((self.max_tokens as f64 - ramp - completion.tokens.len() as f64) / ramp).clamp(-1.0, 0.0)
            }
            RewardKind::Exact => {
                let content =
                    given.map(|given| given.rsplit_once("</think>").map_or(given, |(_, content)| content));
                f64::from(
                    [given, content.filter(|_| !self.keeps_old_grades)]
                        .iter()
                        .flatten()
                        .any(|text| text.trim() == expected),
                )
            }
            RewardKind::Number => {
                let both = given
                    .and_then(|given| self.numbers.of_completion(given))
                    .zip(self.numbers.of_reference(&expected));
                f64::from(both.is_some_and(|(ours, theirs)| {
                    let tolerance = self.settings.tolerance.unwrap_or(TOLERANCE);
                    let is_exact = tolerance < 1.0 && !self.keeps_old_grades;
                    (ours.value - theirs.value).abs() <= tolerance
                        && !(is_exact && ours.is_other_integer_than(&theirs))
                }))
            }
            RewardKind::Regex => f64::from(given.is_some()),
            // `Rewards::grade` computes these for a whole batch.
            RewardKind::Model | RewardKind::Program | RewardKind::Python | RewardKind::Judge => f64::NAN,
        }
    }
}

/// Returns the first group of the pattern's last match, or all of that match if it has no group.
fn last_match<'text>(pattern: &Regex, text: &'text str) -> Option<&'text str> {
    let found = pattern.captures_iter(text).last()?;
    found.iter().skip(1).flatten().next().or(found.get(0)).map(|part| part.as_str())
}

/// Returns a column's value, or a nested field's by a path such as `reward_model.ground_truth`. Names match in any
/// case, and a cell may hold its fields as JSON text.
fn find_field(fields: &Map<String, Value>, path: &str) -> Option<Value> {
    let loosely = |name: &str| {
        fields.iter().find(|(key, _)| key.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value)
    };
    let named = |name: &str| fields.get(name).or_else(|| loosely(name));
    let nested = |(dot, _)| find_field(&nested_fields(named(&path[..dot])?)?, &path[dot + 1..]);
    named(path).cloned().or_else(|| path.match_indices('.').find_map(nested))
}

/// Returns the fields of a dict, or the items of a list under their indices.
fn nested_fields(value: &Value) -> Option<Map<String, Value>> {
    match parse_structured(value).ok()? {
        Value::Object(fields) => Some(fields),
        Value::Array(items) => {
            Some(items.into_iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect())
        }
        _ => None,
    }
}

/// Returns the names of a row's columns, with the fields of each that is a dict in place of that column.
fn field_names(fields: &Map<String, Value>) -> Vec<String> {
    let names_of = |(name, value): (&String, &Value)| match value.as_object() {
        Some(nested) => field_names(nested).iter().map(|field| format!("{name}.{field}")).collect(),
        None => vec![name.clone()],
    };
    fields.iter().flat_map(names_of).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::rollout::Completion;
    use crate::rollout::rewards::PromptRow;

    fn grade(rule: Value, expected: Value, completion: &str) -> f64 {
        let completion = &Completion {
            text: completion.into(),
            reasoning: String::new(),
            tokens: vec![0; 72],
            finished: true,
        };
        let prompt = &PromptRow {
            has_images: false,
            row: 0,
            opening_tag: "<think>\n".into(),
            prompt_sources: Default::default(),
            columns: [("answer".into(), expected)].into_iter().collect(),
        };
        Rule::new(&serde_json::from_value(rule).unwrap(), 512).unwrap().grade(&Rollout {
            prompt,
            completion,
            trajectory: None,
        })
    }

    #[test]
    fn an_exact_answer_is_read_after_the_reasoning() {
        for (completion, reward) in [("Not Oslo.\n</think>\n\nBergen", 1.0), ("Bergen</think>Oslo", 0.0)] {
            assert_eq!(grade(json!({ "kind": "exact" }), json!("Bergen"), completion), reward);
        }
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
            (json!(9_007_199_254_740_992_u64), "9007199254740993", 0.0),
            (json!("15511210043330985984000000"), "15,511,210,043,330,985,984,000,000", 1.0),
            (json!("15511210043330985984000000"), "15511210043330985984000001", 0.0),
            (json!(0), "none", 0.0),
            (json!(r"\frac{3}{2}"), r"\boxed{\frac{1}{2}}", 0.0),
            (json!(r"\frac{1}{2}"), r"\boxed{2}", 0.0),
            (json!(r"\frac{1}{2}"), r"so $\boxed{\dfrac12}$.", 1.0),
            (json!(r"$-\frac{3}{2}$"), r"\boxed{-1\frac{1}{2}}", 1.0),
            (json!(7), r"\boxed{7} on day 3", 1.0),
            (json!(3), r"\boxed{3}, no: \boxed{x = 7 \text{ cm}^2}", 0.0),
            (json!(7), r"\boxed{3}, no: \boxed{x = 7 \text{ cm}^2}", 1.0),
            (json!(2400), "2{,}400", 1.0),
            (json!(1e6), r"\boxed{\$1\,000\,000}", 1.0),
            (json!(90), r"\(90^\circ\)", 1.0),
            (json!(-5), "-$5", 1.0),
            (json!(-7), "−7", 1.0),
            (json!(0.75), "3/4", 1.0),
            (json!(4), "3/4", 0.0),
            (json!(3), r"\boxed{2\sqrt{3}}", 0.0),
            (json!(3), r"It is 2\sqrt{3}.", 0.0),
            (json!(2), r"It is \frac{\pi}{2}.", 0.0),
            (json!(3), r"\boxed{2, 3}", 0.0),
            (json!(5), "**$5/day**", 1.0),
            (json!("The total is 72."), "72", 1.0),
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
            [true, false, true, false, false, false]
        );
        for expression in
            [r"2\sqrt{3}", r"\frac{\pi}{2}", "x^2+1", "2x", "x-1", "(1, 2)", r"so it is \boxed{3\pi}", "1/0"]
        {
            let reason =
                rule.expected(&[("answer".into(), json!(expression))].into_iter().collect()).unwrap_err();
            assert!(reason.contains("accuracy_reward"), "{expression}: {reason}");
        }
    }

    #[test]
    fn a_nested_field_holds_the_reference_answer() {
        let rule = json!({ "kind": "number", "column": "answer.ground_truth" });
        for cell in [json!({ "ground_truth": "7" }), json!("{'ground_truth': 7}")] {
            assert_eq!(["7", "8"].map(|text| grade(rule.clone(), cell.clone(), text)), [1.0, 0.0]);
        }
    }

    #[test]
    fn a_pattern_sees_the_tag_that_the_template_has_opened() {
        let rule = json!({ "kind": "regex", "pattern": "(?s)^<think>.*</think>" });
        assert_eq!(["Hm.</think>Yes", "Yes"].map(|text| grade(rule.clone(), json!(null), text)), [1.0, 0.0]);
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
