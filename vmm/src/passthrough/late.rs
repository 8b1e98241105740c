//! Takes and opens a device for a guest that is running.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use turnstile_devices::vfio::{Address, Counters, Device, Function, Group, HostDevice};
use turnstile_sys as sys;
use turnstile_sys::threads::Threads;

use super::claim::{Claimed, Holdings, Terms, refuse};
use super::reach::Reach;
use super::{Claim, PciDevice, attach, memlock};
use crate::end::EndLatch;
use crate::error::{Context, Error};
use crate::kvm::{KnownGroup, KvmVm};
use crate::memory::Collapser;
use crate::meter::PassthroughProbe;

pub(crate) struct Late {
    terms: Terms,
    reach: Reach,
    needs_collapsing: bool,
    /// By the group's number.
    tenures: BTreeMap<u32, Weak<Tenure>>,
    /// By address. A device's counters last as long as it does.
    open: BTreeMap<String, Weak<Counters>>,
}

/// An IOMMU group that reaches the guest's memory. To be dropped after its devices.
pub(crate) struct Tenure {
    /// Those that the pool has opened, and that are yet to be added.
    lent: Mutex<Vec<(Address, Device)>>,
    group: Arc<Group>,
    _known_to_kvm: KnownGroup,
    _holdings: Holdings,
}

/// A device that is open, and not yet on the bus.
pub(crate) struct Opened {
    pub(crate) function: Function,
    pub(crate) probe: PassthroughProbe,
    /// Unless the guest is to load no driver.
    pub(crate) modalias: Option<String>,
    pub(crate) tenure: Arc<Tenure>,
}

impl Late {
    pub(super) fn new(terms: Terms, reach: Reach, needs_collapsing: bool) -> Self {
        Self { terms, reach, needs_collapsing, tenures: BTreeMap::new(), open: BTreeMap::new() }
    }

    pub(crate) fn open(
        &mut self,
        config: &PciDevice,
        vm: &Arc<KvmVm>,
        threads: &Threads,
        ending: &Arc<EndLatch>,
    ) -> Result<Opened, Error> {
        let host = self.terms.inspect(std::slice::from_ref(config))?.remove(0);
        let address = host.address;
        if self.open.get(&address.to_string()).is_some_and(|it| it.strong_count() > 0) {
            return Err(refuse(address, "the VM has it already"));
        }
        let tenure = match self.tenures.get(&host.group).and_then(Weak::upgrade) {
            Some(tenure) => tenure,
            None => self.take_group(&host, vm, threads)?,
        };
        let pooled = sys::lock(&tenure.lent).extract_if(.., |(it, _)| *it == address).next();
        let counters = Arc::new(Counters::new(address, threads.clone()));
        self.open.insert(address.to_string(), Arc::downgrade(&counters));
        // The guest places the BARs of a device that comes late, and has no route for its INTx.
        let bars = host.bars.iter().map(|bar| (*bar, 0)).collect();
        let wiring = attach::wiring(vm, ending, 0, bars, Arc::new(OnceLock::from(true)), &counters);
        let probe = PassthroughProbe { pooled: pooled.is_some(), counters };
        let modalias = Some(host.modalias.clone()).filter(|_| !config.timeout.is_zero());
        let (group, pooled) = (Arc::clone(&tenure.group), pooled.map(|(_, device)| device));
        let function =
            attach::open(Claimed { config: config.clone(), host, group, pooled }, wiring);
        let function = function.map_err(|error| io::Error::other(format!("{address}: {error}")));
        Ok(Opened { function: function.context("pass a device through")?, probe, modalias, tenure })
    }

    fn take_group(
        &mut self,
        host: &HostDevice,
        vm: &Arc<KvmVm>,
        threads: &Threads,
    ) -> Result<Arc<Tenure>, Error> {
        memlock::check(self.reach.bytes()).map_err(|problem| refuse(host.address, problem))?;
        let (mut claim, mut lent) =
            (Claim { terms: self.terms.clone(), ..Claim::default() }, Vec::new());
        // The statistics say whether the pool has helped.
        let group = claim.take_group(None, host, &mut lent, &mut Vec::new())?;
        let tenure = Arc::new(Tenure {
            lent: Mutex::new(lent),
            _known_to_kvm: KnownGroup::new(vm, &group).context("tell KVM of an IOMMU group")?,
            group,
            _holdings: claim.holdings,
        });
        let (reach, container) = (&self.reach, tenure.group.container());
        reach.check_all_ram(container).map_err(|problem| refuse(host.address, problem))?;
        reach
            .populate(threads, self.needs_collapsing.then(|| Collapser::new(reach.ram.clone())))
            .and_then(|()| container.map_ram(&reach.ram))
            .and_then(|()| reach.map_pmem(container))
            .context("map the guest's memory for DMA")?;
        self.tenures.insert(host.group, Arc::downgrade(&tenure));
        Ok(tenure)
    }
}
