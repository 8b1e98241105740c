//! The whole crate, against real registries, real builders of images and the kernel's erofs.
//!
//! Mounting takes root. Every server is on loopback.

#![cfg(test)]

mod archives;
mod docker;
mod faults;
mod layers;
mod mock;
mod mount;
mod random;
mod registry;
mod settings;
mod store;
mod workspace;
