//! The host's half: gives a guest a way onto each of the pod's interfaces.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;

use turnstile_sys::Context;

use crate::dns::DnsRelay;
use crate::lease::Leases;
use crate::loopback::LoopbackListener;
use crate::netlink::Netlink;
use crate::plan::Plan;
use crate::tap::{self, Tap};
use crate::watch::Watcher;
use crate::wiring::{self, Update, Wiring};
use crate::{namespace, policy};

/// The name of an abstract socket that the user of a namespace binds there. Each namespace has its
/// own such names, and the kernel frees one however its holder ends.
const LOCK_NAME: &str = "turnstile-pod-network";

/// A pod's network, wired for a guest. Dropping it gives the interfaces back to the namespace.
#[derive(Debug)]
pub struct Joined {
    namespace: File,
    leases: Leases,
    wiring: Wiring,
    /// While this is held, every tap in the namespace is this guest's.
    _lock: UnixListener,
}

impl Joined {
    /// The taps. The guest needs an interface on each in this order, since ipvlans of one parent
    /// share a MAC.
    pub fn taps(&self) -> &[Tap] {
        &self.wiring.taps
    }

    /// The PCI addresses of the functions that `turnstile-cni` gave the pod, to be passed through.
    pub fn virtual_functions(&self) -> &[String] {
        &self.wiring.virtual_functions
    }

    /// All that a new guest must set up, as of the last join or refresh.
    pub fn plan(&self) -> &Plan {
        &self.wiring.plan
    }

    /// Fails, as [`join`] would, if the namespace has since got policy that the guest escapes.
    pub fn check_policy(&self) -> io::Result<()> {
        self.inside(|| {
            // Two threads may check at once, so each has a connection of its own.
            let netlink = Netlink::open()?;
            policy::check(&netlink, &netlink.links()?)
        })
    }

    /// Wires new interfaces, removes the taps of those that have gone, checks the policy and reads
    /// the plan anew. An interface that is not yet up, or still has Docker's temporary name, waits
    /// for a later call.
    ///
    /// What a call that fails has done is reported by the next that succeeds.
    pub fn refresh(&mut self) -> io::Result<Update> {
        namespace::within_open(&self.namespace, || self.wiring.refresh())
    }

    /// Watches for changes from now on. A [`refresh`](Self::refresh) after this call finds those
    /// that came before.
    pub fn watch(&self) -> io::Result<Watcher> {
        self.inside(|| Watcher::open(&self.leases))
    }

    /// Runs `work` on a thread in the namespace. Sockets and taps that it opens stay there.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        namespace::within_open(&self.namespace, work)
    }

    /// Brings `lo` up in the namespace, and takes every TCP connection to 127.0.0.1 there.
    pub fn listen_on_loopback(&self) -> io::Result<LoopbackListener> {
        self.inside(|| LoopbackListener::open(self.namespace.as_fd(), &self.leases))
    }

    /// Whether Docker's DNS server was at 127.0.0.11 in the namespace at the last join or refresh.
    pub fn has_embedded_dns(&self) -> bool {
        self.wiring.has_resolver
    }

    /// Makes the host's half of the relay through which the guest reaches Docker's DNS server.
    pub fn dns_relay(&self) -> io::Result<DnsRelay> {
        Ok(DnsRelay::new(self.leases.grant(self.namespace.try_clone()?)))
    }
}

/// Wires each Ethernet interface of a network namespace to a new tap there.
///
/// A join replaces what a crash has left, and leaves nothing if it fails. It refuses the host's own
/// namespace, one that another guest is using, one that routes through something other than
/// Ethernet, and one with firewall rules or traffic filters that the guest would escape.
pub fn join(namespace: &Path) -> io::Result<Joined> {
    join_as(namespace, false)
}

/// As [`join`], for a namespace that nobody has changed yet, whose sysctls need no reading.
pub fn join_new(namespace: &Path) -> io::Result<Joined> {
    join_as(namespace, true)
}

fn join_as(namespace: &Path, is_new: bool) -> io::Result<Joined> {
    namespace::within(namespace, || {
        Ok(Joined {
            _lock: lock()?,
            namespace: File::open("/proc/thread-self/ns/net")?,
            leases: Leases::new()?,
            wiring: Wiring::new(is_new)?,
        })
    })
}

/// Removes what [`join`] made, after a crash. Does nothing if the namespace is gone, or in use.
pub fn clear(namespace: &Path) -> io::Result<()> {
    let Some(netlink) = namespace::connect_if_present(namespace)? else { return Ok(()) };
    // Taking the lock for nothing could turn away the namespace's next guest.
    if !netlink.links()?.iter().any(|link| tap::served_by(link).is_some()) {
        return Ok(());
    }
    namespace::within(namespace, || match lock() {
        Ok(_lock) => wiring::clear(&netlink),
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(()),
        Err(error) => Err(error),
    })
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
