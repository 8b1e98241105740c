//! Loads a kernel into a machine, and points the first vCPU at it.

use super::build::Machine;
use super::prepare::BootSource;
use crate::arch::{self, BootImage};
use crate::error::{Context, Error};
use crate::vcpu::NewVcpus;

pub(super) fn boot(machine: &mut Machine, source: &BootSource) -> Result<NewVcpus, Error> {
    let image = BootImage {
        kernel: &source.kernel,
        initrd: source.initrd.as_ref().map(|initrd| initrd as _),
        cmdline: &source.cmdline,
        memory_bytes: machine.memory_bytes,
        reserved_ram: &source.reserved_ram,
        board: &machine.devices.board()?,
    };
    arch::load_boot_image(&image, &machine.vm.ram).context("load the kernel")?;
    machine.vm.timeline.mark("kernel");

    let vcpus = machine.create_vcpus(machine.cpu_model()?)?;
    source.kernel.set_entry_registers(&vcpus.all[0].fd()).context("create a vCPU")?;
    Ok(vcpus)
}
