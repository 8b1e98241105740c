//! Opens one function and connects it to its VM, at boot or later.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};

use turnstile_devices::vfio::{
    self, Bar, ClosedDevice, Counters, Device, Function, FunctionConfig, Group, HostDevice,
    Interface,
};

use super::pool::LentDevice;
use crate::arch;
use crate::config::PciDevice;
use crate::device_manager::context::VmContext;
use crate::end::End;
use crate::error::{Context, Error};
use crate::kvm::KnownFile;

/// A function whose IOMMU group the VM holds.
#[derive(Debug)]
pub(super) struct ClaimedFunction {
    pub(super) config: PciDevice,
    pub(super) host: HostDevice,
    pub(super) group: Arc<Group>,
    /// Whether the pool had the function ready.
    pub(super) is_pooled: bool,
    state: State,
}

#[derive(Debug)]
enum State {
    Closed(ClosedDevice),
    /// The function is open, and has been reset.
    Open(Device),
}

impl ClaimedFunction {
    /// Takes the function out of `lent` if the pool has opened it, and otherwise finds it in `group`.
    pub(super) fn new(
        config: PciDevice,
        host: HostDevice,
        group: Arc<Group>,
        lent: &mut Vec<LentDevice>,
    ) -> Result<Self, vfio::Error> {
        let (state, is_pooled) = match lent.extract_if(.., |it| it.address == host.address).next() {
            Some(lent) => (State::Open(lent.device), lent.was_ready),
            None => (State::Closed(group.find_device(&host)?), false),
        };
        Ok(Self { config, host, group, is_pooled, state })
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Open(_))
    }

    /// Tells KVM of the function's cdev, which stands for its group under iommufd. A driver of the
    /// host's that needs the VM gets it only if this comes before the opening.
    pub(super) fn tell_kvm(&self, vm: &VmContext) -> Result<Option<KnownFile>, Error> {
        let cdev = match (&self.state, self.group.container().interface()) {
            (State::Closed(device), _) => device.cdev(),
            (State::Open(device), Interface::Iommufd) => Some(device.as_fd()),
            (State::Open(_), Interface::Type1) => None,
        };
        let Some(cdev) = cdev else { return Ok(None) };
        Ok(Some(KnownFile::new(&vm.kvm_vm, cdev).context("tell KVM of a device")?))
    }

    /// Opens and resets the function ahead of [`Self::open`].
    pub(super) fn open_early(self) -> Result<Self, vfio::Error> {
        let device = open_and_reset(self.state, &self.group, &self.host)?;
        Ok(Self { state: State::Open(device), ..self })
    }

    /// What the guest finds its driver by, unless PID 1 is to load none.
    pub(super) fn modalias(&self) -> Option<&str> {
        if self.config.timeout.is_zero() { None } else { Some(&self.host.modalias) }
    }

    pub(super) fn open(self, function_config: FunctionConfig) -> Result<Function, Error> {
        let address = self.host.address;
        let device = open_and_reset(self.state, &self.group, &self.host).map_err(io::Error::other);
        let function = device.and_then(|device| Function::new(device, function_config));
        let function = function.map_err(|error| io::Error::other(format!("{address}: {error}")));
        Ok(function.context("pass a device through")?)
    }
}

fn open_and_reset(state: State, group: &Group, host: &HostDevice) -> Result<Device, vfio::Error> {
    let device = match state {
        State::Open(device) => return Ok(device),
        State::Closed(device) => group.open_device(device)?,
    };
    if host.can_reset {
        device.check_reset()?;
    }
    Ok(device)
}

/// Tells KVM of a group's own file, if it has one.
pub(super) fn tell_kvm_of_group(group: &Group, vm: &VmContext) -> Result<Option<KnownFile>, Error> {
    let Some(file) = group.file() else { return Ok(None) };
    Ok(Some(KnownFile::new(&vm.kvm_vm, file).context("tell KVM of an IOMMU group")?))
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
