//! The shim's ways into a pod's VM.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use anyhow::Result;

use crate::guest::{Files, Launch, Part, PodRequest};
use crate::vm::{GUEST_TIMEOUT, VmProcess};
use crate::{lock, rpc};

pub struct GuestClient {
    pub vm: VmProcess,
    /// Where the steward takes orders, and where it answers.
    steward: Mutex<[UnixStream; 2]>,
}

impl GuestClient {
    /// Waits for the guest to boot.
    pub fn new(vm: VmProcess) -> Result<Self> {
        let [orders, _, answers] = vm.enter()?;
        rpc::send(&orders, &Part::PodAgent)?;
        orders.set_write_timeout(Some(GUEST_TIMEOUT))?;
        answers.set_read_timeout(Some(GUEST_TIMEOUT))?;
        Ok(Self { vm, steward: Mutex::new([orders, answers]) })
    }

    pub fn order(&self, order: &PodRequest) -> Result<Files> {
        let [orders, answers] = &*lock(&self.steward);
        // Without the steward, no process could be killed.
        rpc::exchange(orders, answers, order).inspect_err(|error| {
            if error.is::<io::Error>() {
                self.vm.kill_handle.pull("its guest takes no more orders");
            }
        })
    }

    /// Returns the guest's ID of the process, and its monitor's input, output and reports.
    pub fn launch(&self, launch: Launch) -> Result<(i32, [UnixStream; 3])> {
        let [input, output, reports] = self.vm.enter()?;
        input.set_write_timeout(Some(GUEST_TIMEOUT))?;
        reports.set_read_timeout(Some(GUEST_TIMEOUT))?;
        let pid = rpc::exchange(&input, &reports, &Part::ProcessAgent(launch))?;
        input.set_write_timeout(None)?;
        reports.set_read_timeout(None)?;
        Ok((pid, [input, output, reports]))
    }
}
