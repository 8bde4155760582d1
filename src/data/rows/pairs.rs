//! Finds the chosen and the rejected completion in layouts that have no column for each.

use serde_json::{Value, json};

use super::Message;
use super::body::{Body, body_from_cells};
use super::cell::Cell;
use super::messages::conversation::read_messages;
use crate::data::python_repr::parse_repr;

/// Builds the pair of a contest, whose `sides` are the winner and then the loser. In LMSYS's files, each of the three
/// cells is a list with one text for each round of a conversation, in JSON or, if `reads_repr`, in Python's repr.
pub(super) fn of_contest(prompt: Option<Cell>, sides: [Cell; 2], reads_repr: bool) -> Result<Body, String> {
    let rounds = |cell: &Cell| match cell {
        Cell::Text(text) if text.starts_with('[') => {
            let from_repr = || serde_json::from_value(parse_repr(text).ok().filter(|_| reads_repr)?).ok();
            serde_json::from_str::<Vec<Option<String>>>(text).ok().or_else(from_repr)
        }
        _ => None,
    };
    let Some(questions) = prompt.as_ref().and_then(rounds) else {
        return body_from_cells(prompt, sides.into());
    };
    let mut conversations = Vec::new();
    for side in &sides {
        let replies = rounds(side).filter(|replies| replies.len() == questions.len());
        let replies =
            replies.ok_or("the prompt is a list of rounds, and a completion is not a list of as many")?;
        let mut messages = Vec::new();
        for (question, reply) in questions.iter().zip(replies) {
            messages.push(Message::new("user", question.as_deref().unwrap_or_default()));
            messages.push(Message::new("assistant", &reply.unwrap_or_default()));
        }
        conversations.push(Cell::Messages(messages, Value::Null));
    }
    body_from_cells(None, conversations)
}

/// Builds a pair from a conversation that ends in the chosen turn. `rejected` replaces that turn, or is a whole
/// conversation itself.
pub(super) fn of_last_turn(conversation: Cell, rejected: Cell) -> Result<Body, String> {
    let Cell::Messages(mut prompt, _) = conversation else {
        return Err("the conversation is text, not a list of messages".into());
    };
    let Some(chosen) = prompt.pop_if(|last| last.is_assistant()) else {
        return Err(
            "the conversation does not end in an assistant turn, which would be the chosen completion".into(),
        );
    };
    let cell = |messages| Cell::Messages(messages, Value::Null);
    if matches!(&rejected, Cell::Messages(messages, _) if messages.first().is_some_and(|first| !first.is_assistant()))
    {
        prompt.push(chosen);
        return body_from_cells(None, vec![cell(prompt), rejected]);
    }
    body_from_cells(Some(cell(prompt)), vec![cell(vec![chosen]), rejected])
}

/// Returns the two completions of a Gemini pair with the higher score first, or `None` if their scores are equal.
pub(super) fn by_score(completions: &Value) -> Result<Option<[Cell; 2]>, String> {
    let scored = |item: &Value| Some((item["score"].as_f64()?, item.get("completion")?.clone()));
    let scored: Option<Vec<_>> = completions.as_array().and_then(|items| items.iter().map(scored).collect());
    let Some([first, second]) = scored.as_deref() else {
        return Err("the completions are not two, each with a `score` and a `completion`".into());
    };
    if first.0 == second.0 {
        return Ok(None);
    }
    let [chosen, rejected] = if first.0 > second.0 { [first, second] } else { [second, first] }
        .map(|(_, completion)| Cell::read(completion).map_err(|reason| format!("a completion {reason}")));
    Ok(Some([chosen?, rejected?]))
}

/// Returns a conversation as it is, or as a pair if its last turn has Bedrock's two `candidates`.
pub(super) fn of_candidates(mut messages: Vec<Message>) -> Result<Body, String> {
    let Some(last) = messages.pop_if(|last| last.is_blank() && last.0.contains_key("candidates")) else {
        return Ok(Body::Conversation(messages));
    };
    let candidates = last.0["candidates"].as_array().filter(|candidates| candidates.len() == 2);
    let labelled = |label: &str| {
        let found = candidates.into_iter().flatten().find(|candidate| candidate["preferenceLabel"] == label);
        let found =
            found.ok_or("the candidates are not one that is preferred and one that is non-preferred")?;
        read_messages(&[json!({ "role": "assistant", "content": found["content"] })])
            .map_err(|reason| format!("a candidate {reason}"))
    };
    Ok(Body::Chat { prompt: messages, completions: vec![labelled("preferred")?, labelled("non-preferred")?] })
}
