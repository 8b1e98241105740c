//! Adds devices to the PCI bus of a running guest, and takes them away.
//!
//! The agent has the guest's kernel look for them and let go of them, so there is no hot-plug
//! controller for every guest to find while it boots.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use turnstile_devices::GuestRam;
use turnstile_devices::pci::{self, PciRoot};
use turnstile_devices::virtio::PciTransport;
use turnstile_devices::virtio::block::Block;
use turnstile_init::protocol::Chore;
use turnstile_init::setup;
use turnstile_initramfs::Modules;
use turnstile_sys::threads::Threads;
use vm_memory::GuestAddress;

use crate::agent::Agent;
use crate::config::disk::OpenDisk;
use crate::end::EndLatch;
use crate::error::{Context, Error};
use crate::kvm::KvmVm;
use crate::meter::Meter;
use crate::passthrough::{Late, Opened, Tenure};
use crate::{Disk, PciDevice};

/// virtio-blk's.
const DISK_MODALIAS: &str = "virtio:d00000002v00001AF4";
/// For the guest's driver, which has no hardware to wait for.
const DISK_TIMEOUT: Duration = Duration::from_mins(1);

/// All that it takes. It goes when the VM ends, after the machine.
pub(crate) struct Bay {
    /// First, since the devices must close before their groups do.
    pub(crate) root: Arc<PciRoot>,
    /// By ID.
    pub(crate) occupants: BTreeMap<String, Occupant>,
    pub(crate) late: Late,
    pub(crate) drivers: Drivers,
    pub(crate) vm: Arc<KvmVm>,
    pub(crate) ram: GuestRam,
    pub(crate) cpus: u8,
    pub(crate) threads: Threads,
    pub(crate) meter: Arc<Meter>,
    pub(crate) ending: Arc<EndLatch>,
}

pub(crate) enum Occupant {
    /// It was there from the start, and stays.
    Fixed {
        slot: usize,
    },
    Added {
        slot: usize,
        _tenure: Option<Arc<Tenure>>,
    },
}

/// The kernel's modules, and which of them the guest has been sent.
pub(crate) struct Drivers {
    modules: Option<Modules>,
    sent: BTreeSet<String>,
}

impl Bay {
    pub(crate) fn add_disk(
        &mut self,
        disk: &Disk,
        file: Option<File>,
        agent: &Agent,
    ) -> Result<String, Error> {
        let index = self.free_index("disk");
        let OpenDisk { image, options } = disk.open("--disk", index, self.cpus, file)?;
        let id = options.name.clone();
        let device = Box::new(Block::new(image, options, self.threads.clone()));
        // The guest places the BAR.
        let mut function =
            PciTransport::new(device, self.ram.clone(), Arc::clone(&self.vm) as _, GuestAddress(0))
                .context("create a device")?;
        function.on_start_failure(self.ending.on_start_failure(&id));
        let probe = function.counters();
        let slot = self.insert(&id, function, None)?;
        let (addresses, gateways) = Default::default();
        let name = disk.path().display().to_string();
        let device = setup::Device { slot, name, addresses, gateways, timeout: DISK_TIMEOUT };
        self.announce(&id, device, Some(DISK_MODALIAS), agent)?;
        self.meter.add_device(&id, probe);
        Ok(id)
    }

    pub(crate) fn add_device(
        &mut self,
        device: &PciDevice,
        agent: &Agent,
    ) -> Result<String, Error> {
        let id = format!("vfio{}", self.free_index("vfio"));
        let Opened { function, probe, modalias, tenure } =
            self.late.open(device, &self.vm, &self.threads, &self.ending)?;
        let slot = self.insert(&id, function, Some(tenure))?;
        let device = device.for_pid_1(slot, probe.counters.address().to_string());
        self.announce(&id, device, modalias.as_deref(), agent)?;
        self.meter.add_device(&id, probe);
        Ok(id)
    }

    pub(crate) fn disks_of(&self, id: &str, agent: &Agent) -> Result<Vec<PathBuf>, Error> {
        let (Occupant::Fixed { slot } | Occupant::Added { slot, .. }) = self.find(id)?;
        agent.have_done(&Chore::ListDisks { slot: *slot })
    }

    pub(crate) fn remove(&mut self, id: &str, agent: &Agent) -> Result<(), Error> {
        let &Occupant::Added { slot, .. } = self.find(id)? else {
            return Err(Error::setting("ID", format!("{id} was there from the start, and stays")));
        };
        agent.have_done(&Chore::Remove { slot })?;
        self.pull(id, slot);
        Ok(())
    }

    fn find(&self, id: &str) -> Result<&Occupant, Error> {
        let unknown = || Error::setting("ID", format!("the VM has no device {id}"));
        self.occupants.get(id).ok_or_else(unknown)
    }

    /// IDs are used again, so that the accounts of threads do not grow without end.
    fn free_index(&self, kind: &str) -> usize {
        (0..).take_while(|index| self.occupants.contains_key(&format!("{kind}{index}"))).count()
    }

    fn insert(
        &mut self,
        id: &str,
        function: impl pci::PciDevice + 'static,
        tenure: Option<Arc<Tenure>>,
    ) -> Result<usize, Error> {
        let slot = self.root.insert(function).map_err(io::Error::other).context("add a device")?;
        self.occupants.insert(id.into(), Occupant::Added { slot, _tenure: tenure });
        Ok(slot)
    }

    /// A device that the guest cannot use is taken away again.
    fn announce(
        &mut self,
        id: &str,
        device: setup::Device,
        modalias: Option<&str>,
        agent: &Agent,
    ) -> Result<(), Error> {
        let slot = device.slot;
        let outcome = self
            .drivers
            .send(modalias, |modules| agent.have_done(&Chore::Add { device, modules }).map(drop));
        if outcome.is_err() {
            let _ = agent.have_done(&Chore::Remove { slot });
            self.pull(id, slot);
        }
        outcome
    }

    fn pull(&mut self, id: &str, slot: usize) {
        self.meter.remove_device(id);
        self.root.remove(slot);
        self.occupants.remove(id);
    }
}

impl Drivers {
    pub(crate) fn new(modules: Option<Modules>) -> Self {
        Self { modules, sent: BTreeSet::new() }
    }

    fn send(
        &mut self,
        modalias: Option<&str>,
        deliver: impl FnOnce(Vec<Vec<u8>>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let wanted = self.modules.as_ref().zip(modalias);
        let read = wanted.map(|(modules, modalias)| modules.read_drivers(modalias, &self.sent));
        let read = read.transpose().map_err(|error| Error::setting("--kernel", error))?;
        let (names, images): (Vec<_>, _) = read.into_iter().flatten().unzip();
        deliver(images).map(|()| self.sent.extend(names))
    }
}
