//! Passthrough on hosts that the emulated one cannot be made into.

#![expect(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod kernel;

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use kernel::{ACTION_TRIGGER, ACTION_UNMASK, HOST, Host, INTX, MSIX};
use turnstile_devices::GuestRam;
use turnstile_devices::hypervisor::Gsi;
use turnstile_devices::pci::PciDevice;
use turnstile_devices::testing::FakeHypervisor;
use turnstile_devices::vfio::{Counters, Device, DirectAccess, Function, FunctionConfig, Group};
use turnstile_sys::Event;
use turnstile_sys::threads::Threads;
use vm_memory::{GuestAddress, GuestMemoryMmap};

const INTERRUPT_PIN: usize = 0x3d;
const MSIX_CONTROL: usize = 0x42;
const MSIX_ENABLE: [u8; 2] = [0, 0x80];

/// The hypervisor of a device without BARs.
struct NoBars;

impl DirectAccess for NoBars {
    unsafe fn map(&self, _range: Range<u64>, _host: *mut u8) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn unmap(&self, _start: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn attach_level_interrupt(
        &self,
        _gsi: Gsi,
        _raised: &Event,
        _served: &Event,
    ) -> io::Result<()> {
        Ok(())
    }
}

/// Opens a device that has an interrupt pin.
fn open(has_msix: bool) -> io::Result<Function> {
    let mut config = [0; 256];
    config[INTERRUPT_PIN] = 1;
    if has_msix {
        // The status announces a list of capabilities, whose only one is at 0x40.
        config[0x06] = 0x10;
        config[0x34] = 0x40;
        config[0x40] = 0x11;
    }
    let file = tempfile::tempfile()?;
    file.write_all_at(&config, 0)?;
    let function_config = FunctionConfig {
        bars: Vec::new(),
        intx: Gsi(16),
        hypervisor: Arc::new(FakeHypervisor::default()),
        access: Arc::new(NoBars),
        is_mapped: Arc::new(OnceLock::from(true)),
        counters: Arc::new(Counters::new("7f:00.0".parse().unwrap(), Threads::default())),
        on_failure: Box::new(|error| panic!("the VM would end: {error}")),
    };
    Function::new(Device::adopt(file.into())?, function_config)
}

#[test]
fn a_device_whose_intx_cannot_be_set_up_shows_no_pin_and_uses_msix() {
    let interrupt = || HOST.with_borrow(|host| host.interrupt);
    for (failing_intx_action, idle) in
        [(0, Some(INTX)), (ACTION_TRIGGER, None), (ACTION_UNMASK, None)]
    {
        HOST.set(Host { failing_intx_action, ..Host::default() });
        let mut function = open(true).unwrap();
        let mut pin = [0xff];
        function.read_config(INTERRUPT_PIN, &mut pin);
        assert_eq!(pin, [u8::from(idle.is_some())]);
        assert_eq!(interrupt(), idle);
        function.write_config(MSIX_CONTROL, &MSIX_ENABLE);
        assert_eq!(interrupt(), Some(MSIX));
        function.write_config(MSIX_CONTROL, &[0, 0]);
        assert_eq!(interrupt(), idle);
    }
}

#[test]
fn a_device_with_no_other_interrupt_is_refused() {
    HOST.set(Host { failing_intx_action: ACTION_TRIGGER, ..Host::default() });
    let error = open(false).map(drop).unwrap_err();
    assert!(error.to_string().contains("INTx"), "{error}");
}

#[test]
fn ram_is_mapped_around_what_the_iommu_reserves() {
    const RAM: Range<u64> = 0..0x80_0000;
    let file = || tempfile::tempfile().unwrap().into();
    let group = Group::adopt_type1(file(), file());
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 0x80_0000)]).unwrap();
    let ram = GuestRam::new(memory, Vec::new(), Vec::new());

    // An AMD server whose firmware keeps some memory for a device, up to the middle of a page.
    let iova_ranges = vec![
        [0, 0x1f_ffff],
        [0x30_0800, 0xfedf_ffff],
        [0xfef0_0000, 0xfc_ffff_ffff],
        [0x100_0000_0000, u64::MAX],
    ];
    HOST.set(Host { iova_ranges, ..Host::default() });
    group.container().map_ram(&ram).unwrap();
    assert_eq!(HOST.take().mapped, [0..0x20_0000, 0x30_1000..RAM.end]);

    HOST.set(Host { iova_ranges: vec![[0, 0xf_ffff], [0x20_0000, 0x3f_ffff]], ..Host::default() });
    let narrow = group.container().iova_ranges().unwrap();
    assert_eq!(narrow.holes_in(&RAM), [0x10_0000..0x20_0000, 0x40_0000..RAM.end]);
    assert_eq!(narrow.end(), 0x40_0000);

    HOST.set(Host::default());
    group.container().map_ram(&ram).unwrap();
    assert_eq!(HOST.take().mapped, [RAM]);
}
