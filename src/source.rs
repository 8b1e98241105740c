//! Where a VM comes from: a kernel to boot, or a snapshot.

use std::os::fd::OwnedFd;

use turnstile::{Error, Prepared, Restore, Vm, VmBuilder, VmConfig};

use crate::args::VmArgs;
use crate::failure::Failure;

pub enum Source {
    Boot(Box<VmBuilder>),
    Snapshot(Box<Restore>),
}

impl Source {
    /// The VM that the flags describe, without a console. With `--restore`, this reads the snapshot's state.
    pub fn new(args: &VmArgs) -> Result<Self, Failure> {
        let Some(dir) = &args.restore else { return Ok(Self::Boot(args.builder().into())) };
        let mut restore =
            Vm::restore(dir)?.sandbox(args.run.sandbox.level()).counting(args.counting());
        if args.run.command.is_given() && !restore.config().agent {
            return Err(Failure::configuration(format!(
                "COMMAND: the guest in {} has no agent; save one that was started with --detach or a COMMAND",
                dir.display()
            )));
        }
        if args.prefault {
            restore = restore.prefault(true);
        }
        for net in &args.nets {
            restore = restore.net(net.clone());
        }
        if let Some(vsock) = &args.vsock {
            restore = restore.vsock(vsock.clone());
        }
        Ok(Self::Snapshot(restore.into()))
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
