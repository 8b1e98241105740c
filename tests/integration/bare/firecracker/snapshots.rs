//! Snapshots through Firecracker's API: a state file and a memory file.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};

use super::client::load;
use super::*;

const MEMORY_BYTES: usize = 16 << 20;
const READ_BYTES: u32 = 256 << 10;

/// The page of the VM's generation ID, which every restore changes.
const GENERATION_PAGE: usize = 0xe_f000;

fn small(tracks: bool) -> Value {
    json!({ "machine-config": { "vcpu_count": 1, "mem_size_mib": 16, "track_dirty_pages": tracks } })
}

/// A guest whose disk fills a new buffer between each two waits.
fn reader(scratch: &Scratch, tracks: bool) -> (Process, Client) {
    let mut steps = vec![Step::Wait];
    for index in 0..4 {
        steps.extend([read(index * 8, READ_BYTES), Step::Wait]);
    }
    serve_until_waiting(scratch, configured(scratch, &steps, small(tracks)))
}

fn memory(scratch: &Scratch, name: &str) -> Vec<u8> {
    let mut bytes = scratch.read(name);
    assert_eq!(bytes.len(), MEMORY_BYTES);
    bytes[GENERATION_PAGE..][..4096].fill(0);
    bytes
}

/// Copies all of `diff` that is no hole over `base`, as a rebase tool does. Returns how much that is.
fn rebase(scratch: &Scratch, diff: &str, base: &str) -> u64 {
    let diff = File::open(scratch.path(diff)).unwrap();
    let base = File::options().write(true).open(scratch.path(base)).unwrap();
    let mut copied = 0;
    let mut end = 0;
    while let Ok(start) = seek(&diff, SeekFrom::Data(end)) {
        end = seek(&diff, SeekFrom::Hole(start)).unwrap();
        let mut bytes = vec![0; (end - start).try_into().unwrap()];
        diff.read_exact_at(&mut bytes, start).unwrap();
        base.write_all_at(&bytes, start).unwrap();
        copied += end - start;
    }
    copied
}

#[test]
fn a_restored_guest_takes_over_the_image_and_the_saved_one_waits_for_it() {
    for flag in ["--show-level", "--enable-pci"] {
        let scratch = Scratch::new();
        let steps = [write(0, 512, 1), Step::Wait, write(1, 512, 2), read(0, 1024), Step::Wait];
        let mut command = configured(&scratch, &steps, small(false));
        command.arg(flag);
        let (_saved, mut first) = serve_until_waiting(&scratch, command);
        first.snapshot("Full", "memory");
        assert_eq!(scratch.path("memory").metadata().unwrap().permissions().mode() & 0o777, 0o600);

        // The transport is the snapshot's, whatever this process was told.
        let (mut vm, mut second) = serve(&scratch, scratch.turnstile());
        let mut paused = load("File", "memory");
        paused["resume_vm"] = false.into();
        second.tell("PUT", "/snapshot/load", paused);
        assert_eq!(second.get("/")["state"], "Paused");
        assert_eq!(second.get("/vm/config")["drives"], first.get("/vm/config")["drives"]);
        first.refused("PATCH", "/vm", json!({ "state": "Resumed" }), "the drive root is in use");
        second.set_state("Resumed");
        advance(&mut vm);
        let written = [[1; 512], [2; 512]].concat();
        assert_eq!(resume(vm).completions()[1], read_of(&written));
        assert_eq!(scratch.read(DISK)[..1024], written);
        first.set_state("Resumed");
    }
}

