//! The life of a VM, one module for each step:
//!
//! 1. `prepare` checks the configuration and opens its files, without KVM.
//! 2. `build` makes the memory, the KVM VM and the devices.
//! 3. `boot` loads the kernel and gives the vCPUs their first state, or `restore` gives all their saved one.
//! 4. `run` sets the vCPUs' threads and the control thread to work, and returns the [`Vm`].
//! 5. `control` serves the VM until any thread declares its end, and then takes it apart.
//!
//! Beside `vcpuN` and `control`, a VM has these threads:
//!
//! - `diskN-qM` and `netN-qM` serve a queue or a pair of queues, and `diskN-io` serves requests
//!   that block.
//! - `vsock`, `pmemN`, `rng` and `balloon` serve those devices. `vsock-linger` may outlive the VM.
//! - `fsN` fills a DAX window, and `pmemN-map` maps an image as it is touched.
//! - `fsd-copy`, `fsd-log` and `usernet-watch` attend to the helper processes.
//! - `working-set` notes the pages that a snapshot's first restore touches.
//! - `launcher` starts threads for those whose seccomp filter forbids that.

mod boot;
mod build;
mod control;
mod last_sync;
mod prepare;
mod restore;
mod run;

pub use prepare::Prepared;
use prepare::Source;

use crate::config::VmBuilder;
use crate::error::Error;
use crate::pause::RunState;
use crate::snapshot::Restore;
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

impl Restore {
    /// Opens the files that the snapshot names and starts its servers. This needs no KVM.
    pub fn prepare(self) -> Result<Prepared, Error> {
        prepare::prepare_restore(self)
    }

    /// Prepares the VM and lets the guest run on from where it was saved.
    pub fn start(self) -> Result<Vm, Error> {
        self.prepare()?.start()
    }
}

impl Prepared {
    /// Starts the VM on this host's KVM.
    pub fn start(self) -> Result<Vm, Error> {
        self.launch(RunState::Running)
    }

    /// Starts the VM, whose guest runs no instruction until [`Vm::resume`].
    pub fn start_paused(self) -> Result<Vm, Error> {
        self.launch(RunState::Paused)
    }

    fn launch(self, state: RunState) -> Result<Vm, Error> {
        match self.source {
            Source::Boot(source) => {
                let mut machine = build::build(&self.config, self.resources, &[])?;
                let vcpus = boot::boot(&mut machine, &source)?;
                run::run(machine, vcpus, self.config, None, state)
            }
            Source::Restore(mut source) => {
                let mut machine =
                    build::build(&self.config, self.resources, &source.snapshot.layers)?;
                let vcpus = restore::restore(&mut machine, &mut source)?;
                run::run(machine, vcpus, self.config, Some(source), state)
            }
        }
    }
}
