//! The shim's connections to its agents in a pod's guest.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use anyhow::Result;
use serde::de::DeserializeOwned;
use turnstile_sys::{frame, lock};

use crate::guest::protocol::{PodRequest, ProcessConfig, Role};
use crate::rpc;
use crate::vm::{GUEST_TIMEOUT, VmProcess};

pub struct GuestClient {
    pub vm: VmProcess,
    /// Where the pod agent takes requests, and where it replies.
    pod_agent: Mutex<[UnixStream; 2]>,
}

impl GuestClient {
    /// Waits for the guest to boot, and starts the pod agent.
    pub fn new(vm: VmProcess) -> Result<Self> {
        let [requests, _, replies] = vm.spawn_agent()?;
        frame::send(&requests, &Role::PodAgent)?;
        requests.set_write_timeout(Some(GUEST_TIMEOUT))?;
        replies.set_read_timeout(Some(GUEST_TIMEOUT))?;
        Ok(Self { vm, pod_agent: Mutex::new([requests, replies]) })
    }

    /// Makes a request whose reply is `()`.
    pub fn request(&self, request: &PodRequest) -> Result<()> {
        self.query(request)
    }

    pub fn query<T: DeserializeOwned>(&self, request: &PodRequest) -> Result<T> {
        let [requests, replies] = &*lock(&self.pod_agent);
        log::debug!("asking the guest for {request:?}");
        let reply = rpc::call(requests, replies, request);
        if let Err(error) = &reply {
            log::debug!("the guest's request has failed: {error:#}");
            // Without the pod agent, no process could be killed.
            if error.is::<io::Error>() {
                self.vm.kill_handle.kill("its guest takes no more requests");
            }
        }
        reply
    }

    /// Returns the guest's ID of the process, and its agent's input, output and events.
    pub fn start_process(&self, config: ProcessConfig) -> Result<(i32, [UnixStream; 3])> {
        let [input, output, events] = self.vm.spawn_agent()?;
        input.set_write_timeout(Some(GUEST_TIMEOUT))?;
        events.set_read_timeout(Some(GUEST_TIMEOUT))?;
        let pid = rpc::call(&input, &events, &Role::ProcessAgent(config))?;
        input.set_write_timeout(None)?;
        events.set_read_timeout(None)?;
        Ok((pid, [input, output, events]))
    }
}
