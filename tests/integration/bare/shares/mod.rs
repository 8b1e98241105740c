//! Shared directories, from the bundled server and from the stock ones.

mod bundled;
mod dax;
mod frontend;
mod snapshots;
mod stock;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use turnstile_bare::line::{Found, Replied};
use turnstile_bare::pattern::checksum;
use turnstile_bare::step::{Access, Check, Load, Lookup, Mount, OpenFile, Operation};
use turnstile_bare::{Name, Step};

use crate::pick;
use crate::support::*;

const SHARED: &str = "shared";
/// Holds the guest's pattern.
const FILE: &str = "shared/file";

fn scratch_with_share() -> Scratch {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path(SHARED)).unwrap();
    fs::copy(scratch.path(DISK), scratch.path(FILE)).unwrap();
    scratch
}

/// A VM with [`SHARED`] as its `--share`, and `options` after that.
fn sharing(scratch: &Scratch, transport: &str, options: &str, steps: &[Step]) -> Command {
    let mut command = scratch.vm(steps);
    command.args(["--transport", transport, "--share", &format!("tag={SHARED}{options}")]);
    command
}

fn mount(queue: u16) -> Step {
    Step::Mount(Mount { queue, ..Mount::default() })
}

fn lookup(name: &str) -> Step {
    Step::Lookup(Lookup { name: Name::new(name), descend: false })
}

fn descend(name: &str) -> Step {
    Step::Lookup(Lookup { name: Name::new(name), descend: true })
}

fn open(writable: bool) -> Step {
    Step::OpenFile(OpenFile { writable })
}

fn read_file(offset: u64, bytes: u32) -> Step {
    Step::File(Access::read(offset, bytes))
}

fn write_file(offset: u64, bytes: u32, fill: u8) -> Step {
    Step::File(Access::write(offset, bytes, fill))
}

/// How a lookup or a getattr of that path comes back.
fn found(scratch: &Scratch, path: &str) -> Found {
    let metadata = fs::symlink_metadata(scratch.path(path)).unwrap();
    Found { error: 0, inode: metadata.ino(), bytes: metadata.len(), mode: metadata.mode() }
}

const DONE: Replied = Replied { error: 0, bytes: 0, checksum: 0 };

fn failed(errno: i32) -> Replied {
    Replied { error: errno.cast_unsigned(), ..DONE }
}

fn data(bytes: &[u8]) -> Replied {
    Replied { bytes: bytes.len().try_into().unwrap(), checksum: checksum(bytes), ..DONE }
}

/// Has a guest use every kind of request that it knows, and checks what both sides see.
/// `vm` must give it [`SHARED`] under the tag `tag`.
#[track_caller]
fn assert_serves(scratch: &Scratch, vm: impl FnOnce(&[Step]) -> Console) {
    let load = Load { count: 100, depth: 32, check: Check::All, ..Load::default() };
    let large = Load { count: 4, depth: 2, bytes: 1 << 20, ..load };
    let before = found(scratch, FILE);
    let console = vm(&[
        lookup("missing"),
        lookup("file"),
        Step::Getattr,
        open(true),
        Step::FileLoad(load),
        Step::FileLoad(Load { operation: Operation::Write, ..large }),
        Step::FileLoad(large),
        Step::LookupLoad(load),
        write_file(before.bytes - 1, 3, b'x'),
        read_file(before.bytes - 5000, 8192),
    ]);

    let mounted = console.first(pick!(Mounted));
    assert_eq!((mounted.tag, mounted.request_bytes), (Name::new("tag"), 1 << 20));
    let missing = Found { error: libc::ENOENT.cast_unsigned(), ..Found::default() };
    assert_eq!(console.all(pick!(Found)), [missing, before, before]);
    let requests: Vec<_> = console.all(pick!(Measured)).iter().map(|it| it.requests).collect();
    assert_eq!(requests, [100, 4, 4, 100]);
    let contents = scratch.read(FILE);
    assert_eq!(contents[DISK_BYTES - 1..], *b"xxx");
    let replies = [DONE, Replied { bytes: 3, ..DONE }, data(&contents[DISK_BYTES - 5000..])];
    assert_eq!(console.all(pick!(Replied)), replies);
}

/// Has a guest read [`FILE`], reset the device, and do the same again, twice over.
#[track_caller]
fn assert_survives_resets(scratch: &Scratch, vm: impl FnOnce(&[Step]) -> Console) {
    let session = |event_idx| {
        let mount = Step::Mount(Mount { event_idx, ..Mount::default() });
        [mount, lookup("file"), open(false), read_file(512, 100)]
    };
    let console = vm([true, false, true].map(session).as_flattened());
    assert_eq!(console.all(pick!(Replied)), [DONE, data(&scratch.read(FILE)[512..612])].repeat(3));
}

/// How often the last VM's server did each FUSE operation.
fn operation_counts(scratch: &Scratch) -> BTreeMap<String, u64> {
    let operations = scratch.typed_stats().shares.remove(0).operations.unwrap();
    operations.into_iter().map(|(name, operation)| (name, operation.count)).collect()
}
