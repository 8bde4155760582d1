//! Chat and plain completions from the base model and its adapters.
//!
//! Each HTTP request has a thread on rank 0 (exchange.rs). That checks the request (request.rs), tokenises the prompt, and puts a
//! `Stream` for each choice into the `StreamQueue` (../served/). The ranks sample for one model at a time, in turns (turn.rs). The
//! thread gets the tokens back, reads them as text and tool calls (choice.rs), and writes OpenAI's objects (response.rs).

mod choice;
pub(super) mod exchange;
pub(super) mod request;
mod response;
pub(super) mod turn;
