//! Disks and pmem in snapshots.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use turnstile::{Disk, DiskFormat, Pmem, SnapshotOptions, VmBuilder};
use turnstile_bare::Step;
use turnstile_bare::disk::lost_journal_blocks;
use turnstile_bare::pattern::checksum;
use turnstile_bare::step::{Access, Journal, Open};
use turnstile_devices::virtio::block::{Image, Layer, OpenOptions, Stack};
use turnstile_lab::{QemuImg, eventually};

use super::{Guest, builder, contents, restore};
use crate::pick;
use crate::support::*;

fn clone_of(scratch: &Scratch, name: &str) -> Guest {
    Guest::start(restore(scratch, name))
}

/// The names of a snapshot's files for the first disk, from the lowest up.
fn disk_files(dir: &Path) -> Vec<String> {
    let names = (0..20).map(|index| format!("disk0.{index}")).chain(["disk0".into()]);
    names.filter(|name| dir.join(name).metadata().is_ok_and(|it| it.len() > 0)).collect()
}

#[test]
fn each_clone_has_the_disk_of_the_moment_of_the_snapshot_to_itself() {
    let scratch = Scratch::new();
    let mut saved = scratch.read(DISK)[..128 << 10].to_vec();
    saved[512..1024].fill(1);
    let mut changed = saved.clone();
    changed[1024..9216].fill(2);
    scratch.write("own.img", scratch.read(DISK));
    QemuImg(scratch.dir()).run("convert -c -f raw -O qcow2 disk.img shared.qcow2");
    QemuImg(scratch.dir()).run("convert -c -f raw -O qcow2 disk.img own.qcow2");
    let disk = |name| Disk::new(scratch.path(name));
    let disks = [
        disk("own.img").direct(true),
        disk("own.qcow2").format(DiskFormat::Qcow2),
        disk(DISK).ephemeral(true),
        disk(DISK).overlay(scratch.path("top.qcow2")),
        disk("shared.qcow2").format(DiskFormat::Qcow2).ephemeral(true),
    ];
    let look = read(0, 128 << 10);
    let reopen = Step::Open(Open::default());
    let steps = [write(1, 512, 1), Step::Wait, look, write(2, 8192, 2), look, reopen];
    let dir = scratch.path("snapshot");
    for disk in disks {
        let original = Guest::boot(builder(&scratch, &steps).disk(disk.clone()));
        original.vm.snapshot(&dir).unwrap();
        let files = contents(&dir);
        let geometry = original.finish().disk();

        for clone in [clone_of(&scratch, "snapshot"), clone_of(&scratch, "snapshot")] {
            let console = clone.finish();
            assert_eq!(console.completions()[0], read_of(&saved), "{disk:?}");
            assert_eq!(console.completions()[2], read_of(&changed), "{disk:?}");
            assert_eq!(console.disk(), geometry);
        }
        assert!(contents(&dir) == files);
    }
}

#[test]
fn a_copy_keeps_its_holes_and_is_shared_with_the_snapshots_of_its_clones() {
    let scratch = Scratch::new();
    scratch.resize(DISK, 1 << 30);
    let mut expected = vec![0; 4096];
    expected[..512].fill(1);
    let steps = [Step::Wait, write(1 << 20, 512, 1), Step::Wait, read(1 << 20, 4096)];
    let [first, second] = ["first", "second"].map(|name| scratch.path(name));
    let original = Guest::boot(builder(&scratch, &steps).disk(Disk::new(scratch.path(DISK))));
    original.vm.snapshot(&first).unwrap();
    drop(original);
    fs::remove_file(scratch.path(DISK)).unwrap();
    let copy = first.join("disk0").metadata().unwrap();
    assert!(copy.blocks() * 512 < 2 * DISK_BYTES as u64);

    let clone = clone_of(&scratch, "first");
    clone.advance();
    clone.vm.snapshot(&second).unwrap();
    assert_eq!(second.join("disk0.0").metadata().unwrap().ino(), copy.ino());
    fs::remove_dir_all(first).unwrap();
    assert_eq!(clone_of(&scratch, "second").finish().completions(), [read_of(&expected)]);
}

