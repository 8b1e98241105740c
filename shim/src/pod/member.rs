//! A container's place in its pod: its PID on the host, and its share of the VM's size.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use turnstile_sys::lock;

use super::client::GuestClient;
use super::size::Sizer;
use crate::vm::VmRequest;

/// The guest's ID of each container's first process, by the container's PID on the host.
pub type GuestPids = Arc<Mutex<BTreeMap<u32, i32>>>;

/// Dropping this gives up the place.
pub struct Member {
    /// What the guest calls the container.
    pub name: String,
    pub pid: u32,
    client: Arc<GuestClient>,
    sizer: Arc<Sizer>,
    guest_pids: GuestPids,
}

impl Member {
    /// The first member has the PID of the VM's process itself.
    pub fn new(
        index: u64,
        client: &Arc<GuestClient>,
        sizer: &Arc<Sizer>,
        guest_pids: &GuestPids,
    ) -> Result<Self> {
        Ok(Self {
            name: index.to_string(),
            pid: if index == 0 { client.vm.pid() } else { client.vm.add_pid()? },
            client: Arc::clone(client),
            sizer: Arc::clone(sizer),
            guest_pids: Arc::clone(guest_pids),
        })
    }

    /// Lets later containers join the namespaces of this process of the guest's.
    pub fn set_guest_pid(&self, pid: i32) {
        lock(&self.guest_pids).insert(self.pid, pid);
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.sizer.forget(&self.name);
        lock(&self.guest_pids).remove(&self.pid);
        if self.pid != self.client.vm.pid() {
            // This fails only if the VM has ended.
            let _ = self.client.vm.request::<()>(&VmRequest::RemovePid(self.pid));
        }
    }
}
