//! Takes a VM's functions, as far as that is quick, so that most mistakes show before it starts.

use std::fmt::Display;
use std::fs::File;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use log::debug;
use turnstile_devices::vfio::{self, Container, Group, HostDevice, Interface};
use turnstile_init::setup;

use super::function::ClaimedFunction;
use super::pool::{self, LentDevice, PoolAnswer};
use super::{dma, memlock};
use crate::config::{DmaMap, FastStart, PciDevice, Transport, VmConfig};
use crate::error::Error;
use crate::memory::{Backing, HugePages, WindowRequest, Windows};
use crate::{MIB, arch};

/// Every IOMMU translates the addresses below this, which are those of 36 bits.
const MIN_IOMMU_END: u64 = 1 << 36;

/// What a VM holds of VFIO before it starts.
#[derive(Debug, Default)]
pub(crate) struct VfioResources {
    pub(super) functions: Vec<ClaimedFunction>,
    pub(super) leases: GroupLeases,
    /// The container in which the pool has mapped [`Self::pool_ram`].
    pub(super) pool_container: Option<Arc<Container>>,
    /// The files of the guest's RAM, if the pool has given any.
    pub(crate) pool_ram: Vec<File>,
    /// The parts of the guest's RAM that an IOMMU does not translate. The guest must not use them.
    pub(crate) reserved_ram: Vec<Range<u64>>,
    pub(crate) fast_start: FastStart,
    pub(super) policy: VfioPolicy,
}

/// What holds for every function of a VM's, whenever it comes.
#[derive(Clone, Debug, Default)]
pub(super) struct VfioPolicy {
    pub(super) maps_pmem: bool,
    pool: Option<PathBuf>,
    /// Why the VM can have no function at all.
    refusal: Option<String>,
}

/// What must be dropped last, and in this order.
#[derive(Debug, Default)]
pub(super) struct GroupLeases {
    pub(super) groups: Vec<Arc<Group>>,
    /// The pool takes a group back when its connection closes.
    pool_connections: Vec<UnixStream>,
}

impl VfioResources {
    /// `windows` are those that the VM's virtio devices ask for. `discarder` is the flag of a
    /// device that gives RAM back to the host, if the VM has one.
    pub(crate) fn claim(
        config: &VmConfig,
        backing: Backing,
        windows: &[WindowRequest],
        discarder: Option<&str>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let fast_start = config.passthrough.fast_start;
        let policy = VfioPolicy::new(config, !windows.is_empty(), discarder);
        let mut hosts: Vec<HostDevice> = Vec::new();
        for device in &config.passthrough.devices {
            let host = policy.inspect(device)?;
            if hosts.iter().any(|earlier| earlier.address == host.address) {
                return Err(refuse(host.address, "it is given twice"));
            }
            hosts.push(host);
        }
        let mut resources = Self { fast_start, policy, ..Self::default() };
        if hosts.is_empty() {
            return Ok(resources);
        }

        let memory_bytes = config.memory_bytes();
        // The pool's files cannot be sealed against a server that is not ours.
        let takes_ram =
            fast_start.memory && backing.pages == HugePages::Transparent && !backing.sealed;
        let ram_bytes = if takes_ram { Some(memory_bytes) } else { None };
        let may_exceed_iommu = arch::ram_ranges(memory_bytes).any(|it| it.end > MIN_IOMMU_END);
        let mut lent = Vec::new();
        for (device, host) in config.passthrough.devices.iter().zip(hosts) {
            let sibling = resources.functions.iter().find(|other| other.host.group == host.group);
            let group = match sibling {
                Some(sibling) => Arc::clone(&sibling.group),
                None => resources.take_group(ram_bytes, &host, &mut lent, warnings)?,
            };
            let address = host.address;
            let is_iommufd = group.container().interface() == Interface::Iommufd;
            let mut function = ClaimedFunction::new(device.clone(), host, group, &mut lent);
            // iommufd tells the IOMMU's width only once a device is open. That wait is short beside
            // the zeroing of so much memory, which should not begin if it cannot be mapped.
            if is_iommufd && may_exceed_iommu {
                function = function.and_then(ClaimedFunction::open_early);
            }
            resources.functions.push(function.map_err(|error| refuse(address, error))?);
        }
        for function in &resources.functions {
            let holes =
                dma::reserved_ram(function.group.container(), arch::ram_ranges(memory_bytes))
                    .map_err(|problem| refuse(function.host.address, problem))?;
            resources.reserved_ram.extend(holes);
        }
        resources.check_locked_memory(memory_bytes, windows)?;
        Ok(resources)
    }

    /// The size of each BAR that lies above the guest's RAM.
    pub(crate) fn large_bar_sizes(&self) -> Vec<u64> {
        let bars = self.functions.iter().flat_map(|function| &function.host.bars);
        bars.filter(|bar| Windows::holds(bar)).map(|bar| bar.size).collect()
    }

    /// The modalias of each function whose driver PID 1 is to load.
    pub(crate) fn modaliases(&self) -> Vec<&str> {
        self.functions.iter().filter_map(ClaimedFunction::modalias).collect()
    }

    /// What PID 1 is told. The functions follow each other on the bus.
    pub(crate) fn for_pid_1(&self, first_slot: usize) -> setup::Passthrough {
        let mut devices = Vec::new();
        for (slot, function) in (first_slot..).zip(&self.functions) {
            devices.push(function.config.for_pid_1(slot, function.host.address.to_string()));
        }
        setup::Passthrough { devices, is_hidden: self.fast_start.probe }
    }

    /// The containers of the VM's groups, each one once.
    pub(super) fn containers(&self) -> Vec<Arc<Container>> {
        let mut containers: Vec<Arc<Container>> = Vec::new();
        for container in self.leases.groups.iter().map(|group| group.container()) {
            if !containers.iter().any(|other| Arc::ptr_eq(other, container)) {
                containers.push(Arc::clone(container));
            }
        }
        containers
    }

