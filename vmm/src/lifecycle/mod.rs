//! The life of a VM, one module for each step:
//!
//! 1. `prepare` checks the configuration and opens its files, without KVM.
//! 2. `build` makes the memory, the KVM VM and the devices.
//! 3. `boot` loads the kernel, and gives the vCPUs their first state.
//! 4. `run` sets the vCPUs' threads and the control thread to work, and returns the [`Vm`].
//! 5. `control` serves the VM until any thread declares its end, and then takes it apart.
//!
//! Only `boot` puts the kernel in memory, so another source of the guest's state can take its place.

mod boot;
mod build;
mod control;
mod last_sync;
mod prepare;
mod run;

pub use prepare::Prepared;

use crate::config::VmBuilder;
use crate::error::Error;
use crate::vm::Vm;

impl VmBuilder {
    /// Checks the configuration, opens its files, locks its images and connects to its servers.
    /// This needs no KVM.
    pub fn prepare(self) -> Result<Prepared, Error> {
        prepare::prepare(self)
    }

    /// Prepares the VM and starts it.
    pub fn start(self) -> Result<Vm, Error> {
        self.prepare()?.start()
    }
}

impl Prepared {
    /// Starts the VM on this host's KVM.
    pub fn start(self) -> Result<Vm, Error> {
        self.launch(false)
    }

    /// Starts the VM, whose guest runs no instruction until [`Vm::resume`].
    pub fn start_paused(self) -> Result<Vm, Error> {
        self.launch(true)
    }

    fn launch(self, is_paused: bool) -> Result<Vm, Error> {
        let mut machine = build::build(&self.config, self.resources)?;
        let vcpus = boot::boot(&mut machine, &self.boot)?;
        run::run(machine, vcpus, is_paused)
    }
}
