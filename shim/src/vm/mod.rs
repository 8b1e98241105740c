//! The process that runs a pod's VM, and the shim's handle on it.
//!
//! All that the process does for the shim is add and remove devices, start copies of this executable
//! in the guest, and hand their streams over. So the shim, which keeps its privileges, parses no
//! virtqueue.

mod handle;
mod pids;
mod protocol;
mod server;
mod template;
mod termination;

pub use handle::{GUEST_TIMEOUT, KillHandle, VmProcess};
pub use protocol::{Booted, DiskUse, VmRequest};
pub use server::serve;

pub const ROLE: &str = "run-vm";
