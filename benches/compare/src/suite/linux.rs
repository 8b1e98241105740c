//! What it takes Linux to reach the init of its root disk.
//!
//! The time runs from the VMM's `exec` until the init of a fresh ext4 root sets its mark. Turnstile
//! packs its initramfs within that time, and always goes through its PID 1. The peers mount the
//! root directly, or get a ready-made initramfs with the disk's driver alone. They also get the
//! kernel parameters that Turnstile adds by default, except `firecracker-stock`, which has
//! Firecracker's own.

use std::fs::{self, File};

use anyhow::Result;
use turnstile_harness::vmm::{Device, DiskMode, Machine, Vmm};

use crate::clock::Clock;
use crate::contender::{Attachment, Group, Parameters, Runtime};
use crate::experiment::{Experiment, Need, Trial};
use crate::guest_files::{BOOT_ROOT, boot_initrd};
use crate::meter::{Meter, USER_EXITS};
use crate::metric::{EXITS, Readings};
use crate::target::{Rival, Target};
use crate::vm::MEMORY_MIB;

const NAME: &str = "linux";
/// A copy of the root that was never mounted.
const FRESH_ROOT: &str = "root.ext4";

/// Firecracker's own command line, but for `nomodule`.
const STOCK_PARAMETERS: &str =
    "reboot=k panic=1 8250.nr_uarts=0 i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";

pub fn suite(clock: Clock) -> Vec<Experiment> {
    let time = clock.milliseconds();
    let leads = [time, EXITS].map(|it| Target::relative(it, 1.0, Rival::AnyPeer));
    let label = (NAME, "`exec` to Linux's init");
    vec![Experiment {
        targets: [&leads[..], &Target::for_counters(time), &[Target::NO_WAITING]].concat(),
        needs: vec![Need::Kernel, Need::Root],
        ..Experiment::new(label, Group::Linux, &[time, EXITS, USER_EXITS], measure)
    }]
}

fn measure(trial: Trial<'_>) -> Result<Readings> {
    let Trial { bench, contender, .. } = trial;
    let linux = bench.linux()?;
    let root = bench.directory().join(FRESH_ROOT);
    fs::copy(bench.directory().join(BOOT_ROOT), &root)?;
    File::open(&root)?.sync_all()?;

    let is_stock = contender.attachment == Attachment::RootDisk(Parameters::Stock);
    let parameters = if is_stock { STOCK_PARAMETERS } else { &linux.parameters };
    let mut machine = Machine {
        kernel: linux.kernel.clone(),
        initrd: None,
        cmdline: format!("{parameters} root=/dev/vda rw"),
        cpus: 1,
        memory_mib: MEMORY_MIB,
        devices: vec![Device::Disk {
            image: FRESH_ROOT.into(),
            mode: DiskMode::Cached,
            is_root: true,
        }],
        ..Machine::default()
    };
    // Turnstile packs its own initramfs, within the measured time.
    if !matches!(contender.runtime, Runtime::Vm(Vmm::Turnstile { .. }))
        && linux.needs_initramfs()?
    {
        let is_mmio = matches!(contender.runtime, Runtime::Vm(Vmm::Firecracker { pci: false, .. }));
        machine.initrd =
            Some(boot_initrd(if is_mmio { "virtio_mmio" } else { "virtio_pci" }).into());
    }
    let (_vm, span) = Meter::new(bench)?.boot(trial, &machine)?;
    span.print_profile(trial, NAME);
    fs::remove_file(root)?;
    let mut readings = span.readings(1.0);
    readings.push((bench.clock.milliseconds(), span.less_idle(span.time.as_secs_f64() * 1e3)));
    Ok(readings)
}
