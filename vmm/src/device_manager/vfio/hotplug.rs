//! Takes and opens a function for a guest that is running.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use turnstile_devices::GuestRam;
use turnstile_devices::vfio::{Counters, Function, Group, HostDevice};
use turnstile_sys as sys;

use super::dma::DmaRegions;
use super::function::{ClaimedFunction, function_config, tell_kvm_of_group};
use super::memlock;
use super::pool::LentDevice;
use super::resources::{GroupLeases, VfioPolicy, VfioResources, refuse};
use crate::config::PciDevice;
use crate::device_manager::context::VmContext;
use crate::error::{Context, Error};
use crate::kvm::KnownFile;
use crate::memory::{Collapser, WindowRequest, Windows};
use crate::meter::PassthroughProbe;

pub(crate) struct VfioHotplug {
    policy: VfioPolicy,
    dma: DmaRegions,
    needs_collapsing: bool,
    /// The groups that are attached, by number.
    groups: BTreeMap<u32, Weak<AttachedGroup>>,
    /// The functions that are open, by address. A function's counters last as long as it does.
    open: BTreeMap<String, Weak<Counters>>,
}

/// An IOMMU group that reaches the guest's memory. It must be dropped after its functions.
struct AttachedGroup {
    /// The functions that the pool has opened, and that are yet to be added.
    lent: Mutex<Vec<LentDevice>>,
    group: Arc<Group>,
    _known_to_kvm: Option<KnownFile>,
    _leases: GroupLeases,
}

/// What must be dropped after a function, and in this order.
pub(crate) struct FunctionLease {
    _known_to_kvm: Option<KnownFile>,
    _group: Arc<AttachedGroup>,
}

/// A function that is open, and not yet on the bus.
pub(crate) struct OpenFunction {
    pub(crate) function: Function,
    pub(crate) probe: PassthroughProbe,
    /// `None` if the guest is to load no driver.
    pub(crate) modalias: Option<String>,
    pub(crate) lease: FunctionLease,
}

impl VfioHotplug {
    pub(crate) fn new(
        resources: &VfioResources,
        ram: GuestRam,
        windows: &Windows,
        needs_collapsing: bool,
    ) -> Self {
        let policy = resources.policy.clone();
        let mut pmem = Vec::new();
        for (request, window) in windows.iter() {
            if let WindowRequest::Pmem { read_only, .. } = request
                && policy.maps_pmem
            {
                pmem.push((Arc::clone(window), *read_only));
            }
        }
        let dma = DmaRegions { ram, pmem };
        Self { policy, dma, needs_collapsing, groups: BTreeMap::new(), open: BTreeMap::new() }
    }

    pub(crate) fn dma_regions(&self) -> &DmaRegions {
        &self.dma
    }

    pub(crate) fn open(
        &mut self,
        config: &PciDevice,
        vm: &VmContext,
    ) -> Result<OpenFunction, Error> {
        let host = self.policy.inspect(config)?;
        let address = host.address;
        if self.open.get(&address.to_string()).is_some_and(|it| it.strong_count() > 0) {
            return Err(refuse(address, "the VM has it already"));
        }
        let mapped = self.groups.get(&host.group).and_then(Weak::upgrade);
        let attached = match &mapped {
            Some(attached) => Arc::clone(attached),
            None => self.take_group(&host, vm)?,
        };
        let group = Arc::clone(&attached.group);
        let claimed = ClaimedFunction::new(
            config.clone(),
            host.clone(),
            group,
            &mut sys::lock(&attached.lent),
        );
        let claimed = claimed.map_err(|error| refuse(address, error))?;
        let lease =
            FunctionLease { _known_to_kvm: claimed.tell_kvm(vm)?, _group: Arc::clone(&attached) };
        let counters = Arc::new(Counters::new(address, vm.threads.clone()));
        self.open.insert(address.to_string(), Arc::downgrade(&counters));
        // The guest places the BARs of a function that comes late, and has no route for its INTx.
        let bars = host.bars.iter().map(|bar| (*bar, 0)).collect();
        let function_config =
            function_config(vm, 0, bars, Arc::new(OnceLock::from(true)), &counters);
        let probe = PassthroughProbe { pooled: claimed.is_pooled, counters };
        let modalias = claimed.modalias().map(String::from);
        let function = claimed.open(function_config)?;
        // iommufd knows what it can map only once a device is open. The guest cannot see it yet.
        if mapped.is_none() {
            self.map_memory(&attached.group, &host, vm)?;
            self.groups.insert(host.group, Arc::downgrade(&attached));
        }
        Ok(OpenFunction { function, probe, modalias, lease })
    }

    fn take_group(&self, host: &HostDevice, vm: &VmContext) -> Result<Arc<AttachedGroup>, Error> {
        let mut resources =
            VfioResources { policy: self.policy.clone(), ..VfioResources::default() };
        let mut lent = Vec::new();
        let mut warnings = Vec::new();
        let group = resources.take_group(None, host, &mut lent, &mut warnings)?;
        for warning in warnings {
            log::debug!("{warning}");
        }
        Ok(Arc::new(AttachedGroup {
            lent: Mutex::new(lent),
            _known_to_kvm: tell_kvm_of_group(&group, vm)?,
            group,
            _leases: resources.leases,
        }))
    }

    fn map_memory(&self, group: &Group, host: &HostDevice, vm: &VmContext) -> Result<(), Error> {
        let container = group.container();
        memlock::check(self.dma.bytes(), container.interface())
            .map_err(|problem| refuse(host.address, problem))?;
        self.dma.check_all_ram(container).map_err(|problem| refuse(host.address, problem))?;
        let collapser =
            if self.needs_collapsing { Some(Collapser::new(self.dma.ram.clone())) } else { None };
        self.dma
            .populate(&vm.threads, collapser)
            .and_then(|()| container.map_ram(&self.dma.ram))
            .and_then(|()| self.dma.map_pmem(container))
            .context("map the guest's memory for DMA")?;
        Ok(())
    }
}
