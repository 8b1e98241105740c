//! What cannot be passed through safely is refused with the fix, and the fix works.

use turnstile_lab::TestDevice::{BesideHostDriver, Unresettable, WithHostDriver};

use crate::support::{MEMORY_MIB, Turn, Vm};

#[test]
fn a_host_driver_on_the_device_or_in_its_group_is_named_with_the_command_that_removes_it() {
    let _turn = Turn::take();
    let kept = WithHostDriver.address();
    let fix = format!("echo vfio-pci > /sys/bus/pci/devices/{kept}/driver_override");
    for address in [kept, BesideHostDriver.address()] {
        Vm::new().device(address).assert_fails_with(&[address, "bound to nvme", &fix]);
    }
}

#[test]
fn mistakes_in_the_flags_are_named() {
    let turn = Turn::take();
    let vf = turn.vf(0);
    Vm::new().device("0000:7f:00.0").assert_fails_with(&["0000:7f:00.0", "no such device"]);
    Vm::new().device("nvme0").assert_fails_with(&["--device", "PCI address"]);
    Vm::new().device(format!("{vf},colour=red")).assert_fails_with(&["colour"]);
    Vm::new().device(vf).device(&vf["0000:".len()..]).assert_fails_with(&[vf, "twice"]);
    Vm::new().device(vf).flag("--transport", "mmio").assert_fails_with(&["--transport"]);
    Vm::new().device(vf).flag("--fast-start", "open,x").assert_fails_with(&["--fast-start"]);
}

#[test]
fn a_device_without_a_reset_is_refused_by_any_spelling_unless_that_is_accepted() {
    const EDU: &str = "1234:11E8";
    let _turn = Turn::take();
    let address = Unresettable.address();
    let path = format!("/sys/bus/pci/devices/{address}");
    for spelling in [address, "00:1e.0", "0000:00:1E.0", &path, &format!("{path}/")] {
        Vm::new().device(spelling).assert_fails_with(&[address, "reset=optional"]);
    }

    let mut guest = Vm::new().device(format!("{path},reset=optional,timeout=0")).boot();
    assert_eq!(guest.stats()["passthrough"][0]["address"], address);
    let function = guest.functions(EDU).remove(0);
    guest.run(&format!("echo 1 > {function}/enable"));
    // This register gives back the inverse of what it was given.
    let inverter = guest.bar(&function, 0).start + 4;
    guest.poke(inverter, 0x0000_ffff);
    assert_eq!(guest.peek(inverter), 0xffff_0000);
    guest.finish();
}

#[test]
fn too_low_a_limit_on_locked_memory_is_refused_with_the_amount_needed() {
    let turn = Turn::take();
    let limited_to = |kib| Vm::with_memlock_kib(kib).device(turn.vf(0));
    let needed_kib = MEMORY_MIB << 10;
    limited_to(8 << 10).assert_fails_with(&["ulimit -l", &needed_kib.to_string()]);
    let mut guest = limited_to(needed_kib).boot();
    guest.assert_disk_works("nvme0n1");
    guest.finish();
}

#[test]
fn more_memory_than_the_iommu_can_address_is_refused_with_the_most_that_it_can() {
    let turn = Turn::take();
    // The IOMMU's 39 bits hold 512 GiB, of which the gap below 4 GiB takes one.
    let most = format!("--memory {}M", 511 << 10);
    Vm::with_memory(600 << 10).device(turn.vf(0)).assert_fails_with(&[turn.vf(0), "IOMMU", &most]);
}
