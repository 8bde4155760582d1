//! NVIDIA's GPUs.
//!
//! gpus.rs lists them through the driver, and gpu_models.rs has their data sheets. nvrtc.rs compiles zrl's kernels, and module.rs launches
//! them. kernels.rs binds libtorch's own fused kernels, and event.rs times a stream.

pub(super) mod event;
pub(super) mod gpu_models;
pub(super) mod gpus;
pub(super) mod kernels;
pub(super) mod module;
pub(super) mod nvrtc;
