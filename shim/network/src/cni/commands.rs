//! ADD, CHECK and DEL (section 2).

use serde_json::Map;

use super::config::{Network, Options};
use super::dummy::Dummy;
use super::environment::{self, Attachment};
use super::error::{Code, Error};
use super::mac::Mac;
use super::nic::{Nic, Setting};
use super::reservation::Reservation;
use super::result::{CniResult, Interface};
use super::{function, ipam};
use crate::netlink::Netlink;
use crate::{namespace, pci};

pub(super) fn add(network: &Network, attachment: &Attachment) -> Result<CniResult, Error> {
    let options = network.options()?;
    let address = function::canonical_address(options.device_id()?)?;
    function::check(&address)?;
    let pod = connect()?;
    let Attachment { container, interface } = attachment;
    if pod.link_named(interface)?.is_some()
        || Reservation::held_by(&network.name, attachment)?.is_some()
    {
        return Err(Code::Taken.because(format!("{container} has {interface} already")));
    }

    let mut reservation = Reservation::take(&address, &network.name, attachment)?;
    // All that can be undone from here on is this call's own work.
    let result = set_function(&options, &mut reservation).and_then(|mac| {
        let mut lease = ipam::lease(network)?;
        Dummy { name: interface, address: &address }.create(&pod, mac, options.mtu, &lease)?;
        lease.dns.extend(options.dns);
        let sandbox = environment::variable("CNI_NETNS")?;
        let made =
            Interface { name: interface.clone(), mac: mac.to_string(), sandbox, rest: Map::new() };
        Ok(network.prev_result.clone().unwrap_or_default().with(made, lease))
    });
    // The first error is the one to report. The runtime follows it with a DEL, which tries again.
    result.inspect_err(|_| drop(delete(network, attachment)))
}

pub(super) fn check(network: &Network, attachment: &Attachment) -> Result<(), Error> {
    if network.cni_version.starts_with("0.3.") {
        return Err(Code::IncompatibleVersion.because("CHECK needs cniVersion 0.4.0 or later"));
    }
    let options = network.options()?;
    let Attachment { container, interface: name } = attachment;
    let Reservation { address, .. } = &Reservation::held_by(&network.name, attachment)?
        .ok_or_else(|| {
            Code::UnknownContainer.because(format!("{container} was not given {name}"))
        })?;
    let reported = network.prev_result.as_ref();
    let reported = reported.ok_or_else(|| Code::InvalidConfig.because("CHECK needs prevResult"))?;

    function::check(address)?;
    let pod = connect()?;
    Dummy { name, address }.check(&pod, reported)?;
    if let Some(nic) = Nic::of(address)? {
        let mut wanted = options.settings();
        wanted.extend(pod.link_named(name)?.and_then(|link| link.mac).map(Setting::Mac));
        if let Some(found) = nic.displaced_by(&wanted).first() {
            return Err(Code::Changed.because(format!("{address} now has {found:?}")));
        }
    }
    ipam::check(network)
}

/// Returns the function and the addresses, each even if the other fails or is gone already.
pub(super) fn delete(network: &Network, attachment: &Attachment) -> Result<(), Error> {
    let returned = release_function(network, attachment);
    returned.and(ipam::release(network))
}

/// Returns the MAC that the guest will find on the function.
fn set_function(options: &Options, reservation: &mut Reservation) -> Result<Mac, Error> {
    let mut wanted = options.settings();
    let Some(nic) = Nic::of(&reservation.address)? else {
        let unmanaged = |problem| {
            let message =
                format!("no interface of the host's manages {}, so {problem}", reservation.address);
            Err(Code::InvalidConfig.because(message))
        };
        return match (wanted.first(), options.mac()) {
            (Some(setting), _) => unmanaged(format!("it cannot be given {setting:?}")),
            (None, Some(mac)) => Ok(mac),
            (None, None) if pci::lacks_network(&reservation.address) => Ok(Mac::random()),
            (None, None) => unmanaged("mac must say what address it has".to_owned()),
        };
    };
    let mac = options.mac().or(nic.mac()).unwrap_or_else(Mac::random);
    // First, since some drivers check for spoofing only once they know the address.
    wanted.insert(0, Setting::Mac(mac.0));
    reservation.remember(nic.displaced_by(&wanted).into_iter().rev().collect())?;
    nic.set(&wanted)?;
    Ok(mac)
}

fn release_function(network: &Network, attachment: &Attachment) -> Result<(), Error> {
    let Some(reservation) = Reservation::held_by(&network.name, attachment)? else { return Ok(()) };
    if let Ok(path) = environment::namespace()
        && let Some(pod) = namespace::connect_if_present(&path)?
    {
        Dummy { name: &attachment.interface, address: &reservation.address }.delete(&pod)?;
    }
    if let Some(nic) = Nic::of(&reservation.address)? {
        nic.set(&reservation.to_restore)?;
    }
    // Last, so that the next pod never gets the function with this pod's VLAN.
    Ok(reservation.release()?)
}

fn connect() -> Result<Netlink, Error> {
    namespace::within(&environment::namespace()?, Netlink::open)
        .map_err(|error| Code::Environment.because(format!("CNI_NETNS: {error}")))
}
