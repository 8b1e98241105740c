//! Marks that a guest sets, and that the host sees through a tracepoint of KVM's.
//!
//! A mark is a CPUID instruction. That needs no device, no driver and no privilege, and never
//! reaches the VMM, so it is the same on all of them.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;

use anyhow::Result;
use turnstile_harness::tracefs::Instance;

use crate::vm::{KERNEL_PANIC, Vm};

/// A CPUID leaf in the range for hypervisors, and not where Linux looks for one.
pub const MARK_LEAF: u32 = 0x4fff_fff0;

/// Sets a mark, in a guest.
pub fn set() {
    std::arch::x86_64::__cpuid(MARK_LEAF);
}

/// The marks of every VM of the host, so only one may set any meanwhile.
pub struct Marks {
    // An instance cannot be removed while this is open.
    pipe: BufReader<File>,
    _instance: Instance,
}

impl Marks {
    pub fn open() -> Result<Self> {
        let instance = Instance::create("marks")?;
        instance.set("buffer_percent", "0")?;
        instance.set("events/kvm/kvm_cpuid/filter", &format!("function == {MARK_LEAF:#x}"))?;
        instance.set("events/kvm/kvm_cpuid/enable", "1")?;
        let pipe = BufReader::new(File::open(instance.dir.join("trace_pipe"))?);
        Ok(Self { pipe, _instance: instance })
    }

    pub fn wait(&mut self, vm: &mut Vm) -> Result<()> {
        if self.pipe.buffer().is_empty() {
            vm.wait_for_descriptor(self.pipe.get_ref().as_fd(), KERNEL_PANIC)?;
        }
        self.pipe.skip_until(b'\n')?;
        Ok(())
    }
}
