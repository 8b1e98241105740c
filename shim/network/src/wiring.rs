//! Keeps a tap for each of a namespace's interfaces as they come and go, and the plan beside them.
//!
//! The calling thread must be in the namespace, except for a drop.

use std::collections::BTreeMap;
use std::{io, mem};

use turnstile_sys::Context;

use crate::error::unsupported;
use crate::link::Link;
use crate::netlink::Netlink;
use crate::plan::{self, Plan, SysctlReader};
use crate::policy;
use crate::resolver::{self, HostPorts};
use crate::tap::{self, Tap};

/// How often a refresh starts again because interfaces changed under it.
const MAX_RETRIES: usize = 5;

/// What a guest must follow, in this order: unplug, plug in, and apply.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Update {
    /// The new taps, in the order in which the guest needs them.
    pub added: Vec<Tap>,
    /// The taps that are gone. One in `added` may have the same name, or the same MAC.
    pub removed: Vec<Tap>,
    /// What the guest has to change, if anything. It builds on the plan before it.
    pub plan: Option<Plan>,
}

#[derive(Debug)]
pub(crate) struct Wiring {
    pub(crate) taps: Vec<Tap>,
    pub(crate) virtual_functions: Vec<String>,
    pub(crate) plan: Plan,
    pub(crate) has_resolver: bool,
    netlink: Netlink,
    sysctls: SysctlReader,
    host_ports: Option<HostPorts>,
    /// The name in `plan` of each of its interfaces, by index.
    names: BTreeMap<u32, String>,
    /// `plan` without its sysctls, until the namespace first differs from that. Reading the
    /// sysctls opens a thousand files, which a namespace that nobody has touched is spared.
    untouched: Option<Plan>,
    /// The plan that the guest has, less the interfaces that have gone since.
    reported: Plan,
    /// The taps that came and went since the last update.
    unreported: Update,
}

impl Wiring {
    /// `is_new` says that nobody has changed the namespace since it was made.
    pub(crate) fn new(is_new: bool) -> io::Result<Self> {
        let netlink = Netlink::open()?;
        clear(&netlink)?;
        let links = netlink.links()?;
        let mut wiring = Self {
            taps: Vec::new(),
            virtual_functions: Vec::new(),
            plan: Plan::default(),
            has_resolver: false,
            netlink,
            sysctls: SysctlReader::default(),
            host_ports: None,
            names: BTreeMap::new(),
            untouched: None,
            reported: Plan::default(),
            unreported: Update::default(),
        };
        if is_new {
            wiring.plan = Plan::read(&wiring.netlink, &links, &[], false)?;
            wiring.untouched = Some(wiring.plan.clone());
        }
        let carried: Vec<_> = plan::carried(&links).filter(|(link, _)| !is_moving(link)).collect();
        for (link, _) in &carried {
            if let Some(address) = link.virtual_function() {
                log::debug!("the interface {} stands for the function {address}", link.name);
                wiring.virtual_functions.push(address.to_owned());
            }
        }
        wiring.untouched = Some(wiring.follow(&links, &carried)?);
        wiring.take_update();
        Ok(wiring)
    }

    pub(crate) fn refresh(&mut self) -> io::Result<Update> {
        let mut links = self.netlink.links()?;
        let mut retries = 0;
        while let Err(error) = self.refresh_from(&links) {
            let before = mem::replace(&mut links, self.netlink.links()?);
            if before == links || retries == MAX_RETRIES {
                return Err(error);
            }
            log::debug!("the interfaces changed while they were read: {error}");
            retries += 1;
        }
        Ok(self.take_update())
    }

    fn refresh_from(&mut self, links: &[Link]) -> io::Result<()> {
        self.remove_stale_taps(links)?;
        let mut carried = Vec::new();
        for (link, mac) in plan::carried(links) {
            let is_known = self.names.contains_key(&link.index) || self.has_tap_for(link);
            let is_ready = link.is_up() && !link.has_temporary_name();
            if !is_known && !is_ready {
                continue;
            }
            if let Some(address) = link.virtual_function()
                && !self.virtual_functions.iter().any(|known| known == address)
            {
                let name = &link.name;
                return Err(unsupported(format_args!(
                    "{name}, a virtual function that came after the VM's start,"
                )));
            }
            carried.push((link, mac));
        }
        self.follow(links, &carried)?;
        Ok(())
    }

