//! OCI images for Turnstile: pulls them, and keeps each as one erofs file.
//!
//! A [`Source`] names an image in a registry, an archive or a layout, and a [`Store`] turns it into
//! an [`Image`]. To follow a pull, read `store/mod.rs`, `registry/mod.rs` or `local/mod.rs`,
//! `convert/` and `erofs/`. Layers go straight from their tar streams into the erofs file, so
//! nothing of an image is ever unpacked on the host.
//!
//! When a function returns, it has joined its threads and closed its sockets: the caller may fork.
//!
//! This crate is internal to Turnstile and makes no promise of stability.

mod blob;
mod compression;
mod convert;
mod digest;
mod erofs;
mod error;
mod local;
mod manifest;
mod origin;
mod progress;
mod reference;
mod registry;
mod source;
mod store;
mod tarball;
#[cfg(feature = "testing")]
pub mod testing;

pub use error::Error;
pub use manifest::RunConfig;
pub use progress::{Event, Progress, Silent};
pub use source::Source;
pub use store::{Image, Listing, Removed, Store};
