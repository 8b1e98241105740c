//! Links the guest.
//!
//! This calls `rustc` itself. The guest needs its own profile and linker flags whatever the
//! workspace is built with, and the host's target will do, so nobody has to install another.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() {
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    for input in ["common/src", "image/src", "image/link.ld"] {
        println!("cargo::rerun-if-changed={input}");
    }
    run(rustc("common/src/lib.rs", &out_dir.join("libturnstile_bare_common.rlib"))
        .args(["--crate-type=rlib", "--crate-name=turnstile_bare_common"]));
    run(rustc("image/src/lib.rs", &out_dir.join("bare.elf"))
        .args(["--crate-type=bin", "--crate-name=bare", "--extern=turnstile_bare_common", "-L"])
        .arg(&out_dir)
        .args(["-Clto", "-Cstrip=debuginfo"])
        .arg("-Clink-args=-nostdlib -static -Wl,--build-id=none -Timage/link.ld"));
}

fn rustc(source: &str, output: &Path) -> Command {
    let mut command = Command::new(env::var_os("RUSTC").expect("Cargo sets RUSTC"));
    command
        .args(["--edition=2024", "--target=x86_64-unknown-linux-gnu", "-Copt-level=3"])
        .args(["-Cpanic=abort", "-Crelocation-model=static", "-Ccodegen-units=1", source, "-o"])
        .arg(output);
    command
}

fn run(command: &mut Command) {
    let status = command.status().expect("cannot run rustc");
    assert!(status.success(), "{command:?} ended with {status}");
}
