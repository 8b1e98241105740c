//! A snapshot replaces only a snapshot, and appears whole or not at all.

use std::os::unix::fs::{PermissionsExt, symlink};

use turnstile::{Disk, SnapshotDraft, SnapshotOptions, SnapshotOrigin};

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

#[test]
fn the_state_gets_the_sealed_configuration_whatever_the_vm_has_written() {
    let scratch = Scratch::new();
    let sealed = builder(&scratch, &[Step::Wait]).prepare().unwrap().snapshot_origin().seal();
    let origin = SnapshotOrigin::unseal(&sealed.unwrap()).unwrap();
    let disk = Disk::new(scratch.path(DISK)).read_only(true);
    let vm = Guest::boot(builder(&scratch, &[Step::Wait]).disk(disk)).vm;

    let draft = SnapshotDraft::create(scratch.path("saved")).unwrap();
    let files = draft.create_files(&vm.snapshot_file_names().unwrap()).unwrap();
    let mut vms_own_state = files["state"].try_clone().unwrap();
    let kept = vm.save(files, SnapshotOptions::default()).unwrap();
    draft.set_origin(&origin).unwrap();
    draft.publish(kept).unwrap();
    vms_own_state.write_all(b"too late").unwrap();
    assert_eq!(restore(&scratch, "saved").config().virtio.disks, []);
    assert!(SnapshotOrigin::unseal(&vms_own_state).is_err());
}
