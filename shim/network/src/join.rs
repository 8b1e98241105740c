//! The host's half: gives a guest a way onto each of the pod's interfaces.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;

use turnstile_sys::Context;

use crate::netlink::Netlink;
use crate::plan::{self, Plan};
use crate::tap::{self, Tap};
use crate::{namespace, policy};

/// The name of an abstract socket that the user of a namespace binds there. Each namespace has its
/// own such names, and the kernel frees one however its holder ends.
const LOCK_NAME: &str = "turnstile-pod-network";

/// A pod's network, wired for a guest. Dropping it gives the interfaces back to the namespace.
#[derive(Debug)]
pub struct Joined {
    namespace: File,
    netlink: Netlink,
    taps: Vec<Tap>,
    /// The kernel does not reuse an index, so a later join's taps are not taken for this one's.
    tap_indices: Vec<u32>,
    virtual_functions: Vec<String>,
    plan: Plan,
    _lock: UnixListener,
}

impl Joined {
    /// The taps. The guest needs an interface on each in this order, since ipvlans of one parent
    /// share a MAC.
    pub fn taps(&self) -> &[Tap] {
        &self.taps
    }

    /// The PCI addresses of the functions that `turnstile-cni` gave the pod, to be passed through.
    pub fn virtual_functions(&self) -> &[String] {
        &self.virtual_functions
    }

    /// What the guest must set up.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Fails, as [`join`] would, if the namespace has since got policy that the guest escapes.
    pub fn check_policy(&self) -> io::Result<()> {
        let path = format!("/proc/self/fd/{}", self.namespace.as_raw_fd());
        namespace::within(path.as_ref(), || {
            let netlink = Netlink::open()?;
            policy::check(&netlink, &netlink.links()?)
        })
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        for link in self.netlink.links().unwrap_or_default() {
            if self.tap_indices.contains(&link.index)
                && let Err(error) = tap::detach(&self.netlink, &link)
            {
                log::warn!("the tap {} stays until the namespace's next VM: {error}", link.name);
            }
        }
    }
}

/// Wires each Ethernet interface of a network namespace to a new tap there.
///
/// A join replaces what a crash has left, and leaves nothing if it fails. It refuses the host's own
/// namespace, one that another guest is using, one that routes through something other than
/// Ethernet, and one with firewall rules or traffic filters that the guest would escape.
pub fn join(namespace: &Path) -> io::Result<Joined> {
    namespace::within(namespace, || {
        let lock = lock()?;
        let netlink = Netlink::open()?;
        detach_all(&netlink)?;
        let joined = attach_all(lock.try_clone()?);
        if joined.is_err()
            && let Err(error) = detach_all(&netlink)
        {
            log::warn!("cannot remove the taps of a join that failed: {error}");
        }
        joined
    })
}

/// Removes what [`join`] made, after a crash. Does nothing if the namespace is gone, or in use.
pub fn clear(namespace: &Path) -> io::Result<()> {
    let Some(netlink) = namespace::connect_if_present(namespace)? else { return Ok(()) };
    // Taking the lock for nothing could turn away the namespace's next guest.
    if !netlink.links()?.iter().any(|link| tap::served_by(link).is_some()) {
        return Ok(());
    }
    match namespace::within(namespace, lock) {
        Ok(_lock) => detach_all(&netlink),
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(()),
        Err(error) => Err(error),
    }
}

/// Reserves this thread's namespace for one guest.
fn lock() -> io::Result<UnixListener> {
    match UnixListener::bind_addr(&SocketAddr::from_abstract_name(LOCK_NAME)?) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(io::Error::new(
            io::ErrorKind::ResourceBusy,
            "another VM is using this network namespace",
        )),
        result => Ok(result.context("lock the network namespace")?),
    }
}

fn attach_all(lock: UnixListener) -> io::Result<Joined> {
    let namespace = File::open("/proc/thread-self/ns/net")?;
    let netlink = Netlink::open()?;
    let links = netlink.links()?;
    policy::check(&netlink, &links)?;
    let plan = Plan::read(&netlink, &links)?;
    let mut taps = Vec::new();
    let mut tap_indices = Vec::new();
    let mut virtual_functions = Vec::new();
    for (link, mac) in plan::carried(&links) {
        if let Some(address) = link.virtual_function() {
            log::debug!("the interface {} stands for the function {address}", link.name);
            virtual_functions.push(address.to_owned());
        } else {
            let tap =
                tap::attach(&netlink, link).context(format_args!("give {} a tap", link.name))?;
            log::debug!("the interface {} is redirected to the tap {}", link.name, tap.name);
            tap_indices.push(tap.index);
            taps.push(Tap { name: tap.name, mac });
        }
    }
    Ok(Joined { namespace, netlink, taps, tap_indices, virtual_functions, plan, _lock: lock })
}

fn detach_all(netlink: &Netlink) -> io::Result<()> {
    for link in netlink.links()? {
        tap::detach(netlink, &link)?;
    }
    Ok(())
}
