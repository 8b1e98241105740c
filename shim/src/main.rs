//! `containerd-shim-turnstile-v2`: runs each container, or each pod, in a VM.
//!
//! One executable has every role. The shim serves containerd's task API (`task`), and keeps the
//! privileges that mounts need (`pod`). A child of it runs the VM (`vm`). Copies inside the guest
//! (`guest`) drive an OCI runtime there.

mod config;
mod guest;
mod lifecycle;
mod logging;
mod mount_flags;
mod oom;
mod pod;
mod rpc;
mod selinux;
mod spec;
mod stand_in;
mod task;
mod vm;

use std::env;
use std::process::ExitCode;

const RUNTIME: &str = "io.containerd.turnstile.v2";

fn main() -> ExitCode {
    turnstile_vmm::serve_if_child();
    turnstile_vmm::allow_mapped_disks();
    let outcome = match env::args().nth(1).as_deref() {
        None if env::var_os(stand_in::VARIABLE).is_some() => stand_in::serve(),
        Some(vm::ROLE) => vm::serve(),
        Some(guest::ROLE) => guest::serve(),
        Some("--check-config") => config::Config::load().map(|config| println!("{config:#?}")),
        Some("-v" | "--version") => {
            println!("containerd-shim-turnstile-v2 {}", env!("CARGO_PKG_VERSION"));
            Ok(())
        }
        _ => {
            prepare_limits();
            // The shim waits for its own children, and has no orphans to adopt.
            let config = containerd_shim::Config {
                no_reaper: true,
                no_sub_reaper: true,
                no_setup_logger: true,
                ..Default::default()
            };
            containerd_shim::run::<lifecycle::Lifecycle>(RUNTIME, Some(config));
            Ok(())
        }
    };
    if let Err(error) = outcome {
        eprintln!("{error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// Prepares the shim, and all that it starts, for the limits that they inherit from containerd.
fn prepare_limits() {
    turnstile_sys::descriptors::allow_all();
    // A write beyond the limit on a file's size then fails, and kills no pod.
    // SAFETY: the call installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}
