//! Safe wrappers of `torch.distributed`: the backend that runs collectives (backend.rs), and the key-value store (store.rs).

pub(super) mod backend;
pub(super) mod store;
