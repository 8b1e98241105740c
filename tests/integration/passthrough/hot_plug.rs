//! Disks and functions that the library adds to a running guest, and takes away.

use std::fs::{self, File};
use std::path::Path;

use turnstile::{Command, Disk, End, Error, PciDevice, Vm};

use crate::guests::{cached, run, tool};
use crate::support::{MEMORY_MIB, Turn, generic_kernel};

fn shell(vm: &Vm, script: &str) -> String {
    let output = vm.run(&Command::new("sh").arg("-ec").arg(script)).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn a_disk_and_a_function_come_and_go_and_leave_nothing() {
    let turn = Turn::take();
    let dir = tempfile::tempdir().unwrap();
    let image = dir.path().join("image");
    run(tool("mke2fs").args(["-qt", "ext4"]).arg(&image).arg("8M"));
    // The generic kernel's NVMe driver is a module, which the guest has booted without.
    let builder = Vm::builder().kernel(generic_kernel()).memory_mib(MEMORY_MIB).agent(true);
    let vm = builder.rootfs(Disk::new(cached("root/ext4"))).ephemeral(true).start().unwrap();
    let refusal = |outcome: Result<(), Error>| outcome.unwrap_err().to_string();
    let function = PciDevice::new(turn.vf(0));

    let mut open_after = Vec::new();
    for round in 0..2 {
        let ids = [vm.add_disk(&Disk::new(&image)).unwrap(), vm.add_device(&function).unwrap()];
        assert_eq!(ids, ["disk1", "vfio0"]);
        assert_eq!(vm.disks_of("disk1").unwrap(), [Path::new("/dev/vdb")]);
        assert!(refusal(vm.add_device(&function).map(drop)).contains("has it already"));
        let drive = vm.disks_of("vfio0").unwrap().remove(0).display().to_string();
        let script = format!(
            "mount /dev/vdb /mnt; echo round {round} | dd of={drive} conv=fsync
             dd if={drive} iflag=direct count=1 bs=4096 | head -n1 >> /mnt/log"
        );
        shell(&vm, &script);
        // Each of the two disks and vsock has ports for its doorbells.
        assert_eq!(shell(&vm, "grep -c virtio-pci /proc/ioports"), "3\n");
        let stats = vm.stats();
        assert!(stats.devices.iter().any(|it| it.id == "disk1" && it.total.requests > 0));
        assert!(stats.passthrough[0].interrupts.as_ref().unwrap()["msix"] > 0);

        assert_eq!(refusal(vm.remove("disk1")), "/dev/vdb is in use in the guest");
        shell(&vm, "umount /mnt");
        for id in &ids {
            vm.remove(id).unwrap();
        }
        assert_eq!(shell(&vm, "ls /sys/block"), "vda\n");
        assert!(vm.stats().passthrough.is_empty());
        File::open(&image).unwrap().try_lock().unwrap();
        open_after.push(descriptors());
    }
    // The streams of the last command may be on their way out.
    assert!(open_after[1].abs_diff(open_after[0]) <= 3, "{open_after:?}");
    assert_eq!(run(tool("debugfs").args(["-R", "cat log"]).arg(&image)), "round 0\nround 1\n");
    assert!(refusal(vm.remove("disk0")).contains("from the start"));
    assert!(refusal(vm.remove("disk1")).contains("no device disk1"));

    vm.add_disk(&Disk::new(&image)).unwrap();
    vm.stop();
    vm.wait();
    File::open(&image).unwrap().try_lock().unwrap();
    assert!(matches!(vm.remove("disk1"), Err(Error::Ended(End::Stopped))));
}
