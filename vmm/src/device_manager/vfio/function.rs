//! Opens one function and connects it to its VM, at boot or later.

use std::io;
use std::sync::{Arc, OnceLock};

use turnstile_devices::vfio::{Bar, Counters, Device, Function, FunctionConfig, Group, HostDevice};

use crate::arch;
use crate::config::PciDevice;
use crate::device_manager::context::VmContext;
use crate::end::End;
use crate::error::{Context, Error};

/// A function whose IOMMU group the VM holds.
#[derive(Debug)]
pub(super) struct ClaimedFunction {
    pub(super) config: PciDevice,
    pub(super) host: HostDevice,
    pub(super) group: Arc<Group>,
    /// The function's descriptor, if the pool has opened and reset it already.
    pub(super) pooled: Option<Device>,
}

impl ClaimedFunction {
    /// What the guest finds its driver by, unless PID 1 is to load none.
    pub(super) fn modalias(&self) -> Option<&str> {
        if self.config.timeout.is_zero() { None } else { Some(&self.host.modalias) }
    }

    pub(super) fn open(self, function_config: FunctionConfig) -> Result<Function, Error> {
        let address = self.host.address;
        let function =
            self.open_and_reset().and_then(|device| Function::new(device, function_config));
        let function = function.map_err(|error| io::Error::other(format!("{address}: {error}")));
        Ok(function.context("pass a device through")?)
    }

    fn open_and_reset(self) -> io::Result<Device> {
        if let Some(device) = self.pooled {
            return Ok(device);
        }
        let device = self.group.open_device(self.host.address).map_err(io::Error::other)?;
        if self.host.can_reset {
            device.check_reset().map_err(io::Error::other)?;
        }
        Ok(device)
    }
}

pub(crate) fn device_id(index: usize) -> String {
    format!("vfio{index}")
}

/// `bars` are the function's BARs with their guest addresses. `is_mapped` is set once the guest's
/// memory is mapped for DMA, or has failed to be.
pub(super) fn function_config(
    vm: &VmContext,
    slot: usize,
    bars: Vec<(Bar, u64)>,
    is_mapped: Arc<OnceLock<bool>>,
    counters: &Arc<Counters>,
) -> FunctionConfig {
    let ending = Arc::clone(&vm.ending);
    let address = counters.address();
    FunctionConfig {
        bars,
        intx: arch::intx_line(slot),
        hypervisor: Arc::clone(&vm.kvm_vm) as _,
        access: Arc::clone(&vm.kvm_vm) as _,
        is_mapped,
        counters: Arc::clone(counters),
        on_failure: Box::new(move |error| {
            let what = format!("cannot set up the interrupts of {address}: {error}");
            ending.declare(End::failed(what));
        }),
    }
}