#[test]
fn diffs_add_up_to_a_full_snapshot_with_and_without_tracking() {
    for tracks in [true, false] {
        let scratch = Scratch::new();
        let (mut vm, mut client) = reader(&scratch, tracks);
        scratch.write("base", vec![7; MEMORY_BYTES]);
        client.snapshot("Diff", "base");
        client.set_state("Resumed");
        advance(&mut vm);
        client.snapshot("Diff", "diff");
        let copied = rebase(&scratch, "diff", "base");
        assert!(!tracks || copied < 2 * u64::from(READ_BYTES), "{copied}");
        client.set_state("Resumed");
        advance(&mut vm);
        client.snapshot("Diff", "base");
        client.snapshot("Full", "full");
        assert!(memory(&scratch, "base") == memory(&scratch, "full"));
        drop(vm);

        // A restored guest maps the very file that it is then saved over.
        let (mut vm, mut client) = serve(&scratch, scratch.turnstile());
        let mut body = load("File", "base");
        body["track_dirty_pages"] = tracks.into();
        client.tell("PUT", "/snapshot/load", body);
        advance(&mut vm);
        client.snapshot("Diff", "second");
        rebase(&scratch, "second", "full");
        client.snapshot("Full", "base");
        assert!(memory(&scratch, "base") == memory(&scratch, "full"));
        client.set_state("Resumed");
        advance(&mut vm);
        assert_eq!(resume(vm).statuses(), [Completed::OK; 2]);
    }
}

#[test]
fn a_failed_snapshot_leaves_no_file_and_loses_no_dirty_page() {
    let scratch = Scratch::new();
    let (mut vm, mut client) = reader(&scratch, true);
    client.snapshot("Full", "base");
    let state = scratch.read("state");
    client.set_state("Resumed");
    advance(&mut vm);
    let create = |state, memory| json!({ "snapshot_path": state, "mem_file_path": memory, "snapshot_type": "Diff" });
    client.refused("PUT", "/snapshot/create", create("state", "new"), "paused");
    client.set_state("Paused");
    client.refused("PUT", "/snapshot/create", create("state", "no/new"), "mem_file_path no/new");
    client.refused("PUT", "/snapshot/create", create("new", "/dev/null"), "no regular file");
    client.refused("PUT", "/snapshot/create", create("new", "new"), "the same file");
    assert!(scratch.read("state") == state && !scratch.path("new").exists());
    client.snapshot("Diff", "base");
    client.snapshot("Full", "full");
    assert!(memory(&scratch, "base") == memory(&scratch, "full"));
}

#[test]
fn a_wrong_snapshot_is_refused_by_name_and_the_right_one_still_loads() {
    let scratch = Scratch::new();
    let (_saved, mut client) = reader(&scratch, false);
    client.snapshot("Full", "memory");
    let version = run(scratch.turnstile().arg("--snapshot-version")).stdout;
    assert_eq!(version, "v1.0.0\n");
    assert_eq!(run(scratch.turnstile().args(["--describe-snapshot", "state"])).stdout, version);

    let good = scratch.read("state");
    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;
    let later = String::from_utf8(good.clone()).unwrap().replacen(" 1 ", " 2 ", 1);
    let foreign = [&[0][..], &0x0710_1984_8664_0000_u64.to_le_bytes(), &[9; 99]].concat();
    let (mut vm, mut client) = serve(&scratch, scratch.turnstile());
    for (bytes, reason) in [
        (&flipped[..], "checksum"),
        (&good[..good.len() - 1], "checksum"),
        (&[], "empty"),
        (later.as_bytes(), "version 2"),
        (&foreign, "Firecracker wrote it"),
    ] {
        scratch.write("state", bytes);
        client.refused("PUT", "/snapshot/load", load("File", "memory"), reason);
    }
    scratch.write("state", good);
    client.refused("PUT", "/snapshot/load", load("File", DISK), "bytes");
    client.refused("PUT", "/snapshot/load", load("Uffd", "missing"), "backend_path missing");
    let mut body = load("File", "memory");
    body["network_overrides"] = json!([{ "iface_id": "eth9", "host_dev_name": "tap9" }]);
    client.refused("PUT", "/snapshot/load", body, "eth9");
    client.tell("PUT", "/snapshot/load", load("File", "memory"));
    advance(&mut vm);
}
