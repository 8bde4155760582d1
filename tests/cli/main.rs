//! The real program, in a temporary folder, on tiny models.

mod adapters;
mod bad_input;
mod base_models;
mod checkpoints;
mod damage;
#[path = "../../src/testing/device.rs"]
mod device;
mod distillation;
mod exports;
mod families;
mod faults;
mod fused_kernels;
mod generation;
mod gpus;
mod hub;
mod installed;
mod launchers;
mod limits;
mod liveness;
mod mixes;
mod mock_hub;
mod numbers;
mod objectives;
mod online;
mod output;
mod planning;
mod project;
mod recipes;
mod release;
mod serve;
mod server;
mod server_faults;
mod sizing;
mod steps;
mod traffic;
mod watching;
