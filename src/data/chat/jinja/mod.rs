//! Chat templates as Jinja programs.
//!
//! `ChatTemplate` (template.rs) renders one as transformers does, with Python's behaviour where minijinja's differs (python.rs), and within
//! limits on what it may build (limits.rs). files.rs reads a model's templates, and bundled/ has zrl's own.

pub(super) mod bundled;
pub(super) mod files;
mod limits;
pub(super) mod python;
pub(super) mod template;
