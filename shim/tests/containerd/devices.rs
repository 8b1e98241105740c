//! Containers that are granted a virtual function, or have a disk as their root.

use std::fs::{self, File};

use turnstile_lab::{Process, virtual_functions, wants_iommufd};

use crate::daemon::Daemon;

/// The file of a function's IOMMU group, which only one process can have open.
fn group(function: usize) -> String {
    let link = format!("/sys/bus/pci/devices/{}/iommu_group", virtual_functions()[function]);
    format!("/dev/vfio/{}", fs::read_link(link).unwrap().file_name().unwrap().display())
}

/// What a device plug-in grants for a function: its cdev if the host has iommufd, or else its group.
fn node(function: usize) -> String {
    if !wants_iommufd() {
        return group(function);
    }
    let dir = format!("/sys/bus/pci/devices/{}/vfio-dev", virtual_functions()[function]);
    let name = fs::read_dir(dir).unwrap().next().unwrap().unwrap().file_name();
    format!("/dev/vfio/devices/{}", name.display())
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn what_one_container_writes_through_a_function_a_pods_reads_through_another() {
    let daemon = Daemon::start();
    let run = |flags: &[&str], script| {
        let mut command = daemon.run("user", &[&["--rm"], flags].concat(), script);
        Process::run(&mut command).assert_code(0).stdout
    };
    run(&["--device", &group(0)], "echo through | dd of=/dev/nvme0n1 conv=fsync");

    let in_pod = ["--annotation", "io.kubernetes.cri.sandbox-id=pod"];
    daemon.detach(
        "pod",
        &[&in_pod[..], &["--annotation", "io.turnstile.rootfs=blk"]].concat(),
        "sleep 1000",
    );
    let on_the_bus =
        || daemon.exec("pod", "ls /sys/bus/pci/devices /sys/block").assert_code(0).stdout;
    let before = on_the_bus();
    for _ in 0..2 {
        let script = "head -n1 /dev/nvme*n1; grep ' / ' /proc/mounts | cut -d' ' -f1,3";
        let output = run(&[&in_pod[..], &["--device", &node(1)]].concat(), script);
        assert_eq!(output, "through\n/dev/vdb ext4\n");
        File::open(group(1)).expect("the running VM has let go of it");
    }
    assert_eq!(on_the_bus(), before);
    daemon.remove("pod");
    daemon.assert_nothing_is_left();
}
