//! A device beside DAX and pmem, which its DMA reaches only if they are mapped for it.

use std::fs;

use tempfile::NamedTempFile;

use crate::guests::{Image, run, tool};
use crate::support::{NVME, Turn, Vm};

#[test]
fn dax_and_pmem_are_refused_until_the_user_says_what_to_map() {
    let turn = Turn::take();
    let dir = tempfile::tempdir().unwrap();
    let pmem = Image::blank(4 << 20);
    let dax = format!("data={},dax,window=64M", dir.path().display());
    let vm = || Vm::new().device(turn.vf(0));
    vm().flag("--share", &dax).assert_fails_with(&["--dma-map"]);
    vm().flag("--pmem", &pmem).assert_fails_with(&["--dma-map"]);

    let mut guest =
        vm().flag("--share", &dax).flag("--pmem", &pmem).flag("--dma-map", "ram").boot();
    guest.run("grep 'virtiofs.*dax' /proc/mounts; test -b /dev/pmem0");
    guest.assert_disk_works("nvme0n1");

    // A file is mapped before the device's BAR is taken out of KVM's memory, and one after.
    for name in ["before", "after"] {
        fs::write(dir.path().join(name), name).unwrap();
    }
    assert_eq!(guest.run("cat /mnt/data/before"), "before");
    let function = guest.functions(NVME).remove(0);
    guest.run(&format!(
        "basename {function} > {function}/driver/unbind; \
         printf '\\0' | dd of={function}/config bs=1 seek=4 conv=notrunc"
    ));
    assert_eq!(guest.run("cat /mnt/data/after"), "after");
    guest.finish();
}

#[test]
fn a_device_writes_straight_into_pmem_that_is_mapped_for_it() {
    let turn = Turn::take();
    let vm = || Vm::new().device(turn.vf(0)).flag("--dma-map", "ram+pmem");
    let on_disk = Image::blank(32 << 20);
    let in_memory = NamedTempFile::new_in("/dev/shm").unwrap();
    run(tool("mke2fs").args(["-qt", "ext4", "-b4096"]).arg(&on_disk));
    fs::copy(on_disk.path(), &in_memory).unwrap();
    vm().flag("--pmem", &on_disk).assert_fails_with(&["tmpfs", ",ro"]);

    let vm = vm().flag("--pmem", in_memory.path()).flag("--pmem", on_disk.with_options("ro"));
    let mut guest = vm.boot();
    // fio's buffer is a mapping of a file on pmem, which keeps the last block that was read.
    guest.run(
        "mount -t ext4 -o dax /dev/pmem0 /mnt; head -c 4096 /dev/urandom > /tmp/sent; \
         dd if=/tmp/sent of=/dev/nvme0n1 bs=4k oflag=direct; head -c 65536 /dev/zero > /mnt/buffer; \
         fio --name=read --filename=/dev/nvme0n1 --size=4k --direct=1 --iomem=mmapshared:/mnt/buffer; \
         head -c 4096 /mnt/buffer | cmp - /tmp/sent",
    );
    guest.finish();
}
