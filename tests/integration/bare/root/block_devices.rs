//! A block device as the image.

use std::os::unix::fs::MetadataExt;

use turnstile_bare::Step;
use turnstile_bare::line::Completed;
use turnstile_bare::step::{Open, Request};
use turnstile_lab::Process;

use crate::mounts::{LoopDevice, Mount};
use crate::support::*;

const OK: u8 = Completed::OK;
const IOERR: u8 = Completed::IOERR;

#[test]
fn the_guest_sees_its_real_size_and_sector_size() {
    for sector_bytes in [512, 4096] {
        let scratch = Scratch::new();
        let device = LoopDevice::attach(&scratch.path(DISK), sector_bytes);
        let console = run(&mut scratch.vm_with(&device.path, &[read(DISK_SECTORS - 8, 4096)]));
        let disk = console.disk();
        assert_eq!((disk.sectors, disk.block_bytes), (DISK_SECTORS, sector_bytes));
        assert_eq!(console.completions(), [read_of(&scratch.read(DISK)[DISK_BYTES - 4096..])]);
    }
}

#[test]
fn direct_works_on_4_kib_sectors_whatever_the_guest_sends() {
    for engine in ENGINES {
        let scratch = Scratch::new();
        let mut expected = scratch.read(DISK);
        expected[4096..8192].fill(1);
        expected[8192..12288].fill(2);
        expected[25 * 512..][..512].fill(3);
        expected[16384..20480].fill(0);
        let steps = [
            write(8, 4096, 1),
            Step::Request(Request { misalign: 3, ..Request::write(16, 4096, 2) }),
            write(25, 512, 3),
            request(Request::WRITE_ZEROES, 32, 4096),
            flush(),
            Step::Request(Request { misalign: 3, ..Request::read(0, 24576) }),
        ];
        let device = LoopDevice::attach(&scratch.path(DISK), 4096);
        let disk = format!("{},direct,engine={engine}", device.path);
        let console = run(&mut scratch.vm_with(disk, &steps));

        assert_eq!(console.statuses(), [OK; 6], "{engine}");
        assert_eq!(console.completions()[5], read_of(&expected[..24576]), "{engine}");
        assert!(scratch.read(DISK) == expected, "{engine}");
    }
}

#[test]
fn a_flush_moves_writes_out_of_the_hosts_cache() {
    let scratch = Scratch::new();
    let device = LoopDevice::attach(&scratch.path(DISK), 512);
    let steps = [write(8, 4096, 0xcd), flush(), Step::Wait];
    let vm = start_until_waiting(&mut scratch.vm_with(&device.path, &steps));
    // The file lies below the device's cache, which closing the device would write out anyway.
    assert_eq!(scratch.read(DISK)[4096..8192], [0xcd; 4096]);
    resume(vm);
}

#[test]
fn a_device_that_is_mounted_or_has_a_writer_is_refused() {
    let scratch = Scratch::new();
    let device = LoopDevice::attach(&scratch.path(DISK), 512);
    let refused =
        || assert_refused(&mut scratch.vm_with(&device.path, &[]), &[&device.path, "in use"]);
    let writer = start_until_waiting(&mut scratch.vm_with(&device.path, &[Step::Wait]));
    refused();
    resume(writer);
    let _mount = Mount::ext4(&device, scratch.path("mounted"));
    refused();
}

#[test]
fn requests_beyond_a_shrunken_device_fail() {
    let scratch = Scratch::new();
    let device = LoopDevice::attach(&scratch.path(DISK), 512);
    let last = DISK_SECTORS - 8;
    let steps = [Step::Wait, read(last, 4096), write(last, 4096, 1), read(0, 4096)];
    let vm = start_until_waiting(&mut scratch.vm_with(&device.path, &steps));
    scratch.resize(DISK, 1 << 20);
    device.follow_file_size();
    assert_eq!(resume(vm).statuses(), [IOERR, IOERR, OK]);
}

#[test]
fn a_clone_has_a_sparse_copy_with_the_same_sectors() {
    let scratch = Scratch::new();
    scratch.resize(DISK, 4 * DISK_BYTES as u64);
    let mut expected = scratch.read(DISK)[..8192].to_vec();
    expected[4096..].fill(1);
    let device = LoopDevice::attach(&scratch.path(DISK), 4096);
    let steps = [write(8, 4096, 1), Step::Wait, Step::Open(Open::default()), read(0, 8192)];
    let mut command = scratch.vm_with(format!("{},direct", device.path), &steps);
    let vm = start_until_waiting(command.args(["--id", "device", "--memory", "16M"]));
    run(scratch.turnstile().args(["snapshot", "device", "saved"]));
    let original = resume(vm);
    drop(device);

    let clone = resume(Process::spawn(scratch.turnstile().args(["--restore", "saved"])));
    assert_eq!(clone.disk(), original.disk());
    assert_eq!((clone.disk().block_bytes, clone.completions()), (4096, vec![read_of(&expected)]));
    let copied = scratch.path("saved/disk0").metadata().unwrap().blocks() * 512;
    assert!(copied < 2 * DISK_BYTES as u64, "{copied}");
}