    pub(super) fn has_ram_mapped(&self, container: &Arc<Container>) -> bool {
        self.pool_container.as_ref().is_some_and(|mapped| Arc::ptr_eq(mapped, container))
    }

    /// Whether the pool has left nothing to map.
    pub(super) fn is_all_mapped(&self) -> bool {
        !self.policy.maps_pmem && self.containers().iter().all(|it| self.has_ram_mapped(it))
    }

    /// Takes the IOMMU group of `host`, and adds the functions that the pool has opened to `lent`.
    /// The pool is also asked for `ram_bytes` of memory, unless it has given some.
    pub(super) fn take_group(
        &mut self,
        ram_bytes: Option<u64>,
        host: &HostDevice,
        lent: &mut Vec<LentDevice>,
        warnings: &mut Vec<String>,
    ) -> Result<Arc<Group>, Error> {
        let address = host.address;
        let mut warn = |why: &str| warnings.push(format!("--device {address}: {why}"));
        let ram_bytes = if self.pool_container.is_none() { ram_bytes } else { None };
        let answer = self.policy.pool.as_ref().map(|pool| pool::borrow(pool, address, ram_bytes));
        let group = match answer {
            Some(PoolAnswer::Lent { lease, group, devices, ram, unused_ram_bytes }) => {
                debug!(
                    "the pool lends IOMMU group {}, with {} files of RAM",
                    host.group,
                    ram.len()
                );
                if let Some(bytes) = unused_ram_bytes
                    && ram_bytes.is_some()
                {
                    warn(&format!("the pool has memory only for --memory {}M", bytes / MIB));
                }
                if !devices.iter().any(|device| device.was_ready) {
                    warn("the pool does not have it ready, so the VM starts the slow way");
                }
                if !ram.is_empty() {
                    self.pool_ram = ram;
                    self.pool_container = Some(Arc::clone(group.container()));
                }
                lent.extend(devices);
                self.leases.pool_connections.push(lease);
                group
            }
            Some(PoolAnswer::Taken) => {
                return Err(refuse(address, "the pool has lent it to another VM"));
            }
            Some(PoolAnswer::Unready { lease, why }) => {
                self.leases.pool_connections.extend(lease);
                let group = self
                    .open_group(host)
                    .map_err(|error| refuse(address, format!("{why}, and {error}")))?;
                warn(&format!("{why}, so the VM starts the slow way"));
                group
            }
            None => self.open_group(host).map_err(|error| refuse(address, error))?,
        };
        let group = Arc::new(group);
        self.leases.groups.push(Arc::clone(&group));
        Ok(group)
    }

    /// A container that the pool has mapped is no place for more groups: the kernel might have to
    /// pin its pages again, through an address space that has gone.
    fn open_group(&self, host: &HostDevice) -> Result<Group, vfio::Error> {
        debug!("opening IOMMU group {} for {}", host.group, host.address);
        let shared = self.containers().into_iter().find(|it| !self.has_ram_mapped(it));
        Group::open(host, shared.as_ref())
    }

    /// Each container pins what it maps, and counts it again.
    fn check_locked_memory(
        &self,
        memory_bytes: u64,
        windows: &[WindowRequest],
    ) -> Result<(), Error> {
        let mut pmem_bytes: u64 = 0;
        for window in windows {
            if let WindowRequest::Pmem { len, .. } = window
                && self.policy.maps_pmem
            {
                pmem_bytes = pmem_bytes.saturating_add(*len);
            }
        }
        for interface in [Interface::Iommufd, Interface::Type1] {
            let mut needed: u64 = 0;
            for container in self.containers().iter().filter(|it| it.interface() == interface) {
                if !self.has_ram_mapped(container) {
                    needed = needed.saturating_add(memory_bytes);
                }
                needed = needed.saturating_add(pmem_bytes);
            }
            memlock::check(needed, interface)
                .map_err(|problem| Error::setting("--device", problem))?;
        }
        Ok(())
    }
}

impl VfioPolicy {
    fn new(config: &VmConfig, has_windows: bool, discarder: Option<&str>) -> Self {
        let dma_map = config.passthrough.dma_map;
        let refusal = if config.transport != Transport::Pci {
            Some("it needs --transport pci".into())
        } else if let Some(setting) = discarder {
            Some(format!(
                "its DMA would go on reaching the pages that {setting} gives back to the host"
            ))
        } else if dma_map.is_none() && has_windows {
            Some(
                "its DMA to a DAX window or to pmem would be dropped without a word; if the guest \
                 makes none, say so with --dma-map ram"
                    .into(),
            )
        } else {
            None
        };
        let maps_pmem = dma_map == Some(DmaMap::RamAndPmem);
        Self { maps_pmem, pool: config.passthrough.pool.clone(), refusal }
    }

    /// Looks the function up in sysfs, and refuses it if the VM cannot have it.
    pub(super) fn inspect(&self, device: &PciDevice) -> Result<HostDevice, Error> {
        if let Some(problem) = &self.refusal {
            return Err(Error::setting("--device", problem));
        }
        let address = device.address.parse().map_err(|error| refuse(&device.address, error))?;
        let host = HostDevice::inspect(address).map_err(|error| refuse(address, error))?;
        if device.needs_reset && !host.can_reset {
            return Err(refuse(address, vfio::Error::NoReset));
        }
        device.ip.check().map_err(|problem| refuse(address, problem))?;
        Ok(host)
    }
}

pub(super) fn refuse(address: impl Display, problem: impl Display) -> Error {
    Error::setting("--device", format!("{address}: {problem}"))
}
