//! The tap through which a guest takes over one of the pod's interfaces.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;

use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkFlags};
use turnstile_sys::Context;

use crate::link::Link;
use crate::netlink::Netlink;

/// A tap's name is this and the index of its interface, so the name alone says what to undo after a
/// crash. Ten digits still fit.
const NAME_PREFIX: &str = "tstap";

/// A persistent `multi_queue` tap in the pod's namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tap {
    /// The tap's name in that namespace.
    pub name: String,
    /// The address that the guest's interface must take.
    pub mac: [u8; 6],
    /// The interface's MTU when the tap was made.
    pub mtu: u32,
}

impl Tap {
    /// Makes a tap that is wired to nothing, in the caller's namespace. It stays down.
    pub fn create_unwired(&self) -> io::Result<()> {
        create(&self.name).context("make a tap with /dev/net/tun")?;
        let netlink = Netlink::open()?;
        let link = netlink.link_named(&self.name)?.ok_or(io::ErrorKind::NotFound)?;
        Ok(netlink.set_link(link.index, LinkAttribute::Mtu(self.mtu)).context("set a tap's MTU")?)
    }

    pub(crate) fn interface_index(&self) -> Option<u32> {
        index_in(&self.name)
    }
}

fn index_in(name: &str) -> Option<u32> {
    name.strip_prefix(NAME_PREFIX)?.parse().ok()
}

/// The index of the interface that `link` serves, if it is one of these taps.
pub(crate) fn served_by(link: &Link) -> Option<u32> {
    if link.kind != Some(InfoKind::Tun) {
        return None;
    }
    index_in(&link.name)
}

/// Makes a tap for `interface`, wires the two together, and returns the tap's name. The thread must
/// be in their namespace. A failure leaves no tap.
pub(crate) fn attach(
    netlink: &Netlink,
    interface: &Link,
    has_resolver: bool,
) -> io::Result<String> {
    let name = format!("{NAME_PREFIX}{}", interface.index);
    create(&name).context("make one with /dev/net/tun")?;
    let tap = netlink.link_named(&name)?.ok_or(io::ErrorKind::NotFound)?;
    if let Err(error) = set_up(netlink, interface, &tap, has_resolver) {
        detach(netlink, &tap)?;
        return Err(error);
    }
    Ok(name)
}

fn set_up(netlink: &Netlink, interface: &Link, tap: &Link, has_resolver: bool) -> io::Result<()> {
    // The host must not solicit routers from the guest. A kernel without IPv6 has no such file.
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", tap.name), "1");
    netlink.disable_queueing(tap.index).context("set its qdisc")?;
    netlink.set_link_flag(tap.index, LinkFlags::Up, true).context("bring it up")?;
    netlink.redirect(tap.index, interface.index)?;
    // A filter whose tap was deleted by hand would come first, and drop everything.
    netlink.delete_filters(interface.index)?;
    connect(netlink, interface, tap, has_resolver)
}

/// Gives `tap` the interface's MTU, and the interface those of its filters that it lacks.
pub(crate) fn connect(
    netlink: &Netlink,
    interface: &Link,
    tap: &Link,
    has_resolver: bool,
) -> io::Result<()> {
    if tap.mtu != interface.mtu {
        netlink.set_link(tap.index, LinkAttribute::Mtu(interface.mtu)).context("set its MTU")?;
    }
    // An interface loses its filters if it leaves the namespace, however briefly.
    if !netlink.is_redirected(interface.index)? {
        netlink.redirect(interface.index, tap.index)?;
    }
    if has_resolver {
        netlink.spare_resolver_replies(interface.index, tap.index)?;
    }
    Ok(())
}

/// Undoes as much of [`attach`] as was done. Other links are left alone.
pub(crate) fn detach(netlink: &Netlink, link: &Link) -> io::Result<()> {
    let Some(interface) = served_by(link) else { return Ok(()) };
    // The tap goes last, since it is the only record of the filter.
    netlink.stop_redirecting(interface)?;
    netlink.delete_link(link)
}

fn create(name: &str) -> io::Result<()> {
    #[expect(clippy::cast_possible_truncation, reason = "the flags are 16 bits wide")]
    const FLAGS: i16 =
        (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_MULTI_QUEUE | libc::IFF_TUN_EXCL) as i16;

    let queue = File::options().read(true).write(true).open("/dev/net/tun")?;
    // SAFETY: all zeroes are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_ifru.ifru_flags = FLAGS;
    for (to, from) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *to = libc::c_char::from_ne_bytes([from]);
    }
    // SAFETY: the first call reads and writes one `ifreq`, and the second takes a number.
    let failed = unsafe {
        libc::ioctl(queue.as_raw_fd(), libc::TUNSETIFF, &raw mut request) < 0
            || libc::ioctl(queue.as_raw_fd(), libc::TUNSETPERSIST, 1_usize) < 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}
