//! The configuration of one network interface.

use std::fs;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use turnstile_devices::rate_limit::Limits;
use turnstile_devices::virtio::net::{NetOptions, Pairs, Tap};
use turnstile_init::setup::Interface;

use super::device::{DeviceConfig, HostResource};
use crate::config::disk::{MAX_DEFAULT_QUEUES, MAX_QUEUES};
use crate::{Error, Rate};

/// A virtio-net device on a tap device of the host's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Net {
    tap: String,
    /// The address that the user chose.
    mac: Option<[u8; 6]>,
    addresses: Vec<(IpAddr, u8)>,
    gateways: Vec<IpAddr>,
    queues: Option<u16>,
    mtu: Option<u16>,
    receive_limits: Limits,
    transmit_limits: Limits,
}

/// An interface whose tap is open.
#[derive(Debug)]
pub(crate) struct OpenNet {
    pub(crate) tap: Tap,
    pub(crate) options: NetOptions,
}

impl Net {
    /// On the tap device of this name, which must exist.
    pub fn tap(name: impl Into<String>) -> Self {
        let limits = Limits::default();
        Self {
            tap: name.into(),
            mac: None,
            addresses: Vec::new(),
            gateways: Vec::new(),
            queues: None,
            mtu: None,
            receive_limits: limits,
            transmit_limits: limits,
        }
    }

    /// The guest's MAC address. The default is a local one that follows from the tap's name and
    /// the host's identity.
    pub fn mac(mut self, mac: [u8; 6]) -> Self {
        self.mac = Some(mac);
        self
    }

    /// Has Turnstile's PID 1 give the interface an address, with a prefix of this many bits.
    pub fn address(mut self, address: impl Into<IpAddr>, prefix: u8) -> Self {
        self.addresses.push((address.into(), prefix));
        self
    }

    /// Has Turnstile's PID 1 add a default route.
    pub fn gateway(mut self, gateway: impl Into<IpAddr>) -> Self {
        self.gateways.push(gateway.into());
        self
    }

    /// The number of queue pairs, from 1 to 64. Several need a tap that was made with
    /// `multi_queue`, on which the default is one for each vCPU, up to 8.
    pub fn queues(self, queues: u16) -> Self {
        Self { queues: Some(queues), ..self }
    }

    /// The MTU that the guest is told. The default is the tap's.
    pub fn mtu(self, mtu: u16) -> Self {
        Self { mtu: Some(mtu), ..self }
    }

    /// Limits the bytes that reach the guest.
    pub fn receive_bandwidth_limit(mut self, bytes: Rate) -> Self {
        self.receive_limits.bytes = Some(bytes);
        self
    }

    /// Limits the packets that reach the guest.
    pub fn receive_packet_limit(mut self, packets: Rate) -> Self {
        self.receive_limits.operations = Some(packets);
        self
    }

    /// Limits the bytes that the guest sends.
    pub fn transmit_bandwidth_limit(mut self, bytes: Rate) -> Self {
        self.transmit_limits.bytes = Some(bytes);
        self
    }

    /// Limits the packets that the guest sends.
    pub fn transmit_packet_limit(mut self, packets: Rate) -> Self {
        self.transmit_limits.operations = Some(packets);
        self
    }

    /// The same interface on a macvtap that is called `tap`.
    // INTERIM
    #[doc(hidden)]
    pub fn moved_to(self, tap: String) -> Self {
        Self { tap, mac: None, ..self }
    }

    pub(crate) fn guest(&self) -> Interface {
        Interface {
            mac: self.guest_mac(),
            addresses: self.addresses.clone(),
            gateways: self.gateways.clone(),
        }
    }

    /// The guest's address, unless the tap turns out to be a macvtap.
    fn guest_mac(&self) -> [u8; 6] {
        self.mac.unwrap_or_else(|| mac_for(&host_identity(), &self.tap))
    }

    /// `earlier` are the VM's interfaces before this one.
    pub(crate) fn open(&self, earlier: &[Self], cpus: u8) -> Result<OpenNet, Error> {
        let refuse = |problem| Error::setting("--net", format!("tap={}: {problem}", self.tap));
        self.check(earlier).map_err(refuse)?;
        let most = Pairs::UpTo(cpus.min(MAX_DEFAULT_QUEUES).into());
        let tap = Tap::open(&self.tap, self.queues.map_or(most, Pairs::Exactly));
        let mut tap = tap.map_err(|error| refuse(error.to_string()))?;
        self.mtu.into_iter().for_each(|mtu| tap.announce_mtu(mtu));
        let mac = tap.required_mac().unwrap_or_else(|| self.guest_mac());
        if self.mac.is_some_and(|chosen| chosen != mac) {
            return Err(refuse("a macvtap has its own MAC address; leave out mac=".into()));
        }
        let options = NetOptions {
            name: format!("net{}", earlier.len()),
            mac,
            receive_limits: self.receive_limits,
            transmit_limits: self.transmit_limits,
        };
        Ok(OpenNet { tap, options })
    }

