//! The devices of the emulated host are what the tests of passthrough take them for.

use std::fs;
use std::path::Path;

use turnstile_lab::{TestDevice, virtual_functions};

turnstile_lab::needs!(Passthrough);

/// The name of what a link of the device's in sysfs leads to.
fn linked(address: &str, link: &str) -> String {
    let target = fs::read_link(format!("/sys/bus/pci/devices/{address}/{link}")).expect(link);
    target.file_name().unwrap_or_default().display().to_string()
}

#[test]
fn each_virtual_function_is_bound_to_vfio_in_a_group_of_its_own() {
    assert_eq!(virtual_functions().len(), 4);
    for vf in virtual_functions() {
        assert_eq!(linked(&vf, "driver"), "vfio-pci");
        let group = fs::read_dir(format!("/sys/bus/pci/devices/{vf}/iommu_group/devices"));
        assert_eq!(group.unwrap().count(), 1);
    }
}

#[test]
fn test_devices_have_their_groups_drivers_and_resets() {
    use TestDevice::*;
    let group = |device: TestDevice| linked(device.address(), "iommu_group");
    assert_eq!(group(FirstOfPair), group(SecondOfPair));
    assert_eq!(group(BesideHostDriver), group(WithHostDriver));
    assert_eq!(linked(WithHostDriver.address(), "driver"), "nvme");
    for device in [Nic, FirstOfPair, SecondOfPair, Memory, TableInsideBar, Unresettable] {
        assert_eq!(linked(device.address(), "driver"), "vfio-pci");
        let reset = format!("/sys/bus/pci/devices/{}/reset", device.address());
        assert_eq!(Path::new(&reset).exists(), device != Unresettable, "{device:?}");
    }
    assert!(Path::new("/sys/class/net").join(TestDevice::NIC_PEER).exists());
}
