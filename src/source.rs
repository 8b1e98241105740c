//! Where a VM comes from: a kernel to boot, or a snapshot.

use std::os::fd::OwnedFd;
use std::path::Path;

use turnstile::{Error, Prepared, Restore, Vm, VmBuilder, VmConfig};

use crate::args::{self, VmArgs};
use crate::failure::Failure;

pub enum Source {
    Boot(Box<VmBuilder>),
    Snapshot(Box<Restore>),
}

impl Source {
    /// The guest of the snapshot in `dir`, as the flags change it, without a console.
    pub fn restored(dir: &Path, args: &VmArgs) -> Result<Self, Failure> {
        let restore = Vm::restore(dir)?;
        if args.run.command.is_given() && !restore.config().agent {
            return Err(Failure::configuration(format!(
                "COMMAND: the guest in {} has no agent; save one that was started with --detach or a COMMAND",
                dir.display()
            )));
        }
        let mut restore = apply_flags(restore, args);
        args::publish(&mut restore.config_mut().virtio.nets, &args.publish)?;
        Ok(Self::Snapshot(restore.into()))
    }

    /// A guest that has booted already as the flags describe, without a console.
    pub fn booted(restore: Restore, args: &VmArgs) -> Self {
        Self::Snapshot(apply_flags(restore, args).into())
    }

    pub fn config(&self) -> &VmConfig {
        match self {
            Self::Boot(builder) => builder.config(),
            Self::Snapshot(restore) => restore.config(),
        }
    }

    pub fn with_console(self, input: OwnedFd, output: OwnedFd) -> Self {
        match self {
            Self::Boot(vm) => Self::Boot(vm.console_input(input).console_output(output).into()),
            Self::Snapshot(vm) => {
                Self::Snapshot(vm.console_input(input).console_output(output).into())
            }
        }
    }

    pub fn prepare(self) -> Result<Prepared, Error> {
        match self {
            Self::Boot(builder) => builder.prepare(),
            Self::Snapshot(restore) => restore.prepare(),
        }
    }
}

fn apply_flags(restore: Restore, args: &VmArgs) -> Restore {
    let mut restore = restore.sandbox(args.run.sandbox.level()).counting(args.counting());
    if args.prefault {
        restore = restore.prefault(true);
    }
    for net in &args.nets {
        restore = restore.net(net.clone());
    }
    if let Some(vsock) = &args.vsock {
        restore = restore.vsock(vsock.clone());
    }
    restore
}
