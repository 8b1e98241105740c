//! Where things are in the initramfs.

/// PID 1, under the name that the kernel looks for.
pub const INIT: &str = "/init";

/// PID 1's program once the initramfs is out of reach.
pub const OWN_EXECUTABLE: &str = "/proc/1/exe";

/// A program that PID 1 executes in place of mounting a root disk, if it is there.
pub const STAGE2: &str = "/stage2";

/// The [`Setup`](crate::setup::Setup), as one message of the [`protocol`](crate::protocol).
pub const SETUP: &str = "/setup";

/// Holds the modules and their lists. It is absent if the host found no modules for the kernel.
pub const MODULES: &str = "/modules";

/// The list that PID 1 always loads. Each of the others is named after a transport or a file
/// system, and is loaded only if that is in use.
pub const BOOT_LIST: &str = "boot";

/// The list of the drivers of passed-through devices.
pub const PASSTHROUGH_LIST: &str = "passthrough";

/// The path of an uncompressed module.
pub fn module(name: &str) -> String {
    format!("{MODULES}/{name}.ko")
}

/// The path of a list of module names, one to a line, in the order in which they load.
pub fn list(name: &str) -> String {
    format!("{MODULES}/{name}.list")
}