    /// Brings the taps and the plan in line with `carried`. Returns the plan without its sysctls.
    fn follow(&mut self, links: &[Link], carried: &[(&Link, [u8; 6])]) -> io::Result<Plan> {
        policy::check(&self.netlink, links)?;
        let has_resolver = resolver::is_present()?;
        if has_resolver && self.host_ports.is_none() {
            log::debug!("the namespace has Docker's DNS server");
            self.host_ports = Some(HostPorts::confine().context("set the range of local ports")?);
        }
        let bare = Plan::read(&self.netlink, links, carried, self.host_ports.is_some())?;
        if self.untouched.as_ref() != Some(&bare) {
            self.untouched = None;
        }
        let plan = match self.untouched {
            Some(_) => self.plan.clone(),
            None => bare.clone().with_sysctls(&self.sysctls.read(self.host_ports.as_ref())?),
        };
        for (link, mac) in carried {
            if link.virtual_function().is_none() {
                self.wire(link, *mac, links).context(format_args!("give {} a tap", link.name))?;
            }
        }
        self.plan = plan;
        self.names = carried.iter().map(|(link, _)| (link.index, link.name.clone())).collect();
        self.has_resolver = has_resolver;
        Ok(bare)
    }

    fn wire(&mut self, link: &Link, mac: [u8; 6], links: &[Link]) -> io::Result<()> {
        let has_resolver = self.host_ports.is_some();
        // `links` may still list a tap that has just been removed.
        if self.has_tap_for(link)
            && let Some(tap) = links.iter().find(|tap| tap::served_by(tap) == Some(link.index))
        {
            return tap::connect(&self.netlink, link, tap, has_resolver);
        }
        let name = tap::attach(&self.netlink, link, has_resolver)?;
        log::debug!("the interface {} is redirected to the tap {name}", link.name);
        let tap = Tap { name, mac, mtu: link.mtu };
        self.taps.push(tap.clone());
        self.unreported.added.push(tap);
        Ok(())
    }

    fn has_tap_for(&self, link: &Link) -> bool {
        self.taps.iter().any(|tap| tap.interface_index() == Some(link.index))
    }

    /// A guest's interface cannot follow a change of MAC, so that too takes a new tap.
    fn remove_stale_taps(&mut self, links: &[Link]) -> io::Result<()> {
        for tap in self.taps.clone() {
            let Some(index) = tap.interface_index() else { continue };
            let device = links.iter().find(|link| link.name == tap.name);
            let has_interface = plan::carried(links)
                .any(|(link, mac)| link.index == index && mac == tap.mac && !is_moving(link));
            if has_interface && device.is_some() {
                continue;
            }
            match device {
                Some(device) => tap::detach(&self.netlink, device)?,
                None => self.netlink.stop_redirecting(index)?,
            }
            log::debug!("the tap {} has lost its interface", tap.name);
            self.untouched = None;
            self.taps.retain(|other| *other != tap);
            if let Some(name) = self.names.remove(&index) {
                self.reported.forget(&name);
            }
            match self.unreported.added.iter().position(|other| *other == tap) {
                Some(position) => drop(self.unreported.added.remove(position)),
                None => self.unreported.removed.push(tap),
            }
        }
        Ok(())
    }

    fn take_update(&mut self) -> Update {
        let mut update = mem::take(&mut self.unreported);
        if self.reported != self.plan {
            let previous = mem::replace(&mut self.reported, self.plan.clone());
            update.plan = Some(self.plan.after(previous));
        }
        update
    }
}

impl Drop for Wiring {
    fn drop(&mut self) {
        if let Err(error) = detach_all(&self.netlink) {
            log::warn!("a tap stays until the namespace's next VM: {error}");
        }
    }
}

/// Undoes what a crash has left.
pub(crate) fn clear(netlink: &Netlink) -> io::Result<()> {
    if netlink.links()?.iter().any(|link| tap::served_by(link).is_some()) {
        resolver::reset_port_range()?;
        detach_all(netlink)?;
    }
    Ok(())
}

fn detach_all(netlink: &Netlink) -> io::Result<()> {
    for link in netlink.links()? {
        tap::detach(netlink, &link)?;
    }
    Ok(())
}

/// Whether Docker is in the middle of moving the link into the namespace, or out of it.
fn is_moving(link: &Link) -> bool {
    link.has_temporary_name() && !link.is_up()
}
