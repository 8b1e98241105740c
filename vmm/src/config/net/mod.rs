//! The configuration of one network interface.

mod user;

use std::collections::BTreeSet;
use std::fs::File;
use std::net::IpAddr;
use std::sync::Arc;
use std::{fs, io};

use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use turnstile_devices::rate_limit::{Limits, Rate};
use turnstile_devices::virtio::net::mmds::{Settings, Store};
use turnstile_devices::virtio::net::{self, NetOptions, Offloads, Pairs, Tap, TapError};
use turnstile_init::setup::{Interface, Setup, UserNetwork};
use turnstile_netlink::format_mac;
use turnstile_sys::sandbox::DevicePolicy;

use super::device::{
    BuiltDevice, Descriptor, DeviceConfig, HostResource, OpenContext, OpenDevice, check_queues,
};
use super::ip::IpConfig;
use super::saved::{SaveContext, Saver};
use crate::error::{Context, Error};

/// The first byte of the MAC addresses that Turnstile chooses.
const LOCAL_UNICAST: u8 = 2;

/// A virtio-net device, on a tap device of the host's or on a [network of its own](Self::user).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Net {
    tap: String,
    /// The settings of Turnstile's own network, if that takes the place of a tap.
    #[serde(default)]
    user: Option<turnstile_usernet::Options>,
    /// The address that the user chose.
    mac: Option<[u8; 6]>,
    ip: IpConfig,
    queues: Option<u16>,
    mtu: Option<u16>,
    receive_limits: Limits,
    transmit_limits: Limits,
    #[serde(skip)]
    creates_tap: bool,
    /// The default address of an interface that may make its tap.
    #[serde(skip)]
    random_mac: Option<[u8; 6]>,
    #[serde(skip)]
    metadata: Option<(Store, Settings)>,
}

/// What the guest knows of an interface. It is what a snapshot holds of the host's side.
#[derive(Serialize, Deserialize)]
struct GuestView {
    mac: [u8; 6],
    ip: IpConfig,
    queues: u16,
    mtu: u16,
    offloads: Offloads,
}

impl Saver for GuestView {
    fn save(&self, _context: &mut SaveContext<'_>) -> io::Result<serde_json::Value> {
        Ok(serde_json::to_value(self)?)
    }
}

