//! `containerd-shim-turnstile-v2`: runs each container, or each pod, in a VM.
//!
//! One executable plays every part. The shim serves containerd's task API (`task`), and keeps the
//! privileges that mounts need (`pod`). A child of it runs the VM (`vm`). Copies inside the guest
//! (`guest`) drive an OCI runtime there.

mod config;
mod guest;
mod lifecycle;
mod mount_flags;
mod pod;
mod rpc;
mod spec;
mod task;
mod vm;

use std::env;
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{Mode, OFlags, open};

const RUNTIME: &str = "io.containerd.turnstile.v2";

fn main() -> ExitCode {
    turnstile_vmm::serve_if_child();
    let outcome = match env::args().nth(1).as_deref() {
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
                ..Default::default()
            };
            containerd_shim::run::<lifecycle::Lifecycle>(RUNTIME, Some(config));
            Ok(())
        }
    };
    outcome.map_or_else(
        |error| {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// For the shim and all that it starts, which have containerd's limits otherwise.
fn prepare_limits() {
    turnstile_sys::descriptors::allow_all();
    // A write beyond the limit on a file's size then fails, and kills no pod.
    // SAFETY: it installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// It only makes system calls, so it may come between `fork` and `exec`.
fn set_oom_score(adjustment: &str) -> std::io::Result<()> {
    let file = open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    Ok(rustix::io::write(file, adjustment.as_bytes()).map(drop)?)
}

/// Even if a holder has panicked, so that the rest can still be cleaned up.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
