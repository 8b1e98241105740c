//! Which of the kernel's interfaces a VM uses, and whose account its memory is on.

use std::process::Command;

use turnstile_lab::{Process, wants_iommufd};

use crate::support::{MEMORY_MIB, Turn, Vm, procfs};

/// Runs a command for which there is no `/dev/iommu` to open, as in many containers.
const WITHOUT_IOMMUFD: [&str; 6] = [
    "unshare",
    "-m",
    "sh",
    "-ec",
    r#"if test -e /dev/iommu; then mount --bind -o nodev /dev/iommu /dev/iommu; fi; exec "$@""#,
    "sh",
];

#[test]
fn a_vm_uses_iommufd_where_the_host_has_it_and_doctor_says_so() {
    let turn = Turn::take();
    let mut guest = Vm::new().device(turn.vf(0)).boot();
    guest.assert_disk_works("nvme0n1");
    procfs::assert_uses_iommufd(&guest.process, wants_iommufd());
    assert_eq!(procfs::pinned_mib(&guest.process), MEMORY_MIB);
    Vm::under(&WITHOUT_IOMMUFD).device(turn.vf(0)).assert_fails_with(&[turn.vf(0), "in use"]);
    guest.finish();

    let mut doctor = Command::new(env!("CARGO_BIN_EXE_turnstile"));
    let report = Process::run(doctor.arg("doctor")).stdout;
    let row = report.lines().find(|row| row.starts_with("ok  Passthrough"));
    let interface = if wants_iommufd() { "through iommufd" } else { "through VFIO type1" };
    assert!(row.is_some_and(|row| row.contains(interface)), "{report}");
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn a_vm_that_may_not_open_iommufd_uses_type_1_and_keeps_others_from_its_device() {
    let turn = Turn::take();
    let mut guest = Vm::under(&WITHOUT_IOMMUFD).device(turn.vf(0)).boot();
    guest.assert_disk_works("nvme0n1");
    procfs::assert_uses_iommufd(&guest.process, false);
    Vm::new().device(turn.vf(0)).assert_fails_with(&[turn.vf(0), "in use"]);
    assert_eq!(guest.finish().stderr, "");
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn the_limit_on_locked_memory_is_per_user_under_iommufd_and_per_process_under_type_1() {
    let turn = Turn::take();
    let limited = |vf| Vm::with_memlock_kib(MEMORY_MIB << 10).device(turn.vf(vf));
    let first = limited(0).boot();
    if wants_iommufd() {
        limited(1).assert_fails_with(&["all of a user's VMs", "ulimit -l"]);
    } else {
        limited(1).boot().finish();
    }
    first.finish();
}
