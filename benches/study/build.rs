//! Builds the workloads for the library to embed: static, and optimised whatever the profile.

use std::env;
use std::error::Error;
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "workloads/src";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let executable =
        Path::new(&env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?).join("workloads");
    let status = Command::new(env::var_os("RUSTC").ok_or("RUSTC is not set")?)
        .args(["--edition=2024", "--target=x86_64-unknown-linux-gnu", "-Copt-level=3"])
        .args(["-Cpanic=abort", "-Cstrip=symbols", "-Ctarget-feature=+crt-static", "-o"])
        .args([executable, Path::new(SOURCE).join("main.rs")])
        .status()?;
    if status.success() { Ok(()) } else { Err("cannot build the workloads".into()) }
}
