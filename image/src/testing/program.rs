//! Runs the programs that fixtures and tests need.

use std::process::{Child, Command, Stdio};

/// Starts `command`, which comes from the Debian package `package`.
pub(super) fn spawn(command: &mut Command, package: &str) -> Child {
    command.stdin(Stdio::null()).spawn().unwrap_or_else(|error| {
        panic!("cannot run {:?}: {error}; install {package}", command.get_program())
    })
}

/// Runs `command`, from the Debian package `package`, which must succeed. Returns its output.
pub fn run(command: &mut Command, package: &str) -> Vec<u8> {
    let child = spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()), package);
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{stderr}", output.status);
    output.stdout
}
