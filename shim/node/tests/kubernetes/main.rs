//! The program outside a cluster.
//!
//! The shim's test of this name runs it inside one. Sharing the name makes
//! `cargo test --workspace --test kubernetes` build the program for that test.

use std::process::Command;

#[test]
fn misuse_is_explained() {
    for (arguments, hint) in
        [(&["run"][..], "NODE_NAME"), (&[], "usage"), (&["run", "now"], "usage")]
    {
        let mut command = Command::new(env!("CARGO_BIN_EXE_turnstile-node"));
        let output = command.args(arguments).env_clear().output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains(hint), "{output:?}");
    }
}
