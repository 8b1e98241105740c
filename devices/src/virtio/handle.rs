//! How the VMM reaches a device behind either transport, while the guest runs.

use std::any::{Any, type_name};
use std::io;
use std::sync::{Arc, Mutex, Weak};

use turnstile_sys as sys;

use super::device::VirtioDevice;
use super::state::DeviceState;

/// Suspends, resumes and changes one device. A handle does not keep its device alive.
///
/// Each call may start or stop the device's threads, so the caller's sandbox must allow that.
#[derive(Clone, Debug)]
pub struct VirtioHandle(Weak<Mutex<DeviceState>>);

impl VirtioHandle {
    pub(super) fn new(state: &Arc<Mutex<DeviceState>>) -> Self {
        Self(Arc::downgrade(state))
    }

    /// Finishes the requests in flight. From then until [`Self::resume`] the device does not touch
    /// the guest's memory, even if its driver starts it anew.
    pub fn suspend(&self) -> io::Result<()> {
        let Some(state) = self.0.upgrade() else { return Ok(()) };
        sys::lock(&state).suspend()
    }

    /// Serves the queues again, beginning with the requests that came meanwhile.
    pub fn resume(&self) -> io::Result<()> {
        let Some(state) = self.0.upgrade() else { return Ok(()) };
        sys::lock(&state).resume()
    }

    /// Runs `change` on the device, and interrupts the driver if the configuration space then
    /// differs. Fails if the device is gone, or is no `D`.
    pub fn update<D: VirtioDevice, T>(&self, change: impl FnOnce(&mut D) -> T) -> io::Result<T> {
        let state = self.0.upgrade().ok_or_else(|| io::Error::other("the VM has ended"))?;
        let mut state = sys::lock(&state);
        let device: &mut dyn Any = state.device_mut();
        let Some(device) = device.downcast_mut() else {
            return Err(io::Error::other(format!("the device is no {}", type_name::<D>())));
        };
        let result = change(device);
        state.announce_config_change();
        Ok(result)
    }

    /// Tells the driver and the VM's owner that the device has stopped because of `error`.
    pub(super) fn fail(&self, error: &io::Error) {
        if let Some(state) = self.0.upgrade() {
            sys::lock(&state).fail(error);
        }
    }
}
