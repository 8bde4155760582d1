//! Fits a conversation into `data.max_length` by removing text from its messages, so that it stays a valid conversation.
//!
//! The oldest exchanges go first, and then the middle of the longest user and tool messages. The system prompt, the tools,
//! the images and the template's markup always stay.

use super::{Encoder, LengthLimits};
use crate::data::Example;
use crate::data::rows::{Body, IMAGE_MARK, Message, Sample};
use crate::data::summary::{RowNotes, RowOutcome};

/// This stands where a message has lost its middle.
const GAP: &str = " [...] ";
/// A message keeps at least so many bytes, since less would say nothing.
const FEWEST_BYTES: usize = 32;

/// A sample that fits, with its tokens and what became of it.
pub(in crate::data) struct Shortened {
    pub sample: Sample,
    pub example: Example,
    pub notes: RowNotes,
}

impl Encoder<'_> {
    /// Returns the sample with as little removed as makes it fit, or `None` if no valid conversation does.
    pub fn shorten(&self, whole: &Sample, limits: &LengthLimits) -> Option<Shortened> {
        let attempt = |exchanges: usize, most_bytes: usize| {
            let mut sample = whole.clone();
            let mut notes = RowNotes::default();
            if remove_oldest_exchanges(&mut sample.body, exchanges) {
                notes.add(RowOutcome::OldestTurnsRemoved);
            }
            if remove_middles(&mut sample.body, most_bytes) {
                notes.add(RowOutcome::MiddleRemoved);
            }
            let example = self.encode(sample.clone(), &mut notes).ok()?;
            limits.allows_conversation(&example).then_some(Shortened { sample, example, notes })
        };

        let mut body = whole.body.clone();
        let earlier = exchange_starts(&mut body).len().saturating_sub(1);
        if let Some(shortest) = (earlier > 0).then(|| attempt(earlier, usize::MAX)).flatten() {
            return Some(bisect((earlier, shortest), 0, 1, |exchanges| attempt(exchanges, usize::MAX)));
        }
        let shortest =
            attempt(earlier, FEWEST_BYTES).filter(|found| limits.leaves_room_for_prompt(&found.example))?;
        let longest = cuttable_texts(&mut body).iter().map(|text| text.len()).max().unwrap_or(0);
        // Each attempt tokenises the row, so the search stops within a few tokens of the limit.
        let precision = (limits.max_length / 64).max(1);
        Some(bisect((FEWEST_BYTES, shortest), longest, precision, |bytes| attempt(earlier, bytes)))
    }
}

/// Returns the result of `attempt` at the value nearest to `failing` for which it has one, to within `precision`.
fn bisect<T>(
    (mut working, mut best): (usize, T),
    mut failing: usize,
    precision: usize,
    attempt: impl Fn(usize) -> Option<T>,
) -> T {
    while working.abs_diff(failing) > precision {
        let middle = working.midpoint(failing);
        match attempt(middle) {
            Some(found) => (working, best) = (middle, found),
            None => failing = middle,
        }
    }
    best
}

/// Returns the messages that may be shortened. A pair's completions are not among them.
fn context_of(body: &mut Body) -> Option<&mut Vec<Message>> {
    match body {
        Body::Chat { prompt: messages, .. } | Body::Conversation(messages) => Some(messages),
        Body::Plain { .. } | Body::Text(_) => None,
    }
}

/// Returns the index of each user message that begins an exchange. A question that follows the last scored turn begins none.
fn exchange_starts(body: &mut Body) -> Vec<usize> {
    let is_conversation = matches!(body, Body::Conversation(_));
    let Some(messages) = context_of(body) else { return Vec::new() };
    let end =
        messages.iter().rposition(Message::is_scored).filter(|_| is_conversation).unwrap_or(messages.len());
    let is_user = |index: usize| messages[index].role() == "user";
    // The exchange of the first image is never removed, so none after it is either.
    let end =
        messages.iter().position(|message| message.images() > 0).map_or(end, |first| end.min(first + 1));
    (0..end).filter(|&index| is_user(index) && (index == 0 || !is_user(index - 1))).collect()
}

/// Removes the first `count` exchanges, and returns whether there were any.
fn remove_oldest_exchanges(body: &mut Body, count: usize) -> bool {
    let first_kept = exchange_starts(body).get(count).copied().filter(|_| count > 0);
    let Some((first_kept, messages)) = first_kept.zip(context_of(body)) else { return false };
    let kept = messages.split_off(first_kept);
    messages.retain(Message::is_system);
    messages.extend(kept);
    true
}

fn cuttable_texts(body: &mut Body) -> Vec<&mut String> {
    if let Body::Plain { prompt, .. } = body {
        return vec![prompt];
    }
    let messages = context_of(body).into_iter().flatten();
    let of_others = messages.filter(|message| !message.is_system() && !message.is_assistant());
    of_others
        .filter_map(|message| match message.0.get_mut("content") {
            Some(serde_json::Value::String(text)) => Some(text),
            _ => None,
        })
        .collect()
}

/// Leaves only the two ends of each text that has over `most_bytes`, and returns whether any had. An image ends a text.
fn remove_middles(body: &mut Body, most_bytes: usize) -> bool {
    let mut has_truncated = false;
    let without_middle = |text: &str| {
        if text.len().saturating_sub(GAP.len()) <= most_bytes {
            return text.to_owned();
        }
        let [start, end] =
            [text.floor_char_boundary(most_bytes / 2), text.ceil_char_boundary(text.len() - most_bytes / 2)];
        [&text[..start], GAP, &text[end..]].concat()
    };
    for text in cuttable_texts(body) {
        let shorter = text.split(IMAGE_MARK).map(without_middle).collect::<Vec<_>>().join(IMAGE_MARK);
        has_truncated |= shorter != *text;
        *text = shorter;
    }
    has_truncated
}
