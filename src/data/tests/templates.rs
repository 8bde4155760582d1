//! Tests of chat templates against the renderings of transformers.

use std::collections::{BTreeMap, BTreeSet};

use super::*;
use crate::data::chat::ChatTemplate;
use crate::data::rows::read_messages;

/// Templates whose names begin so render a finished turn's reasoning otherwise than it is sampled, so only the rest of zrl's
/// text equals transformers'.
const REPAIRED_TEMPLATES: [&str; 15] = [
    "deepseek_r1_distill",
    "deepseekv3",
    "deepseekv4_1_flash",
    "gemma4_v10",
    "gemma4_v6",
    "gemma4_v7",
    "gemma4_v8",
    "gemma4_v9",
    "glm4_7",
    "glm5",
    "laguna_v4",
    "lfm2_2_5_v",
    "nemotron_3",
    "olmo3_think",
    "qwen3_8",
];

pub(super) fn golden() -> Value {
    read_json(&fixture("templates.json")).unwrap()
}

#[test]
fn every_template_of_trl_renders_as_in_transformers() {
    let golden = golden();
    let tokens = Setup::new().tokenizer.named_tokens;
    let now = golden["now"].as_str().unwrap().parse().unwrap();
    let mut compared = 0;
    let mut differences = Vec::new();
    for template in golden["templates"].as_array().unwrap() {
        let sources = BTreeMap::from([("default".into(), template["source"].as_str().unwrap().into())]);
        let compiled = ChatTemplate::compile(&sources, &tokens, Default::default(), now);
        let conversations = golden["conversations"]
            .as_array()
            .unwrap()
            .iter()
            .zip(template["renderings"].as_array().unwrap());
        for (index, (conversation, theirs)) in
            conversations.enumerate().filter(|(_, (_, theirs))| !theirs.is_null())
        {
            let messages = read_messages(conversation["messages"].as_array().unwrap()).unwrap();
            let arguments = conversation["arguments"].as_object().cloned();
            let ours = compiled.as_ref().map_err(Clone::clone).and_then(|compiled| {
                let rendered = compiled.render(
                    &[&messages],
                    &arguments.unwrap_or_default(),
                    conversation["open"] == true,
                );
                rendered.map_err(|error| format!("{error:?}"))
            });
            compared += 1;
            if ours.as_deref().ok() != theirs.as_str() {
                differences.push(format!(
                    "{}, conversation {index}:\n  ours {ours:?}\n  theirs {theirs}",
                    template["name"]
                ));
            }
        }
    }
    assert!(
        differences.is_empty(),
        "{} of {compared} differ:\n{}",
        differences.len(),
        differences.join("\n")
    );
    assert!(compared > 1000, "only {compared} were compared");
}

/// The tiny tokenizer knows none of these templates' special tokens, which makes the search no easier.
#[test]
fn stock_templates_score_both_completions_and_no_question() {
    let golden = golden();
    let mut setup = Setup::new().with("max_length = 9000");
    let mut scored_well = 0;
    let mut refused = Vec::new();
    for template in
        golden["templates"].as_array().unwrap().iter().filter(|template| !template["renderings"][1].is_null())
    {
        let source = template["source"].as_str().unwrap();
        setup = setup.template(source);
        let read = setup.rows(json!([{ "messages": chat(&["#1#", "^2^", "#3#", "^4^"]) }]));
        if read.is_err() {
            refused.push(template["name"].as_str().unwrap());
            continue;
        }
        let text = setup.marked(read).remove(0);
        let scored: Vec<_> = text.split('⟦').skip(1).map(|part| part.split_once('⟧').unwrap().0).collect();
        // In some templates the assistant itself writes the word "user", to address the user or to end its turn.
        let [asked, answered] = [0, 1].map(|index| template["renderings"][index].as_str().unwrap());
        let own_words = answered.strip_prefix(asked).or(answered.split("It is 4").last()).unwrap();
        let is_completion = |part: &str, completion| {
            part.contains(completion)
                && !part.contains('#')
                && part.matches("user").count() <= own_words.matches("user").count()
        };
        assert!(
            scored.len() == 2 && is_completion(scored[0], "^2^") && is_completion(scored[1], "^4^"),
            "{}: {text}",
            template["name"]
        );
        scored_well += 1;
    }
    assert!(scored_well > 100 && refused.is_empty(), "{scored_well} scored, and refused: {refused:?}");
}

