//! Builds the QEMU plug-in as a shared object, for the library to embed.
//!
//! Stable Cargo cannot depend on another package's artefacts. The plug-in has no dependencies, so
//! one call of the compiler does.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let status = Command::new(env::var_os("RUSTC").ok_or("RUSTC is not set")?)
        .args(["plugin/src/lib.rs", "--crate-name=plugin", "--crate-type=cdylib", "--edition=2024"])
        // QEMU uses the system's C library even where Turnstile is linked statically.
        .arg("--target=x86_64-unknown-linux-gnu")
        .args(["-Copt-level=2", "-Cpanic=abort", "-Cstrip=symbols", "-o"])
        .arg(out_dir.join("plugin.so"))
        .status()?;
    if !status.success() {
        return Err("cannot build the QEMU plug-in".into());
    }
    println!("cargo::rerun-if-changed=plugin/src");
    Ok(())
}
