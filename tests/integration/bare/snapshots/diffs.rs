//! A chain of diffs must give the very memory that a full snapshot does.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{SeekFrom, seek};
use turnstile::{Disk, HugePages, SnapshotDraft, SnapshotOptions};
use turnstile_bare::step::{Check, Load};

use super::*;

/// The page of the VM's generation ID, which every restore changes.
const GENERATION_PAGE: u64 = 0xe_f000;

const READ_BYTES: u32 = 256 << 10;

fn diff(guest: &Guest, scratch: &Scratch, name: &str) {
    guest.vm.snapshot_with(scratch.path(name), SnapshotOptions::default().diff(true)).unwrap();
}

/// The checksum of each page that is not a hole, by its offset.
fn pages(path: &Path) -> BTreeMap<u64, u32> {
    let file = File::open(path).unwrap();
    let mut pages = BTreeMap::new();
    let mut page = [0; 4096];
    let mut next = 0;
    while let Ok(offset) = seek(&file, SeekFrom::Data(next)) {
        file.read_exact_at(&mut page, offset).unwrap();
        if page != [0; 4096] && offset != GENERATION_PAGE {
            pages.insert(offset, crc32fast::hash(&page));
        }
        next = offset + page.len() as u64;
    }
    pages
}

/// The memory that a restore gives, found by saving a clone that has never run.
fn restored_memory(scratch: &Scratch, restore: Restore) -> BTreeMap<u64, u32> {
    let clone = restore.prepare().unwrap().start_paused().unwrap();
    clone.snapshot(scratch.path("flat")).unwrap();
    pages(&scratch.path("flat/memory"))
}

/// Takes a diff and then a full snapshot of the same instant, and compares the two.
#[track_caller]
fn assert_diff_is_exact(guest: &Guest, scratch: &Scratch) -> BTreeMap<u64, u32> {
    guest.vm.pause().unwrap();
    diff(guest, scratch, "diff");
    guest.vm.snapshot(scratch.path("full")).unwrap();
    guest.vm.resume().unwrap();
    let expected = pages(&scratch.path("full/memory"));
    assert!(restored_memory(scratch, restore(scratch, "diff")) == expected, "a page differs");
    assert!(scratch.path("diff/memory.0").exists(), "that is no diff");
    expected
}

/// A guest whose disk fills a new buffer between each two waits.
fn reader(scratch: &Scratch, reads: u64) -> VmBuilder {
    let mut steps = vec![Step::Wait];
    for index in 0..reads {
        steps.extend([read(index * 8, READ_BYTES), Step::Wait]);
    }
    builder(scratch, &steps).disk(Disk::new(scratch.path(DISK)).read_only(true))
}

#[test]
fn a_chain_has_what_the_guest_and_its_devices_wrote_and_little_else() {
    let scratch = Scratch::new();
    for is_shared in [false, true] {
        let guest = Guest::boot(reader(&scratch, 4).shared_memory(is_shared));
        guest.advance();
        guest.vm.snapshot(scratch.path("base")).unwrap();
        // The first diff compares. Later ones have the logs.
        for _ in 0..2 {
            guest.advance();
            diff(&guest, &scratch, "diff");
            let written = pages(&scratch.path("diff/memory")).len();
            assert!((64..100).contains(&written), "{written} pages");
        }
        let inode = |name| fs::metadata(scratch.path(name)).unwrap().ino();
        assert_eq!(inode("diff/memory.0"), inode("base/memory"));
        fs::remove_dir_all(scratch.path("base")).unwrap();
        guest.advance();
        let expected = assert_diff_is_exact(&guest, &scratch);
        assert!(restored_memory(&scratch, restore(&scratch, "diff").prefault(true)) == expected);
        Guest::start(restore(&scratch, "diff")).finish();
    }
}

#[test]
fn a_device_that_writes_behind_the_guests_back_is_in_the_diff() {
    let scratch = Scratch::new();
    // The guest never writes to this load's buffers, so only the device's own log has them.
    let load = Load { depth: 8, count: u64::MAX, check: Check::Nothing, ..Load::default() };
    let builder = builder(&scratch, &[Step::Wait, Step::Load(load)]);
    let guest = Guest::boot(builder.disk(Disk::new(scratch.path(DISK)).read_only(true)));
    guest.release();
    let await_reads = || {
        let requests = || guest.vm.stats().devices[0].total.requests;
        let before = requests();
        eventually("the disk serves requests", || (requests() > before + 100).then_some(()));
    };
    await_reads();
    diff(&guest, &scratch, "diff");
    await_reads();
    assert_diff_is_exact(&guest, &scratch);
}

#[test]
fn a_clone_lies_on_its_snapshot_and_long_chains_start_anew() {
    let scratch = Scratch::new();
    Guest::boot(reader(&scratch, 2)).vm.snapshot(scratch.path("diff")).unwrap();
    let clone = Guest::start(restore(&scratch, "diff"));
    clone.advance();
    assert_diff_is_exact(&clone, &scratch);
    let mut most_files = 0;
    for _ in 0..20 {
        diff(&clone, &scratch, "diff");
        most_files = most_files.max(scratch.path("diff").read_dir().unwrap().count());
    }
    assert_eq!(most_files, 17);
    clone.advance();
    assert_diff_is_exact(&clone, &scratch);
}

#[test]
fn a_failed_save_loses_no_dirty_page() {
    let scratch = Scratch::new();
    let guest = Guest::boot(reader(&scratch, 2));
    diff(&guest, &scratch, "diff");
    guest.advance();

    let draft = SnapshotDraft::create(scratch.path("diff")).unwrap();
    let mut files = draft.create_files(&guest.vm.snapshot_file_names().unwrap()).unwrap();
    files.insert("state".into(), File::options().write(true).open("/dev/full").unwrap());
    let options = SnapshotOptions::default().diff(true).stop(true);
    let error = guest.vm.save(files, options).unwrap_err().to_string();
    assert!(error.starts_with("cannot write the snapshot: No space left"), "{error}");
    drop(draft);

    guest.advance();
    assert_diff_is_exact(&guest, &scratch);
}

#[test]
fn memory_above_the_32_bit_gap_is_in_a_diff() {
    const GAP: u64 = 3 << 30;
    let scratch = Scratch::new();
    let builder = builder(&scratch, &[Step::Wait, Step::Touch, Step::Wait, Step::Touch]);
    let guest = Guest::boot(builder.memory_mib(3200).huge_pages(HugePages::Off));
    diff(&guest, &scratch, "diff");
    guest.advance();
    let pages = assert_diff_is_exact(&guest, &scratch);
    assert!(pages.range(GAP..).count() >= 64);
    assert!(Guest::start(restore(&scratch, "diff")).finish().stdout.contains("touched"));
}
