//! Sessions on the control socket, by which `ps`, `exec`, `stop` and `snapshot` reach a running VM.
//!
//! A session carries one [`Request`]. Files and streams cross it as descriptors, so the VM's process
//! opens nothing by name and copies nothing for `exec`.

mod client;
mod protocol;
mod server;

pub use client::Session;
pub use protocol::{
    Exec, MAX_MESSAGE_BYTES, NamedFiles, Reply, Request, SaveOptions, receive_files, send_files,
};
pub use server::{Backend, Server};
