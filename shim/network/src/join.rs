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
    virtual_functions: Vec<String>,
    plan: Plan,
    /// While this is held, every tap in the namespace is this guest's.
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
            // Two threads may check at once, so each has a connection of its own.
            let netlink = Netlink::open()?;
            policy::check(&netlink, &netlink.links()?)
        })
    }

    fn attach_all(&mut self) -> io::Result<()> {
        detach_all(&self.netlink)?;
        let links = self.netlink.links()?;
        policy::check(&self.netlink, &links)?;
        self.plan = Plan::read(&self.netlink, &links)?;
        for (link, mac) in plan::carried(&links) {
            if let Some(address) = link.virtual_function() {
                log::debug!("the interface {} stands for the function {address}", link.name);
                self.virtual_functions.push(address.to_owned());
            } else {
                let name = tap::attach(&self.netlink, link)
                    .context(format_args!("give {} a tap", link.name))?;
                log::debug!("the interface {} is redirected to the tap {name}", link.name);
                self.taps.push(Tap { name, mac });
            }
        }
        Ok(())
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        if let Err(error) = detach_all(&self.netlink) {
            log::warn!("a tap stays until the namespace's next VM: {error}");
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
        let mut joined = Joined {
            _lock: lock()?,
            namespace: File::open("/proc/thread-self/ns/net")?,
            netlink: Netlink::open()?,
            taps: Vec::new(),
            virtual_functions: Vec::new(),
            plan: Plan::default(),
        };
        joined.attach_all()?;
        Ok(joined)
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

fn detach_all(netlink: &Netlink) -> io::Result<()> {
    for link in netlink.links()? {
        tap::detach(netlink, &link)?;
    }
    Ok(())
}