impl Net {
    /// An interface on the tap device of this name, which must exist.
    pub fn tap(name: impl Into<String>) -> Self {
        let limits = Limits::default();
        Self {
            tap: name.into(),
            user: None,
            mac: None,
            ip: IpConfig::default(),
            queues: None,
            mtu: None,
            receive_limits: limits,
            transmit_limits: limits,
            creates_tap: false,
            random_mac: None,
            metadata: None,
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
        self.ip.addresses.push((address.into(), prefix));
        self
    }

    /// Has Turnstile's PID 1 add a default route.
    pub fn gateway(mut self, gateway: impl Into<IpAddr>) -> Self {
        self.ip.gateways.push(gateway.into());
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

    /// Serves `store` to the guest on this interface. A snapshot holds neither argument.
    #[doc(hidden)]
    pub fn metadata(self, store: Store, settings: Settings) -> Self {
        Self { metadata: Some((store, settings)), ..self }
    }

    /// Has a missing tap made, with one queue, for as long as it is open. A name with `%d` then
    /// stands for many taps, so the default MAC address is random, as a Firecracker guest's is.
    /// Unlike the host's identity, that can also be had in a sandbox.
    #[doc(hidden)]
    pub fn create_tap(self, create: bool) -> Self {
        let random_mac = if create { random_mac() } else { None };
        Self { creates_tap: create, random_mac, ..self }
    }

    /// Opens one queue of the tap, to be this interface's file when it is added to a VM.
    #[doc(hidden)]
    pub fn open_tap(&self) -> Result<File, Error> {
        let queue = Tap::open_queue(&self.tap, self.creates_tap);
        queue.map(File::from).map_err(|error| self.refuse(error))
    }

    /// The guest's address, unless the tap turns out to be a macvtap.
    fn guest_mac(&self) -> [u8; 6] {
        self.mac.or(self.random_mac).unwrap_or_else(|| mac_for(&host_identity(), &self.tap))
    }

    /// The guest's address on `tap`, which is `default` unless the tap or the user has a say.
    fn mac_on(&self, tap: &Tap, default: [u8; 6]) -> Result<[u8; 6], Error> {
        match (tap.required_mac(), self.mac) {
            (Some(required), Some(chosen)) if required != chosen => {
                Err(self.refuse("a macvtap has its own MAC address; leave out mac="))
            }
            (required, chosen) => Ok(required.or(chosen).unwrap_or(default)),
        }
    }

    /// Takes the tap from `file` if there is one, and otherwise opens or makes it.
    fn open_queues(&self, file: Option<File>, pairs: Pairs) -> Result<Tap, TapError> {
        let needs_several = matches!(pairs, Pairs::Exactly(2..));
        match file {
            Some(_) if needs_several => Err(TapError::SingleQueue(self.tap.clone())),
            Some(file) => Tap::adopt(file.into()),
            None => match Tap::open(&self.tap, pairs) {
                Err(TapError::NotFound(_)) if self.creates_tap && !needs_several => {
                    Tap::adopt(Tap::open_queue(&self.tap, true)?)
                }
                outcome => outcome,
            },
        }
    }

    fn open_for_boot(
        &self,
        file: Option<File>,
        default_queues: u16,
    ) -> Result<(Tap, GuestView), Error> {
        let pairs = self.queues.map_or(Pairs::UpTo(default_queues), Pairs::Exactly);
        let mut tap = self.open_queues(file, pairs).map_err(|error| self.refuse(error))?;
        if let Some(mtu) = self.mtu {
            tap.announce_mtu(mtu);
        }
        let view = GuestView {
            mac: self.mac_on(&tap, self.guest_mac())?,
            ip: self.ip.clone(),
            queues: tap.pairs(),
            mtu: tap.mtu(),
            offloads: tap.offloads(),
        };
        Ok((tap, view))
    }

    /// Only the agent can change the addresses of a guest that is past its boot.
    fn open_for_restore(
        &self,
        file: Option<File>,
        saved: GuestView,
        has_agent: bool,
    ) -> Result<(Tap, GuestView), Error> {
        let tap = self.open_like(file, &saved)?;
        let mac = self.mac_on(&tap, if has_agent { self.guest_mac() } else { saved.mac })?;
        let ip = self.ip.or(&saved.ip);
        if !has_agent && mac != saved.mac {
            return Err(self.refuse(format!(
                "the saved guest has no agent, so its MAC address must stay {}",
                format_mac(saved.mac)
            )));
        }
        if !has_agent && ip != saved.ip {
            return Err(self.refuse(
                "the saved guest has no agent to change its addresses; leave out ip= and gateway=",
            ));
        }
        Ok((tap, GuestView { mac, ip, ..saved }))
    }

    /// Opens the tap with all that the saved guest's driver relies on.
    fn open_like(&self, file: Option<File>, saved: &GuestView) -> Result<Tap, Error> {
        let GuestView { queues, mtu, .. } = *saved;
        if self.queues.is_some_and(|chosen| chosen != queues) {
            return Err(
                self.refuse(format!("the saved guest has queues={queues}, which cannot change"))
            );
        }
        if self.mtu.is_some_and(|chosen| chosen != mtu) {
            return Err(
                self.refuse(format!("the saved guest has an MTU of {mtu}, which cannot change"))
            );
        }
        let mut tap =
            self.open_queues(file, Pairs::Exactly(queues)).map_err(|error| match error {
                TapError::Busy | TapError::NotFound(_) | TapError::NotOwner(_) => {
                    self.refuse(format!("{error}. To restore on another tap, give --net tap=NAME"))
                }
                TapError::SingleQueue(_) => {
                    self.refuse(format!("the saved guest has queues={queues}, but {error}"))
                }
                _ => self.refuse(error),
            })?;
        if self.mtu.is_none() && tap.mtu() < mtu {
            return Err(self.refuse(format!(
                "the saved guest has an MTU of {mtu}; give the tap that by `sudo ip link set {} mtu {mtu}`",
                self.tap
            )));
        }
        tap.announce_mtu(mtu);
        Ok(tap)
    }

    fn device_options(&self, id: &str, mac: [u8; 6]) -> NetOptions {
        NetOptions {
            name: id.into(),
            mac,
            receive_limits: self.receive_limits,
            transmit_limits: self.transmit_limits,
        }
    }

    fn refuse(&self, problem: impl std::fmt::Display) -> Error {
        let name = if self.is_user() { "user".into() } else { format!("tap={}", self.tap) };
        Error::setting(self.setting(), format!("{name}: {problem}"))
    }
}

impl DeviceConfig for Net {
    fn id(&self, index: usize) -> String {
        format!("net{index}")
    }

    fn setting(&self) -> &'static str {
        "--net"
    }

    fn guest_modules(&self) -> &'static [&'static str] {
        &["virtio_net"]
    }

