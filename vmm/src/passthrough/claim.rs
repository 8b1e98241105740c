//! Takes a VM's devices, as far as that is quick, so that most mistakes show before it starts.

use std::fs::File;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use turnstile_devices::vfio::{self, Address, Bar, Container, Device, Group, HostDevice};
use turnstile_init::setup;

use super::pool::{self, Loan};
use super::{DmaMap, FastStart, PciDevice, memlock, reach};
use crate::arch;
use crate::prepare::Devices;
use crate::{Error, HugePages, MIB, Transport, VmConfig};

#[derive(Debug, Default)]
pub(crate) struct Claim {
    pub(super) devices: Vec<Claimed>,
    pub(super) holdings: Holdings,
    /// The container in which the pool has mapped [`Self::ram`].
    pub(super) mapped: Option<Arc<Container>>,
    /// The files of the guest's RAM, if the pool has given any.
    pub(crate) ram: Vec<File>,
    /// The parts of the guest's RAM that an IOMMU does not translate. The guest must not use them.
    pub(crate) reserved_ram: Vec<Range<u64>>,
    pub(super) fast_start: FastStart,
    pub(super) terms: Terms,
}

/// What holds for every device of a VM's, whenever it comes.
#[derive(Clone, Debug, Default)]
pub(super) struct Terms {
    pub(super) maps_pmem: bool,
    pool: Option<PathBuf>,
    /// Why the VM can have none.
    objection: Option<&'static str>,
}

#[derive(Debug)]
pub(super) struct Claimed {
    pub(super) config: PciDevice,
    pub(super) host: HostDevice,
    pub(super) group: Arc<Group>,
    /// Open and reset already.
    pub(super) pooled: Option<Device>,
}

/// What must be let go of last, and in this order.
#[derive(Debug, Default)]
pub(super) struct Holdings {
    pub(super) groups: Vec<Arc<Group>>,
    /// The pool takes a group back when its connection closes.
    leases: Vec<UnixStream>,
}

impl Claim {
    pub(crate) fn new(
        config: &VmConfig,
        others: &Devices,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let settings = &config.passthrough;
        let terms = Terms {
            maps_pmem: settings.dma_map == Some(DmaMap::RamAndPmem),
            pool: settings.pool.clone(),
            objection: objection(config, others),
        };
        let mut claim = Self { fast_start: settings.fast_start, terms, ..Self::default() };
        if settings.devices.is_empty() {
            return Ok(claim);
        }
        let hosts = claim.terms.inspect(&settings.devices)?;
        // The pool's files cannot be sealed against a server that is not ours.
        let takes_ram = settings.fast_start.memory
            && config.huge_pages == HugePages::Transparent
            && others.shares.iter().all(|share| share.server.is_some());
        let ram_bytes = takes_ram.then_some(config.memory_bytes());

        let mut lent = Vec::new();
        for (device, host) in settings.devices.iter().zip(hosts) {
            let sibling = claim.devices.iter().find(|other| other.host.group == host.group);
            let group = match sibling {
                Some(sibling) => Arc::clone(&sibling.group),
                None => claim.take_group(ram_bytes, &host, &mut lent, warnings)?,
            };
            let pooled = lent.extract_if(.., |(address, _)| *address == host.address).next();
            let pooled = pooled.map(|(_, device)| device);
            claim.devices.push(Claimed { config: device.clone(), host, group, pooled });
        }
        for device in &claim.devices {
            let holes = reach::reserved_ram(
                device.group.container(),
                arch::ram_ranges(config.memory_bytes()),
            );
            claim
                .reserved_ram
                .extend(holes.map_err(|problem| refuse(device.host.address, problem))?);
        }
        claim.check_locked_memory(config, others)?;
        Ok(claim)
    }

    pub(crate) fn len(&self) -> usize {
        self.devices.len()
    }

    pub(crate) fn bars(&self) -> impl Iterator<Item = &Bar> {
        self.devices.iter().flat_map(|device| &device.host.bars)
    }

    /// Of those whose driver PID 1 is to load.
    pub(crate) fn modaliases(&self) -> Vec<&str> {
        let awaited = self.devices.iter().filter(|device| !device.config.timeout.is_zero());
        awaited.map(|device| device.host.modalias.as_str()).collect()
    }

    /// What PID 1 is told. The devices follow each other on the bus.
    pub(crate) fn for_pid_1(&self, first_slot: usize) -> setup::Passthrough {
        let describe =
            |(slot, it): (usize, &Claimed)| it.config.for_pid_1(slot, it.host.address.to_string());
        let devices = (first_slot..).zip(&self.devices).map(describe).collect();
        setup::Passthrough { devices, is_hidden: self.fast_start.probe }
    }

    /// Nobody in this guest will ask for the devices, so they must be there from the start.
    pub(crate) fn do_without_pid_1(&mut self) {
        self.fast_start.probe = false;
    }

