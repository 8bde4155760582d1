//! The real program, in a temporary folder, on tiny models.

mod agreement;
#[path = "../../src/testing/device.rs"]
mod device;
mod hardware;
mod inputs;
mod installed;
mod mock_hub;
mod project;
mod ranks;
mod release;
mod runs;
mod script_server;
mod serve;
mod server;
mod server_faults;
