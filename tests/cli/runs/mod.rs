//! The life of a run: its defaults, its checkpoints, its folder, and what it shows of itself.

mod checkpoints;
mod damage;
mod defaults;
mod extending;
mod health;
mod output;
mod right_model;
mod watching;
