//! The chat templates that come with zrl, for base models. They differ only in the markers around a turn.
//!
//! All of them print system prompts, tools, parallel calls, tool results and reasoning, and never rewrite a turn.

/// Each template's name, with Jinja expressions for what stands first, before a role, after a role, and after a turn.
const MARKERS: [(&str, [&str; 4]); 3] = [
    ("chatml", ["''", "'<|im_start|>'", r"'\n'", r"'<|im_end|>\n'"]),
    ("llama3", ["bos_token or ''", "'<|start_header_id|>'", r"'<|end_header_id|>\n\n'", "'<|eot_id|>'"]),
    // This one needs no token but EOS, so it suits any vocabulary.
    ("plain", ["bos_token or ''", "'### '", r"':\n'", r"eos_token + '\n'"]),
];

pub(crate) fn bundled_template_names() -> impl Iterator<Item = &'static str> {
    MARKERS.iter().map(|(name, _)| *name)
}

/// Returns the Jinja source of the bundled template with this name.
pub(in crate::data::chat) fn source(name: &str) -> Option<String> {
    let (_, markers) = MARKERS.iter().find(|(known, _)| *known == name)?;
    let variables = ["first", "before_role", "after_role", "after_turn"].iter().zip(markers);
    let header: String =
        variables.map(|(variable, value)| format!("{{%- set {variable} = {value} -%}}\n")).collect();
    Some(header + include_str!("turns.jinja"))
}
