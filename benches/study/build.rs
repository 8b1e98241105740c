//! Builds the workloads for the library to embed: static, and optimised whatever the profile.
//! Also names the commit, which a study records.

use std::env;
use std::error::Error;
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "workloads/src";

fn main() -> Result<(), Box<dyn Error>> {
    name_commit();
    build_workloads()
}

/// Sets `TURNSTILE_COMMIT`, unless the source is no Git checkout.
fn name_commit() {
    if git("ls-files --error-unmatch build.rs").is_none() {
        return;
    }
    if let Some(commit) = git("describe --always --dirty --abbrev=12 --exclude=*") {
        println!("cargo::rustc-env=TURNSTILE_COMMIT={commit}");
    }
    let mut watched = git("rev-parse --git-path logs/HEAD").unwrap_or_default();
    // Any edit makes the tree dirty. A debug build's figures are not cited, so it is spared the wait.
    if env::var("PROFILE").is_ok_and(|it| it == "release") {
        watched += "\n";
        watched += &git("ls-files :/*.rs :/*.toml :/Cargo.lock").unwrap_or_default();
    }
    for path in watched.lines().filter(|it| Path::new(it).exists()) {
        println!("cargo::rerun-if-changed={path}");
    }
}

fn git(words: &str) -> Option<String> {
    let output = Command::new("git").args(words.split(' ')).output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    if output.status.success() { Some(text.trim().into()) } else { None }
}

fn build_workloads() -> Result<(), Box<dyn Error>> {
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