    fn policy(&self) -> &'static DevicePolicy {
        if self.is_user() { &user::POLICY } else { &net::POLICY }
    }

    fn host_resource(&mut self) -> Option<HostResource<'_>> {
        if self.is_user() {
            return Some(HostResource::UserNetwork {
                options: &mut self.user,
                tap: &mut self.tap,
                queues: &mut self.queues,
            });
        }
        Some(HostResource::Tap {
            name: &mut self.tap,
            mac: &mut self.mac,
            queues: &mut self.queues,
        })
    }

    fn check(&self, _setting: &'static str, taken: &mut BTreeSet<String>) -> Result<(), Error> {
        self.ip.check().map_err(|problem| self.refuse(problem))?;
        self.check_user()?;
        let mac = self.guest_mac();
        let is_pattern = self.creates_tap && self.tap.contains("%d");
        if !is_pattern && !taken.insert(format!("tap {}", self.tap)) {
            Err(self.refuse("it is given twice"))
        } else if !taken.insert(format!("MAC {mac:?}")) {
            Err(self.refuse("another interface has the same MAC address"))
        } else if mac[0] & 1 == 1 || mac == [0; 6] {
            Err(self.refuse("the MAC address must not be zero, and its first byte must be even"))
        } else if self.mtu.is_some_and(|mtu| mtu < 68) {
            Err(self.refuse("an MTU must be at least 68"))
        } else {
            check_queues(self.queues).map_err(|problem| self.refuse(problem))
        }
    }

    fn tell_pid_1(&self, _index: usize, setup: &mut Setup) -> Result<(), Error> {
        let IpConfig { addresses, gateways } = self.ip.clone();
        setup.interfaces.push(Interface { mac: self.guest_mac(), addresses, gateways });
        if self.is_user() {
            let resolv_conf = turnstile_usernet::guest_resolv_conf();
            setup.user_network = Some(UserNetwork { mac: self.guest_mac(), resolv_conf });
        }
        Ok(())
    }

    fn open(&self, context: OpenContext<'_>) -> Result<OpenDevice, Error> {
        if let Some(options) = &self.user {
            return self.open_user(options, &context);
        }
        let default_queues = context.default_queues();
        let (mut tap, view) = match &context.saved {
            Some(saved) => {
                self.open_for_restore(context.file, saved.state()?, context.setup.agent)?
            }
            None => self.open_for_boot(context.file, default_queues)?,
        };
        let mac = view.mac;
        // A macvtap has only now revealed its address, and a snapshot those that stay.
        let planned_mac = self.guest_mac();
        if let Some(interface) =
            context.setup.interfaces.iter_mut().find(|it| it.mac == planned_mac)
        {
            let IpConfig { addresses, gateways } = view.ip.clone();
            *interface = Interface { mac, addresses, gateways };
        }
        let options = self.device_options(context.id, mac);
        let name = self.tap.clone();
        let metadata = self.metadata.clone();
        let queue = tap.first_queue().try_clone_to_owned().context("open a tap")?;
        Ok(OpenDevice {
            descriptor: Some(Descriptor::Tap { queue, mac, mtu: tap.mtu(), queues: view.queues }),
            ..OpenDevice::new(move |vm| {
                // Only now is it certain that the guest runs on this host, and not on an emulated one.
                if !tap.offer(view.offloads) {
                    return Err(io::Error::other(format!(
                        "--net: tap={name}: the saved guest has offloads that this host's kernel lacks"
                    )));
                }
                let mut device = net::Net::new(tap, options, vm.threads.clone());
                if let Some((store, settings)) = metadata {
                    device.serve_metadata(store, settings)?;
                }
                Ok(BuiltDevice { saver: Some(Arc::new(view)), ..BuiltDevice::new(device) })
            })
        })
    }
}

