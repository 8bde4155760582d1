//! The engine against transformers, and its guarantees, on real processes.
