//! A snapshot replaces only a snapshot, and appears whole or not at all.

use std::os::unix::fs::{PermissionsExt, symlink};

use turnstile::SnapshotDraft;

use super::*;

#[test]
fn nothing_of_the_users_is_replaced() {
    let scratch = Scratch::new();
    let guest = Guest::boot(builder(&scratch, &[Step::Wait]));
    let refusal = |name| guest.vm.snapshot(scratch.path(name)).unwrap_err().to_string();
    fs::create_dir(scratch.path("saved")).unwrap();
    scratch.write("saved/state", "mine");
    assert!(refusal("saved").contains("neither empty nor a snapshot"));
    assert!(refusal(KERNEL).contains("Not a directory"));
    assert!(refusal("no/parent").contains("No such file"));

    fs::remove_file(scratch.path("saved/state")).unwrap();
    guest.vm.snapshot(scratch.path("saved")).unwrap();
    scratch.write("saved/notes.txt", "mine");
    assert!(refusal("saved").contains("`notes.txt` is in it, and is no part of the snapshot"));
    assert_eq!(scratch.read("saved/notes.txt"), b"mine");
    assert!(!scratch.path(".saved.partial").exists());
    guest.finish();
}

#[test]
fn a_snapshot_is_its_owners_alone_and_is_swapped_in_whole() {
    let scratch = Scratch::new();
    let guest = Guest::boot(builder(&scratch, &[Step::Wait, Step::Wait]));
    guest.vm.snapshot(scratch.path("saved")).unwrap();
    let mode = |name| fs::metadata(scratch.path(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["saved", "saved/state", "saved/memory"].map(mode), [0o700, 0o600, 0o600]);
    let first = contents(&scratch.path("saved"));
    let early = restore(&scratch, "saved");

    let other_save = SnapshotDraft::create(scratch.path("saved")).unwrap();
    let error = guest.vm.snapshot(scratch.path("saved")).unwrap_err().to_string();
    assert!(error.ends_with("another snapshot is being written there"), "{error}");
    drop(other_save);
    assert_eq!(contents(&scratch.path("saved")), first);

    // This is what a save leaves when it is killed.
    fs::create_dir(scratch.path(".saved.partial")).unwrap();
    scratch.write(".saved.partial/memory", "half");
    symlink("saved", scratch.path("link")).unwrap();
    guest.advance();
    guest.vm.snapshot(scratch.path("link/")).unwrap();
    assert!(scratch.path("link").is_symlink() && !scratch.path(".saved.partial").exists());

    let early = Guest::start(early);
    early.advance();
    early.finish();
    Guest::start(restore(&scratch, "saved")).finish();
}