    /// Each one once.
    pub(super) fn containers(&self) -> Vec<Arc<Container>> {
        let mut containers: Vec<Arc<Container>> = Vec::new();
        for container in self.holdings.groups.iter().map(|group| group.container()) {
            if !containers.iter().any(|other| Arc::ptr_eq(other, container)) {
                containers.push(Arc::clone(container));
            }
        }
        containers
    }

    pub(super) fn has_ram_mapped(&self, container: &Arc<Container>) -> bool {
        self.mapped.as_ref().is_some_and(|mapped| Arc::ptr_eq(mapped, container))
    }

    /// Whether the pool has left nothing to map.
    pub(super) fn is_all_mapped(&self) -> bool {
        !self.terms.maps_pmem && self.containers().iter().all(|it| self.has_ram_mapped(it))
    }

    /// Asks the pool for `ram_bytes` of memory too, unless it has given some.
    pub(super) fn take_group(
        &mut self,
        ram_bytes: Option<u64>,
        host: &HostDevice,
        lent: &mut Vec<(Address, Device)>,
        warnings: &mut Vec<String>,
    ) -> Result<Arc<Group>, Error> {
        let address = host.address;
        let mut warn = |why: &str| warnings.push(format!("--device {address}: {why}"));
        let ram_bytes = ram_bytes.filter(|_| self.mapped.is_none());
        let loan = self.terms.pool.as_ref().map(|pool| pool::borrow(pool, address, ram_bytes));
        let group = match loan {
            Some(Loan::Ready { lease, group, devices, ram, unused_ram_bytes }) => {
                if let Some(bytes) = ram_bytes.and(unused_ram_bytes) {
                    warn(&format!("the pool has memory only for --memory {}M", bytes / MIB));
                }
                if devices.is_empty() {
                    warn("the pool does not have it ready, so the VM starts the slow way");
                }
                if !ram.is_empty() {
                    (self.ram, self.mapped) = (ram, Some(Arc::clone(group.container())));
                }
                lent.extend(devices);
                self.holdings.leases.push(lease);
                group
            }
            Some(Loan::Taken) => return Err(refuse(address, "the pool has lent it to another VM")),
            Some(Loan::Unready { lease, why }) => {
                self.holdings.leases.extend(lease);
                let group = self
                    .open_group(host)
                    .map_err(|it| refuse(address, format!("{why}, and {it}")))?;
                warn(&format!("{why}, so the VM starts the slow way"));
                group
            }
            None => self.open_group(host).map_err(|error| refuse(address, error))?,
        };
        let group = Arc::new(group);
        self.holdings.groups.push(Arc::clone(&group));
        Ok(group)
    }

    /// A container that the pool has mapped is no place for more groups: the kernel might have to
    /// pin its pages again, through addresses that only the pool had.
    fn open_group(&self, host: &HostDevice) -> Result<Group, vfio::Error> {
        let shared = self.containers().into_iter().find(|it| !self.has_ram_mapped(it));
        Group::open(host.group, shared.as_ref())
    }

    fn check_locked_memory(&self, config: &VmConfig, others: &Devices) -> Result<(), Error> {
        let pmem = others.pmem.iter().filter(|_| self.terms.maps_pmem).map(|image| image.size());
        let pmem = pmem.sum::<u64>();
        let each = |container| {
            pmem + if self.has_ram_mapped(container) { 0 } else { config.memory_bytes() }
        };
        let needed = self.containers().iter().map(each).fold(0, u64::saturating_add);
        memlock::check(needed).map_err(|problem| Error::setting("--device", problem))
    }
}

pub(super) fn refuse(address: impl std::fmt::Display, problem: impl std::fmt::Display) -> Error {
    Error::setting("--device", format!("{address}: {problem}"))
}

fn objection(config: &VmConfig, others: &Devices) -> Option<&'static str> {
    let has_dax = others.shares.iter().any(|share| share.connection.window_len().is_some());
    if config.transport != Transport::Pci {
        Some("it needs --transport pci")
    } else if config.passthrough.dma_map.is_none() && (has_dax || !others.pmem.is_empty()) {
        Some(
            "its DMA to a DAX window or to pmem would be dropped without a word; if the guest \
             makes none, say so with --dma-map ram",
        )
    } else {
        None
    }
}

impl Terms {
    pub(super) fn inspect(&self, devices: &[PciDevice]) -> Result<Vec<HostDevice>, Error> {
        if let Some(problem) = self.objection {
            return Err(Error::setting("--device", problem));
        }
        let mut hosts: Vec<HostDevice> = Vec::new();
        for device in devices {
            let address = device.address.parse().map_err(|error| refuse(&device.address, error))?;
            let host = HostDevice::inspect(address).map_err(|error| refuse(address, error))?;
            if hosts.iter().any(|earlier| earlier.address == address) {
                return Err(refuse(address, "it is given twice"));
            } else if device.needs_reset && !host.can_reset {
                return Err(refuse(address, vfio::Error::NoReset));
            }
            crate::config::net::check_prefixes(&device.addresses)
                .map_err(|problem| refuse(address, problem))?;
            hosts.push(host);
        }
        Ok(hosts)
    }
}
