//! The images behind a disk: one raw image, or a base with copy-on-write layers on it.
//!
//! `stack.rs` finds the layer that holds a byte, from tables in memory. The data then moves as it does
//! for a raw image, straight between that layer's file and the guest.

mod copy;
mod layer;
mod overlay;
mod place;
mod qcow2;
mod sparse;
mod stack;
mod table;

pub use copy::copy_image;
pub use layer::{Format, Layer};
pub use overlay::create_overlay;
pub(super) use stack::Location;
pub use stack::{Shape, Stack};
