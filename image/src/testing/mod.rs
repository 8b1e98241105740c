//! Fixtures for tests: builders of images, a real registry, and a small HTTP server.
//!
//! They panic where they fail, and name the Debian package of a program that is missing.

#![allow(clippy::unwrap_used, reason = "a fixture that fails should fail its test")]

mod certificates;
mod image;
mod layer;
mod program;
mod registry;
mod server;

pub use certificates::Certificates;
pub use image::{Compression, ImageBuilder};
pub use layer::LayerBuilder;
pub use program::run;
pub use registry::Registry;
pub use server::{Request, Response, Server};

/// `sha256:` and the hash of `bytes`.
pub fn sha256(bytes: &[u8]) -> String {
    crate::digest::sha256(bytes)
}
