//! Keeps a guest's network like the namespace that the host has for its pod.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result};
use turnstile_devices::virtio::net::Tap;
use turnstile_pod_network::Joined;
use turnstile_sys::{frame, lock, spawn};

use super::client::GuestClient;
use super::port_forward;
use crate::guest::protocol::{PodRequest, Role};
use crate::spec::Spec;
use crate::vm::VmRequest;

/// Dropping this gives the interfaces back to the namespace.
pub struct Network(Arc<Mutex<Option<State>>>);

struct State {
    joined: Joined,
    /// The VM must not outlive its pod for the sake of a change of its network.
    client: Weak<GuestClient>,
    /// The ID of each device that was added to the running guest, by its tap.
    added: HashMap<String, String>,
    relays_dns: bool,
}

/// Joins the network namespace of the VM's process.
pub fn join(vm_pid: u32, spec: &Spec) -> Result<Joined> {
    let is_new = spec.network_namespace().is_none() && !spec.has_hooks();
    let join = if is_new { turnstile_pod_network::join_new } else { turnstile_pod_network::join };
    join(Path::new(&format!("/proc/{vm_pid}/ns/net"))).context("cannot join the pod's network")
}

impl Network {
    /// Sets up a guest that has booted with the taps of `joined`, and follows the namespace from now on.
    pub fn start(joined: Joined, client: &Arc<GuestClient>, forwards_ports: bool) -> Result<Self> {
        client.request(&PodRequest::SetUpNetwork(joined.plan().clone()))?;
        if forwards_ports && let Err(error) = port_forward::start(&joined, client) {
            log::warn!("`kubectl port-forward` will not reach this pod: {error}");
        }
        let mut watcher = joined.watch()?;
        let client = Arc::downgrade(client);
        let state = State { joined, client, added: HashMap::new(), relays_dns: false };
        let network = Self(Arc::new(Mutex::new(Some(state))));
        let state = Arc::clone(&network.0);
        spawn("pod-network".into(), move || {
            while watcher.wait() {
                if let Some(Err(error)) = lock(&state).as_mut().map(State::refresh) {
                    log::warn!(
                        "a change of the pod's network has not reached the guest: {error:#}"
                    );
                }
            }
        })?;
        Ok(network)
    }

    /// Returns once the guest has all that the namespace has now. Fails if that has got firewall
    /// rules or filters, which the guest would escape.
    pub fn refresh(&self) -> Result<()> {
        lock(&self.0)
            .as_mut()
            .map_or(Ok(()), State::refresh)
            .context("cannot use the pod's network")
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        lock(&self.0).take();
    }
}

impl State {
    fn refresh(&mut self) -> Result<()> {
        let Some(client) = self.client.upgrade() else { return Ok(()) };
        let update = self.joined.refresh()?;
        // A device that the guest has booted with cannot be removed. The plan takes it out of use.
        for id in update.removed.iter().filter_map(|tap| self.added.remove(&tap.name)) {
            client.vm.request::<()>(&VmRequest::Remove(id))?;
        }
        for tap in update.added {
            let queue = self
                .joined
                .inside(|| Tap::open_queue(&tap.name, false).map_err(std::io::Error::other))?;
            let request = VmRequest::AddNet { tap: tap.name.clone(), mac: tap.mac };
            self.added.insert(tap.name, client.vm.add_with(&request, queue)?);
        }
        if let Some(plan) = update.plan {
            client.request(&PodRequest::SetUpNetwork(plan))?;
        }
        if self.joined.has_embedded_dns() && !self.relays_dns {
            let relay = self.joined.dns_relay()?;
            let [to_guest, from_guest, _] = client.vm.spawn_agent()?;
            frame::send(&to_guest, &Role::DnsRelay)?;
            relay.wait_until_ready(&from_guest)?;
            spawn("pod-dns".into(), move || relay.serve(from_guest, to_guest))?;
            self.relays_dns = true;
        }
        Ok(())
    }
}