/// Reads six pairs of hexadecimal digits, with `:` or `-` between them.
#[doc(hidden)]
pub fn parse_mac(text: &str) -> Option<[u8; 6]> {
    let mut bytes = Vec::new();
    for digits in text.split([':', '-']) {
        if digits.len() != 2 || digits.starts_with('+') {
            return None;
        }
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
    }
    bytes.try_into().ok()
}

fn random_mac() -> Option<[u8; 6]> {
    let mut mac = [LOCAL_UNICAST; 6];
    getrandom(&mut mac[1..], GetRandomFlags::empty()).ok()?;
    Some(mac)
}

/// What sets this host apart from the others on its network.
///
/// Clones of one image may share a machine ID, so the host's name counts too. A host without one,
/// as many containers are, keeps its identity until it restarts.
fn host_identity() -> Vec<u8> {
    let read = |path| fs::read(path).ok().filter(|text| !text.trim_ascii().is_empty());
    let id = read("/etc/machine-id").or_else(|| read("/proc/sys/kernel/random/boot_id"));
    [&id.unwrap_or_default(), rustix::system::uname().nodename().to_bytes()].concat()
}

/// The address is the same in every run and release, so that leases and neighbour caches stay good.
fn mac_for(host: &[u8], tap: &str) -> [u8; 6] {
    // FNV-1a
    let mut hash: u64 = 0xcbf2_9ce4_8422_2325;
    for byte in host.iter().chain(tap.as_bytes()) {
        hash = (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    }
    let [a, b, c, d, e, ..] = hash.to_le_bytes();
    [LOCAL_UNICAST, a, b, c, d, e]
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
    fn a_pattern_of_names_serves_several_interfaces() {
        let mut taken = BTreeSet::new();
        let mut check = |name| Net::tap(name).create_tap(true).check("--net", &mut taken).is_ok();
        assert_eq!(["tap%d", "tap%d", "tap0", "tap0"].map(&mut check), [true, true, true, false]);
    }

    #[test]
    fn what_a_guest_could_not_use_is_refused() {
        let problem = |net: Net| {
            let mut taken = BTreeSet::new();
            Net::tap("first").check("--net", &mut taken).unwrap();
            net.check("--net", &mut taken).unwrap_err().to_string()
        };
        assert!(problem(Net::tap("first")).contains("twice"));
        assert!(problem(Net::tap("t").mac(Net::tap("first").guest_mac())).contains("same MAC"));
        assert!(problem(Net::tap("t").mac([1, 0, 0, 0, 0, 1])).contains("even"));
        assert!(problem(Net::tap("t").address([10, 0, 0, 2], 33)).contains("10.0.0.2/33"));
        assert!(problem(Net::tap("t").queues(0)).contains("queues=0"));
    }
}
