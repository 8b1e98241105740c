//! A program that never calls `serve_if_child`, which is why this test has one to itself.

use turnstile_fsd::{Options, Server};

#[test]
fn spawning_says_what_is_missing() {
    let dir = tempfile::tempdir().unwrap();
    let error = Server::spawn(&Options::new(dir.path())).err().unwrap();
    assert!(error.to_string().contains("call `serve_if_child()` first in `main`"), "{error}");
}