#[test]
fn an_image_that_is_only_named_must_be_there_unchanged() {
    let scratch = Scratch::new();
    let path = scratch.path(DISK);
    let dir = scratch.path("snapshot");
    let devices: [(&str, &dyn Fn(VmBuilder) -> VmBuilder); 3] = [
        ("--disk", &|vm| vm.disk(Disk::new(&path).read_only(true))),
        ("--disk", &|vm| vm.disk(Disk::new(&path).ephemeral(true))),
        ("--pmem", &|vm| vm.pmem(Pmem::new(&path).read_only(true))),
    ];
    for (flag, add) in devices {
        Guest::boot(add(builder(&scratch, &[Step::Wait]))).vm.snapshot(&dir).unwrap();
        assert!(disk_files(&dir).is_empty() && !dir.join("pmem0").exists());
        let assert_refusal = |part: &str| {
            let error = restore(&scratch, "snapshot").prepare().unwrap_err().to_string();
            let start = format!("{flag} {}: ", path.display());
            assert!(error.starts_with(&start) && error.contains(part), "{error}");
        };

        let bytes = scratch.read(DISK);
        let modified = path.metadata().unwrap().modified().unwrap();
        fs::remove_file(&path).unwrap();
        assert_refusal("the snapshot needs this image: No such file");
        scratch.write(DISK, &bytes[..4096]);
        assert_refusal("it had 4194304 bytes, and has 4096");
        scratch.write(DISK, &bytes);
        let file = File::options().write(true).open(&path).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_refusal("its modification time differs");
        file.write_all_at(&[!bytes[1100]], 1100).unwrap();
        file.set_modified(modified).unwrap();
        assert_refusal("its contents differ");

        file.write_all_at(&bytes, 0).unwrap();
        file.set_modified(modified).unwrap();
        clone_of(&scratch, "snapshot").finish();
    }
}

#[test]
fn each_clone_has_writable_pmem_to_itself() {
    let scratch = Scratch::new();
    let mut saved = scratch.read(DISK)[..8192].to_vec();
    saved[..4096].fill(1);
    let poke = |offset, fill| Step::Pmem(Access::write(offset, 4096, fill));
    let steps =
        [poke(0, 1), Step::Wait, Step::Pmem(Access::read(0, 8192)), poke(4096, 2), Step::FlushPmem];
    let [first, second] = ["first", "second"].map(|name| scratch.path(name));
    let original = Guest::boot(builder(&scratch, &steps).pmem(Pmem::new(scratch.path(DISK))));
    original.vm.snapshot(&first).unwrap();
    original.finish();
    clone_of(&scratch, "first").vm.snapshot(&second).unwrap();

    for clone in ["first", "first", "second"].map(|name| clone_of(&scratch, name)) {
        let console = clone.finish();
        assert_eq!(console.first(pick!(Accessed)).checksum, checksum(&saved));
        assert_eq!(console.first(pick!(Replied)).error, 0);
    }
    assert!(fs::read(first.join("pmem0")).unwrap()[..8192] == saved);
}

/// Saves and restores a guest that writes all the time, into the same folder.
fn generations(count: u64) {
    const BYTES: usize = 64 << 20;
    let scratch = Scratch::new();
    scratch.resize(DISK, BYTES as u64);
    let dir = scratch.path("snapshot");
    let disk = Disk::new(scratch.path(DISK)).ephemeral(true);
    let steps = [Step::Wait, Step::Journal(Journal { batch: 4 })];
    let mut guest = Guest::boot(builder(&scratch, &steps).disk(disk));
    guest.release();
    let mut flushed = 0;
    let mut most_layers = 0;
    for _ in 0..count {
        let has_flushed = || guest.vm.console_tail().contains("flushed blocks=");
        eventually("the guest flushes", || has_flushed().then_some(()));
        guest.vm.snapshot_with(&dir, SnapshotOptions::default().stop(true)).unwrap();
        for line in guest.vm.console_tail().lines() {
            let blocks = line.strip_prefix("flushed blocks=").and_then(|it| it.parse().ok());
            flushed = flushed.max(blocks.unwrap_or(0));
        }
        most_layers = most_layers.max(disk_files(&dir).len());
        guest = clone_of(&scratch, "snapshot");
    }
    assert!((2..=6).contains(&most_layers), "{most_layers}");
    assert!(flushed > 0);

    let read_only = OpenOptions { read_only: true, known_raw: true, ..OpenOptions::default() };
    let mut stack = Stack::from(Image::open(&scratch.path(DISK), read_only).unwrap());
    for name in disk_files(&dir) {
        let image = Image::open(&dir.join(name), read_only).unwrap();
        stack.push(Layer::saved(image, BYTES as u64).unwrap());
    }
    assert_eq!(lost_journal_blocks(&stack.head(BYTES).unwrap(), flushed), [0; 0]);
}

#[test]
fn generations_of_snapshots_lose_no_write_and_keep_few_layers() {
    generations(25);
}

#[test]
#[ignore = "takes a minute; `scripts/test --long` runs it"]
fn five_hundred_generations_lose_no_write_and_keep_few_layers() {
    generations(500);
}
