//! Builds PID 1 as a static executable, for the library to embed.
//!
//! Stable Cargo cannot depend on another package's binary, so this runs a second Cargo.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";
const PACKAGE: &str = "turnstile-init";
const PROFILE: &str = "init";
/// At a fixed address, the program has no relocations to apply when it starts.
const RUSTFLAGS: [&str; 2] = ["-Ctarget-feature=+crt-static", "-Crelocation-model=static"];

fn main() -> Result<(), Box<dyn Error>> {
    let source = Path::new("../init");
    // The outer Cargo holds the lock on its own target directory.
    let target_dir = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);

    let status = Command::new(env::var_os("CARGO").ok_or("CARGO is not set")?)
        .current_dir(source)
        .args(["build", "--locked", "--bin", PACKAGE, "--profile", PROFILE, "--target", TARGET])
        .arg("--target-dir")
        .arg(&target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        // This outranks every other source of flags, so the host's never reach the guest.
        .env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f"))
        // Clippy and coverage tools put themselves in front of the compiler with these.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("RUSTC_WRAPPER")
        .status()?;
    if !status.success() {
        return Err(format!("cannot build {PACKAGE}, which needs the static C library").into());
    }

    let executable = target_dir.join(TARGET).join(PROFILE).join(PACKAGE);
    println!("cargo::rustc-env=TURNSTILE_INIT={}", executable.display());
    println!("cargo::rerun-if-changed={}", source.display());
    println!("cargo::rerun-if-changed=../../vmm/sys/frame");
    println!("cargo::rerun-if-changed=../../vmm/sys/netlink");
    println!("cargo::rerun-if-changed=../../Cargo.lock");
    Ok(())
}
