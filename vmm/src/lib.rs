//! Turnstile, a small KVM microVM monitor, as a library.
//!
//! ```no_run
//! use turnstile_vmm::{Command, Disk, Vm};
//!
//! let vm = Vm::builder().rootfs(Disk::new("img")).cpus(2).agent(true).start()?;
//! let output = vm.run(&Command::new("uname").arg("-r"))?;
//! println!("Linux {}", String::from_utf8_lossy(&output.stdout));
//! vm.press_power_button();
//! println!("{}", vm.wait());
//! println!("{} disk requests", vm.stats().devices[0].total.requests);
//! # Ok::<(), turnstile_vmm::Error>(())
//! ```
//!
//! The library never prints or exits, and has no global state or signal handler but that of
//! [`DiskEngine::Mmap`]. Many VMs can share a process, and dropping a [`Vm`] frees all that it had.
//! A program that shares directories or has a [user network](Net::user) calls [`serve_if_child`] first.
//!
//! The library logs through the `log` crate, also from the VM's own threads. See [`Sandbox::On`] for
//! what a logger may do there.
//!
//! What this reference shows keeps working in later releases. Items that it hides serve
//! Turnstile's own programs, and may change at any time.

mod agent;
mod arch;
mod cmdline;
mod config;
mod console;
mod device_manager;
mod end;
mod error;
mod host;
mod kvm;
mod lifecycle;
mod loader;
mod manage;
mod memory;
mod meter;
mod pause;
mod snapshot;
pub mod stats;
mod vcpu;
mod vm;

pub use agent::{Command, Output, Process, Usage};
#[doc(hidden)]
pub use arch::{Accesses, is_linux_kernel, kaslr_of};
pub use config::*;
#[doc(hidden)]
pub use device_manager::vfio::pool;
pub use end::End;
pub use error::Error;
pub use host::{Host, Virtualization};
pub use lifecycle::Prepared;
pub use manage::Pluggable;
pub use memory::HugePages;
pub use meter::Counting;
#[doc(hidden)]
pub use meter::ExitWatch;
pub use snapshot::{
    RelayedWorkingSet, Restore, SaveParts, SavedMemory, SnapshotDraft, SnapshotOptions,
    SnapshotOrigin, check_snapshot_state,
};
pub use stats::Stats;
pub use turnstile_devices::rate_limit::Rate;
pub use turnstile_devices::virtio::block::{
    Cache as DiskCache, Engine as DiskEngine, Format as DiskFormat, allow_mapped_disks,
};
#[doc(hidden)]
pub use turnstile_devices::virtio::vsock::port_path as vsock_port_path;
pub use vm::Vm;

const MIB: u64 = 1 << 20;

/// If this process was started as the server of a [`Share`] or the helper of [`Net::user`], serves and
/// never returns. Otherwise returns at once. Call it first in `main`, before there are threads.
pub fn serve_if_child() {
    turnstile_fsd::serve_if_child();
    turnstile_usernet::serve_if_child();
}

/// The default kernel command line, for another VMM that Turnstile is compared with.
#[doc(hidden)]
pub fn default_cmdline() -> String {
    arch::DEFAULT_CMDLINE.join(" ")
}
