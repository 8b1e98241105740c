//! What Turnstile's tests and benchmarks share.
//!
//! - [`needs!`] moves a whole test binary to the emulated host where this machine falls short.
//! - [`Host`] runs any command there, as `turnstile-lab host` does.
//! - [`Devices`] gives it an IOMMU and devices to pass through.
//! - [`Process`] and [`Terminal`] drive a command as a user would, and never wait without limit.
//!
//! ```no_run,standalone_crate
//! use std::process::Command;
//! use turnstile_lab::Process;
//!
//! turnstile_lab::needs!(LinuxKvm);
//!
//! let mut vm = Process::spawn(Command::new("turnstile").args(["--kernel", "vmlinux"]));
//! vm.wait_for("# ");
//! vm.send("poweroff -f\n");
//! vm.finish().assert_code(0);
//! ```

mod capture;
mod need;
mod network;
mod process;
mod qemu_img;
mod terminal;

pub use need::{Need, wants_iommufd};
pub use network::{enter_network_namespace, load_modules, load_pod_network_modules};
pub use process::{Output, Process, eventually};
pub use qemu_img::QemuImg;
pub use rustix::process::Signal;
pub use terminal::Terminal;
pub use turnstile_emulator::{
    Devices, Host, TestDevice, is_emulated_host, serve_if_inside, virtual_functions,
};
