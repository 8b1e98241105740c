//! Docker's embedded DNS server, which dockerd runs on sockets in a container's namespace.
//!
//! It asks outside servers from that namespace too, with the guest's address. Only the port tells
//! its replies from the guest's, so each side gets ports of its own.
//!
//! UDP and TCP from port 53 to ports 61440 to 65535 go to the host's side. ARP replies, neighbour
//! advertisements and later fragments of UDP over IPv4 go to both. An answer in IPv6 fragments does
//! not reach dockerd.

use std::fs::{self, File};
use std::io::{self, Read};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;

use turnstile_sys::Context;

pub(crate) const ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 11), 53);

/// The local ports of the host's side. They lie above Linux's default range, and the first is also
/// the mask that matches them all.
pub(crate) const HOST_PORTS: RangeInclusive<u16> = 0xf000..=0xffff;

/// The path of the range of local ports below /proc/sys/net.
pub(crate) const PORT_RANGE_SYSCTL: &str = "ipv4/ip_local_port_range";
const DEFAULT_PORT_RANGE: &str = "32768\t60999\n";
const RESERVED_PORTS_PATH: &str = "/proc/sys/net/ipv4/ip_local_reserved_ports";

/// Whether this thread's namespace has the server. dockerd binds its socket, on a random port,
/// before it adds the NAT rules and the network's interface.
pub(crate) fn is_present() -> io::Result<bool> {
    let sockets = fs::read_to_string("/proc/thread-self/net/udp").context("list UDP sockets")?;
    let address = format!("{:08X}:", u32::from_ne_bytes(ADDRESS.ip().octets()));
    let mut local_addresses = sockets.lines().filter_map(|line| line.split_whitespace().nth(1));
    Ok(local_addresses.any(|local| local.starts_with(&address)))
}

/// Confines a namespace to [`HOST_PORTS`] until it is dropped.
#[derive(Debug)]
pub(crate) struct HostPorts {
    /// An open sysctl stays that of the namespace in which it was opened.
    sysctl: File,
    /// The range that the namespace had, which is the guest's.
    pub(crate) original: String,
}

impl HostPorts {
    /// Confines this thread's namespace.
    pub(crate) fn confine() -> io::Result<Self> {
        let mut sysctl = File::options().read(true).write(true).open(port_range_path())?;
        let mut original = String::new();
        sysctl.read_to_string(&mut original)?;
        sysctl.write_all_at(host_port_range().as_bytes(), 0)?;
        Ok(Self { sysctl, original })
    }
}

impl Drop for HostPorts {
    fn drop(&mut self) {
        if let Err(error) = self.sysctl.write_all_at(self.original.as_bytes(), 0) {
            log::warn!("cannot restore the namespace's range of local ports: {error}");
        }
    }
}

/// Gives this thread's namespace the default range if a crash has left it confined.
pub(crate) fn reset_port_range() -> io::Result<()> {
    if fs::read_to_string(port_range_path())? == host_port_range() {
        fs::write(port_range_path(), DEFAULT_PORT_RANGE).context("reset the range of ports")?;
    }
    Ok(())
}

/// Keeps a guest off [`HOST_PORTS`], however wide a range of local ports the pod sets.
pub(crate) fn reserve_host_ports() -> io::Result<()> {
    let mut reserved = fs::read_to_string(RESERVED_PORTS_PATH)?.trim_end().to_owned();
    if !reserved.is_empty() {
        reserved.push(',');
    }
    fs::write(RESERVED_PORTS_PATH, format!("{reserved}{}-{}", HOST_PORTS.start(), HOST_PORTS.end()))
}

fn port_range_path() -> String {
    format!("/proc/sys/net/{PORT_RANGE_SYSCTL}")
}

fn host_port_range() -> String {
    format!("{}\t{}\n", HOST_PORTS.start(), HOST_PORTS.end())
}
