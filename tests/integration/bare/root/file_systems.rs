//! Images on file systems that are full, read-only or unusual.

use std::fs;

use turnstile_bare::Step;
use turnstile_bare::line::Completed;
use turnstile_bare::step::Request;
use turnstile_lab::QemuImg;

use crate::mounts::{LoopDevice, Mount};
use crate::support::*;

const OK: u8 = Completed::OK;
const IMAGE: &str = "mounted/image";

#[test]
fn writes_fail_while_the_hosts_disk_is_full_and_work_again_after() {
    let scratch = Scratch::new();
    let _mount = Mount::in_memory("tmpfs", "size=1M", scratch.path("mounted"));
    scratch.write("mounted/ballast", vec![1; 1 << 20]);
    scratch.resize(IMAGE, 1 << 20);
    let steps = [write(0, 4096, 7), read(0, 4096), Step::Wait, write(0, 4096, 7), read(0, 4096)];
    let vm = start_until_waiting(&mut scratch.vm_with(IMAGE, &steps));
    fs::remove_file(scratch.path("mounted/ballast")).unwrap();
    let console = resume(vm);

    assert_eq!(console.statuses(), [Completed::IOERR, OK, OK, OK]);
    assert_eq!(console.completions()[3], read_of(&[7; 4096]));
    assert!(console.stderr.contains("No space left"), "{}", console.stderr);
}

#[test]
fn an_overlay_on_a_full_disk_fails_new_clusters_and_stays_sound() {
    let scratch = Scratch::new();
    let mut expected = scratch.read(DISK);
    let _mount = Mount::in_memory("tmpfs", "size=1M", scratch.path("mounted"));
    let steps = [write(0, 4096, 7), Step::Wait, write(1024, 4096, 8), flush()];
    let steps = [&steps[..], &steps[1..]].concat();
    let mut vm =
        start_until_waiting(&mut scratch.vm_with(format!("{DISK},overlay={IMAGE}"), &steps));
    assert!(fs::write(scratch.path("mounted/ballast"), vec![1; 1 << 20]).is_err());
    vm.send("\n");
    vm.wait_for("waiting\n");
    fs::remove_file(scratch.path("mounted/ballast")).unwrap();
    let console = resume(vm);

    assert_eq!(console.statuses(), [OK, Completed::IOERR, OK, OK, OK]);
    assert!(console.stderr.contains("No space left"), "{}", console.stderr);
    expected[..4096].fill(7);
    expected[1024 * 512..][..4096].fill(8);
    let qemu_img = QemuImg(scratch.dir());
    qemu_img.run(&format!("check {IMAGE}"));
    assert!(qemu_img.contents(IMAGE) == expected);
}

#[test]
fn direct_serves_512_byte_sectors_from_a_file_on_4_kib_ones() {
    let scratch = Scratch::new();
    let device = LoopDevice::attach(&scratch.path(DISK), 4096);
    let _mount = Mount::ext4(&device, scratch.path("mounted"));
    // The image's last sector is only part of a sector of the host's disk.
    let mut expected = vec![9; 17 * 512];
    scratch.write(IMAGE, &expected);
    expected[7 * 512..][..1024].fill(1);
    expected[16 * 512..].fill(2);
    let steps = [write(7, 1024, 1), write(16, 512, 2), read(1, 16 * 512)];
    let console = run(&mut scratch.vm_with(format!("{IMAGE},direct"), &steps));

    assert_eq!(console.disk().block_bytes, 512);
    assert_eq!(console.statuses(), [OK; 3]);
    assert_eq!(console.completions()[2], read_of(&expected[512..]));
    assert!(scratch.read(IMAGE) == expected);
}

#[test]
fn a_file_system_without_direct_io_or_holes_still_serves() {
    let scratch = Scratch::new();
    let _mount = Mount::in_memory("ramfs", "defaults", scratch.path("mounted"));
    scratch.write(IMAGE, [9; 8192]);
    assert_refused(&mut scratch.vm_with(format!("{IMAGE},direct"), &[]), &[IMAGE, "direct"]);

    let steps = [
        request(Request::DISCARD, 8, 4096),
        request(Request::WRITE_ZEROES, 0, 4096),
        read(0, 4096),
    ];
    let console = run(&mut scratch.vm_with(IMAGE, &steps));
    assert_eq!(console.statuses(), [OK; 3]);
    assert_eq!(console.completions()[2], read_of(&[0; 4096]));
}

#[test]
fn an_image_on_a_read_only_mount_needs_ro() {
    let scratch = Scratch::new();
    let mount = Mount::in_memory("tmpfs", "size=1M", scratch.path("mounted"));
    scratch.write(IMAGE, [9; 512]);
    mount.make_read_only();
    assert_refused(&mut scratch.vm_with(IMAGE, &[]), &[IMAGE, "Read-only", ",ro"]);
    let console = run(&mut scratch.vm_with(format!("{IMAGE},ro"), &[read(0, 512)]));
    assert_eq!(console.completions(), [read_of(&[9; 512])]);
}

#[test]
fn a_kernel_that_reports_no_alignment_has_it_measured() {
    for (sector_bytes, bounced) in [(512, false), (4096, true)] {
        let scratch = Scratch::new();
        let device = LoopDevice::attach(&scratch.path(DISK), sector_bytes);
        let _mount = Mount::ext4(&device, scratch.path("mounted"));
        scratch.write(IMAGE, [9; 8192]);
        let mut vm = scratch.vm_with(format!("{IMAGE},direct"), &[write(1, 512, 1), read(0, 1024)]);
        let console = run(fail_system_calls(&mut vm, &[libc::SYS_statx], libc::ENOSYS));

        assert_eq!(console.statuses(), [OK; 2]);
        assert_eq!(console.completions()[1], read_of([[9; 512], [1; 512]].as_flattened()));
        // An aligned request goes to io_uring, and any other to a thread with a buffer.
        let threads = scratch.typed_stats().threads.unwrap();
        assert_eq!(threads.iter().any(|it| it.name == "disk0-io"), bounced, "{sector_bytes}");
    }
}
