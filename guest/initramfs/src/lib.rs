//! Builds the initramfs that holds Turnstile's PID 1 and a kernel's modules.
//!
//! Distribution kernels keep the drivers for a root disk in modules. [`Modules`] finds them on the
//! host, and [`for_guest`] packs those that a guest needs with a PID 1 that loads them and mounts
//! the root. [`Archive`] makes other initramfs images around the same PID 1. [`modules_image`] and
//! [`empty_layer`] make the disks that PID 1 mounts for itself.

mod archive;
mod cache_dir;
mod cached;
mod cpio;
mod error;
mod ext4;
mod guest;
mod index;
mod modules;
#[cfg(test)]
mod testing;

pub use archive::Archive;
pub use cache_dir::cache_dir;
pub use cached::CachedKernel;
pub use error::Error;
pub use ext4::{empty_layer, modules_image};
pub use guest::{Needs, for_guest};
pub use modules::Modules;
