//! Firecracker's microVM metadata service (MMDS): a JSON document that the host writes, and that
//! the guest reads by HTTP from an address that exists only inside its network device.
//!
//! The crate opens no socket and starts no thread. The device asks [`route`] about each frame from
//! the guest, gives a [`Server`] those that are for it, and takes the answers. To follow a request,
//! read `server.rs`, `tcp.rs`, `connection.rs`, `http.rs` and `api.rs`.
//!
//! This crate is internal to Turnstile and makes no promise of stability.

mod api;
mod connection;
mod counters;
mod http;
mod port;
mod route;
mod server;
mod settings;
mod store;
mod tcp;
#[cfg(feature = "testing")]
pub mod testing;
mod token;

pub use counters::Counters;
pub use route::{ROUTE_LEN, Route, route};
pub use server::Server;
pub use settings::{Settings, Version};
pub use store::{Store, StoreError};