    fn check(&self, earlier: &[Self]) -> Result<(), String> {
        let mac = self.guest_mac();
        check_prefixes(&self.addresses)?;
        if earlier.iter().any(|other| other.tap == self.tap) {
            Err("it is given twice".into())
        } else if earlier.iter().any(|other| other.guest_mac() == mac) {
            Err("another interface has the same MAC address".into())
        } else if mac[0] & 1 == 1 || mac == [0; 6] {
            Err("the MAC address must not be zero, and its first byte must be even".into())
        } else if self.mtu.is_some_and(|mtu| mtu < 68) {
            Err("an MTU must be at least 68".into())
        } else if let Some(queues) = self.queues.filter(|it| !(1..=MAX_QUEUES).contains(it)) {
            Err(format!("queues={queues} is not from 1 to {MAX_QUEUES}"))
        } else {
            Ok(())
        }
    }
}

pub(crate) fn check_prefixes(addresses: &[(IpAddr, u8)]) -> Result<(), String> {
    let bits = |address: &IpAddr| if address.is_ipv4() { 32 } else { 128 };
    match addresses.iter().find(|(address, prefix)| *prefix > bits(address)) {
        Some((address, prefix)) => {
            Err(format!("the prefix of ip={address}/{prefix} is longer than the address"))
        }
        None => Ok(()),
    }
}

/// Six pairs of hexadecimal digits, with `:` or `-` between them.
pub fn parse_mac(text: &str) -> Option<[u8; 6]> {
    let byte = |digits: &str| {
        let is_plain = digits.len() == 2 && !digits.starts_with('+');
        u8::from_str_radix(digits, 16).ok().filter(|_| is_plain)
    };
    text.split([':', '-']).map(byte).collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// What sets this host apart from the others on its network.
///
/// Clones of one image may share a machine ID, so the host's name counts too. A host without one,
/// as many containers are, keeps its identity until it restarts.
fn host_identity() -> Vec<u8> {
    let read = |path| fs::read(path).ok().filter(|text| !text.trim_ascii().is_empty());
    let id = read("/etc/machine-id").or_else(|| read("/proc/sys/kernel/random/boot_id"));
    [id.unwrap_or_default(), host_name()].concat()
}

fn host_name() -> Vec<u8> {
    let mut name = [0_u8; 256];
    // SAFETY: the call writes no more than the length given. It cannot fail with this much room.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) };
    name.into_iter().take_while(|byte| *byte != 0).collect()
}

/// The same for every run and release, so that leases and neighbour caches stay good.
fn mac_for(host: &[u8], tap: &str) -> [u8; 6] {
    const LOCAL_UNICAST: u8 = 2;
    let fnv_1a = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    let hash = host.iter().chain(tap.as_bytes()).fold(0xcbf2_9ce4_8422_2325, fnv_1a);
    let [a, b, c, d, e, ..] = hash.to_le_bytes();
    [LOCAL_UNICAST, a, b, c, d, e]
}

impl DeviceConfig for Net {
    fn id(&self, index: usize) -> String {
        format!("net{index}")
    }

    fn setting(&self) -> &'static str {
        "--net"
    }

    fn host_resource(&mut self) -> Option<HostResource<'_>> {
        Some(HostResource::Tap { name: &mut self.tap, mac: &mut self.mac })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_address_is_local_and_never_changes() {
        // FNV-1a of "a" is af63dc4c8601ec8c.
        assert_eq!(mac_for(b"", "a"), [0x02, 0x8c, 0xec, 0x01, 0x86, 0x4c]);
        assert_ne!(mac_for(b"one host", "tap0"), mac_for(b"another", "tap0"));
    }

    #[test]
    fn what_a_guest_could_not_use_is_refused() {
        let problem = |net: Net| net.check(&[Net::tap("first")]).unwrap_err();
        assert!(problem(Net::tap("first")).contains("twice"));
        assert!(problem(Net::tap("t").mac(Net::tap("first").guest_mac())).contains("same MAC"));
        assert!(problem(Net::tap("t").mac([1, 0, 0, 0, 0, 1])).contains("even"));
        assert!(problem(Net::tap("t").address([10, 0, 0, 2], 33)).contains("10.0.0.2/33"));
        assert!(problem(Net::tap("t").queues(0)).contains("queues=0"));
    }
}