/// Each part of these conversations is one word, which begins with "own" if the assistant writes it.
#[test]
fn every_template_of_trl_scores_what_it_prints_and_reports_the_rest() {
    let golden = golden();
    let word = regex::Regex::new(r"\b(own|other)[A-Z][a-z]+[0-9]?").unwrap();
    let reasoning_block =
        regex::Regex::new(r"(<think>|<\|channel>thought)\s*\w*\s*(</think>|<channel\|>)|</think>").unwrap();
    let words_in =
        |text: &str| word.find_iter(text).map(|found| found.as_str().to_owned()).collect::<BTreeSet<_>>();
    let mut setup = Setup::new().with("max_length = 90000");
    setup.pins.set("template date", golden["now"].as_str().unwrap());
    let [mut scored_rightly, mut reported] = [0; 2];
    let mut faults = Vec::new();
    for template in golden["templates"].as_array().unwrap() {
        setup = setup.template(template["source"].as_str().unwrap());
        for (case, conversation) in golden["scored_conversations"].as_array().unwrap().iter().enumerate() {
            let row =
                json!({ "messages": conversation["messages"], "tools": conversation["arguments"]["tools"] });
            let wanted = words_in(&row.to_string().replace("\\n", " "));
            let theirs: Option<Vec<_>> =
                template["turns"][case].as_array().unwrap().iter().map(Value::as_str).collect();
            let prints =
                |texts: &[&str]| wanted.iter().all(|word| texts.iter().any(|text| text.contains(word)));
            let is_printed = theirs.as_deref().is_some_and(prints);

            let dataset = setup.rows(json!([row]));
            let is_reported = dataset.as_ref().map_or(true, |dataset| !dataset.summary.losses(1).is_empty());
            let problem = dataset
                .as_ref()
                .map_or_else(ToString::to_string, |dataset| dataset.summary.losses(1).join("; "));
            if is_reported && !is_printed {
                // gpt-oss's harmony template prints neither <think> tags as reasoning nor parallel calls, but all else.
                if template["name"] == "gptoss" && ![2, 6].contains(&case) {
                    faults.push(format!("gptoss, conversation {case}: {problem}"));
                }
                reported += 1;
                continue;
            }
            let text = if dataset.is_ok() { setup.marked(dataset).remove(0) } else { String::new() };
            let scored: String =
                text.split('⟦').skip(1).map(|part| part.split_once('⟧').unwrap().0).collect();
            let is_right =
                |word: &String| text.contains(word) && scored.contains(word) == word.starts_with("own");
            let name = template["name"].as_str().unwrap();
            let is_repaired = REPAIRED_TEMPLATES.iter().any(|start| name.starts_with(start));
            let compared = |text: &str| {
                let text = text.replace(['⟦', '⟧'], "");
                if is_repaired { reasoning_block.replace_all(&text, "").replace('\n', "") } else { text }
            };
            let is_as_transformers = !is_printed
                || text
                    .split('¶')
                    .all(|ours| theirs.iter().flatten().any(|theirs| compared(ours) == compared(theirs)));
            if !is_reported && wanted.iter().all(is_right) && is_as_transformers {
                scored_rightly += 1;
            } else {
                faults.push(format!("{}, conversation {case}: {problem}\n{text}", template["name"]));
            }
        }
    }
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n\n"));
    assert_eq!(
        (scored_rightly, reported),
        (1093, 321),
        "the cases scored rightly, and those reported or refused"
    );
}

#[test]
fn a_template_that_never_ends_is_stopped() {
    let loops = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}";
    let recurses = "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}";
    let rows = json!([pair("a", "b", "c")]);
    for (source, cause) in [
        (loops.replace("BODY", ""), "without end"),
        (loops.replace("BODY", &"x".repeat(1000)), "limit of 8 MiB"),
        ("{% for _ in range(60) %}{{ 'x' * 1048576 }}{% endfor %}".into(), "limit of 8 MiB"),
    ] {
        assert_refused(
            Setup::new().with("skip_bad_rows = true").template(&source).rows(rows.clone()),
            &[cause],
        );
    }
    assert_refused(Setup::new().template(recurses).rows(rows.clone()), &["recursion"]);
    assert_refused(Setup::new().template("{% for %}").rows(rows.clone()), &["not valid"]);
    assert_refused(
        Setup::new().template("{{ raise_exception('No, thanks') }}").rows(rows),
        &["line 1", "No, thanks"],
    );
}
