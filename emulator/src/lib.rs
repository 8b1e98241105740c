//! An emulated x86 host with nested paging, for machines whose KVM cannot run Linux.
//!
//! QEMU, without acceleration, boots a distribution kernel on an AMD processor that has AMD-V, so
//! `/dev/kvm` works inside. The one program that runs there is the calling executable. It needs no
//! root, and sees only the files and disks that it is given.
//!
//! [`Emulator`] describes and makes such a run. [`Host`] builds on it, for studies and tests: it runs
//! any command there, among all of this machine's files.
//!
//! ```no_run
//! use turnstile_emulator::{Confinement, Emulator, Installation, is_supervised_program};
//!
//! turnstile_emulator::serve_if_inside();
//! if is_supervised_program() {
//!     println!("{:?}", std::fs::read_to_string("/greeting"));
//! } else {
//!     let mut emulator = Emulator::new(Installation::find()?, Confinement::Full, 1, 64 << 20);
//!     emulator.input_file("/greeting", b"hello".to_vec());
//!     println!("{}", emulator.run()?);
//! }
//! # Ok::<(), turnstile_emulator::Error>(())
//! ```

mod confinement;
mod descriptors;
mod disk;
mod emulator;
mod error;
mod executable;
mod host;
mod installation;
mod job;
mod kvm;
mod message;
mod mux;
mod plugin;
mod probe;
mod qemu;
mod session;
mod size_watch;
mod stdio;
mod supervisor;
mod tsc;

pub use confinement::Confinement;
pub use disk::Disk;
pub use emulator::Emulator;
pub use error::Error;
pub use host::{
    Devices, Host, TestDevice, load_modules, load_pod_network_modules, serve_if_inside,
    virtual_functions,
};
pub use installation::{Installation, find_kernel, find_program, find_qemu};
pub use kvm::{kvm_module, open_kvm};
pub use message::Stream;
pub use mux::Mux;
pub use probe::QemuInfo;
pub use session::{RunHandle, SignalKind};
pub use stdio::{Blocking, is_full, is_same_file};
pub use supervisor::{is_supervised_program, open_side_channel};

/// The word on the emulated host's kernel command line by which programs know where they are.
const EMULATED_MARK: &str = "turnstile.emulated=1";
const INSTRUCTION_CLOCK_MARK: &str = "turnstile.clock=instructions";

/// Whether this process runs on an emulated host. Only the first call needs `/proc`.
pub fn is_emulated_host() -> bool {
    static IS_EMULATED: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    *IS_EMULATED.get_or_init(|| has_kernel_parameter(EMULATED_MARK))
}

/// Whether this process runs on an emulated host whose clock counts instructions.
pub fn has_instruction_clock() -> bool {
    has_kernel_parameter(INSTRUCTION_CLOCK_MARK)
}

fn has_kernel_parameter(parameter: &str) -> bool {
    std::fs::read_to_string("/proc/cmdline")
        .is_ok_and(|cmdline| cmdline.split_whitespace().any(|word| word == parameter))
}
