//! A VM's configuration in Firecracker's terms, and what each request makes of it.
//!
//! Nothing here touches the host. So the VM's process and the broker come to the same result, and a
//! request that fails leaves the old configuration as it was.

mod check;
mod objects;
mod requests;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
pub use objects::*;
pub use requests::*;
use serde::{Deserialize, Serialize};
use turnstile_vmm::{CpuTemplate, StaticCpuTemplate};

/// The file, and the answer to `GET /vm/config`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    pub boot_source: Option<BootSource>,
    pub machine_config: Option<Machine>,
    pub cpu_config: Option<CpuConfig>,
    #[serde(deserialize_with = "list")]
    pub drives: Vec<Drive>,
    #[serde(deserialize_with = "list")]
    pub pmem: Vec<Pmem>,
    #[serde(deserialize_with = "list")]
    pub network_interfaces: Vec<Interface>,
    pub vsock: Option<Vsock>,
    pub entropy: Option<Entropy>,
    pub balloon: Option<Balloon>,
    pub memory_hotplug: Option<MemoryHotplug>,
    pub mmds_config: Option<Mmds>,
    pub logger: Option<Logger>,
    pub metrics: Option<Metrics>,
    // The keys from here on are Turnstile's own. Clients that check an answer against Firecracker's
    // schema set this first one too, and so must not get it back.
    #[serde(skip_serializing)]
    pub serial: Option<Serial>,
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub shares: Vec<Share>,
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<Device>,
}

/// A custom CPU template. A configuration file may name another file that holds it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, try_from = "serde_json::Value")]
pub enum CpuConfig {
    File(PathBuf),
    Template(CpuTemplate),
}

impl TryFrom<serde_json::Value> for CpuConfig {
    type Error = serde_json::Error;

    fn try_from(value: serde_json::Value) -> Result<Self, Self::Error> {
        match value {
            serde_json::Value::String(path) => Ok(Self::File(path.into())),
            template => serde_json::from_value(template).map(Self::Template),
        }
    }
}

impl Config {
    pub fn machine(&self) -> Machine {
        self.machine_config.clone().unwrap_or(Machine::DEFAULT)
    }

    /// The configuration with `setting`.
    pub fn with(&self, setting: &Setting) -> Result<Self> {
        let mut new = self.clone();
        match setting.clone() {
            Setting::BootSource(it) => new.boot_source = Some(it),
            Setting::Machine(it) => {
                let cpu_template = self.machine().cpu_template;
                new.set_machine(it, Machine { cpu_template, ..Machine::DEFAULT });
            }
            Setting::MachineChange(it) => new.set_machine(it, self.machine()),
            Setting::Cpu(it) => {
                if let Some(machine) = &mut new.machine_config {
                    machine.cpu_template = None;
                }
                new.cpu_config = Some(it);
            }
            Setting::Drive(mut it) => {
                if it.socket.is_none() {
                    it.io_engine.get_or_insert(Engine::Sync);
                    it.is_read_only.get_or_insert(false);
                }
                put(&mut new.drives, it, |it| &it.drive_id);
                new.drives.sort_by_key(|it| !it.is_root_device);
            }
            Setting::Pmem(it) => put(&mut new.pmem, it, |it| &it.id),
            Setting::Interface(it) => put(&mut new.network_interfaces, it, |it| &it.iface_id),
            Setting::Share(it) => put(&mut new.shares, it, |it| &it.tag),
            Setting::Device(it) => put(&mut new.devices, it, |it| &it.id),
            Setting::Vsock(it) => new.vsock = Some(it),
            Setting::Entropy(it) => new.entropy = Some(it),
            Setting::Balloon(it) => new.balloon = Some(it),
            Setting::Memory(it) => new.memory_hotplug = Some(it),
            Setting::Mmds(mut it) => {
                ensure!(!it.network_interfaces.is_empty(), "network_interfaces is empty");
                it.ipv4_address.get_or_insert(turnstile_mmds::Settings::DEFAULT_ADDRESS);
                new.mmds_config = Some(it);
            }
            Setting::Serial(it) => new.serial = Some(it),
            Setting::Logger(it) => new.logger = Some(it),
            Setting::Metrics(it) => {
                ensure!(self.metrics.is_none(), "the metrics have a path already");
                new.metrics = Some(it);
            }
        }
        new.check()?;
        Ok(new)
    }

    /// The configuration of a running VM after `change`.
    pub fn after(&self, change: &Change) -> Result<Self> {
        let mut new = self.clone();
        match change {
            Change::Drive(change) => {
                let drive = find(&mut new.drives, &change.drive_id, |it| &it.drive_id)?;
                let is_empty = change.path_on_host.is_none() && change.rate_limiter.is_none();
                ensure!(drive.socket.is_some() || !is_empty, "it changes nothing");
                drive.path_on_host = change.path_on_host.clone().or(drive.path_on_host.take());
                RateLimiter::update(&mut drive.rate_limiter, change.rate_limiter);
            }
            Change::Pmem(change) => {
                let pmem = find(&mut new.pmem, &change.id, |it| &it.id)?;
                RateLimiter::update(&mut pmem.rate_limiter, change.rate_limiter);
            }
            Change::Interface(change) => {
                let net = find(&mut new.network_interfaces, &change.iface_id, |it| &it.iface_id)?;
                RateLimiter::update(&mut net.rx_rate_limiter, change.rx_rate_limiter);
                RateLimiter::update(&mut net.tx_rate_limiter, change.tx_rate_limiter);
            }
            Change::Remove(name) => new.remove(name)?,
            Change::BalloonSize(mib) => new.balloon_mut()?.amount_mib = *mib,
            Change::BalloonInterval(seconds) => {
                let interval = &mut new.balloon_mut()?.stats_polling_interval_s;
                ensure!(
                    (*interval == 0) == (*seconds == 0),
                    "stats_polling_interval_s cannot turn statistics on or off after the start"
                );
                *interval = *seconds;
            }
            Change::Pause
            | Change::Resume
            | Change::CtrlAltDel
            | Change::FlushMetrics
            | Change::StartHinting { .. }
            | Change::StopHinting
            | Change::MemorySize(_)
            | Change::Snapshot(_) => {}
        }
        new.check()?;
        Ok(new)
    }

    /// The configuration of a VM that is restored from `self`, in a process that has `own`.
    pub fn restored(self, own: &Self, load: &SnapshotLoad) -> Result<Self> {
        let mut machine = self.machine();
        machine.track_dirty_pages = Some(load.track_dirty_pages || load.enable_diff_snapshots);
        machine.huge_pages = load.huge_pages.unwrap_or_default().choice().or(machine.huge_pages);
        let mut new = Self {
            machine_config: Some(machine),
            logger: own.logger.clone(),
            metrics: own.metrics.clone(),
            serial: own.serial.clone(),
            ..self
        };
        for NetworkOverride { iface_id, host_dev_name } in &load.network_overrides {
            let net = find(&mut new.network_interfaces, iface_id, |it| &it.iface_id);
            net.context("network_overrides")?.host_dev_name.clone_from(host_dev_name);
        }
        if let Some(VsockOverride { uds_path }) = &load.vsock_override {
            let vsock = new.vsock.as_mut().context("vsock_override: the snapshot has no vsock")?;
            vsock.uds_path.clone_from(uds_path);
        }
        new.check()?;
        Ok(new)
    }

    /// The configuration without the log and the metrics, which are the process's and not the VM's.
    pub fn without_outputs(&self) -> Self {
        Self { logger: None, metrics: None, ..self.clone() }
    }

    /// Whether a setting has been made that a snapshot would replace.
    pub fn describes_a_machine(&self) -> bool {
        self.boot_source.is_some()
            || self.machine_config.is_some()
            || self.vsock.is_some()
            || self.entropy.is_some()
            || self.balloon.is_some()
            || self.memory_hotplug.is_some()
            || !self.device_names().is_empty()
            || !self.shares.is_empty()
            || !self.devices.is_empty()
    }

    /// The devices that can come and go, each with the ID that a new VM gives it.
    pub fn device_names(&self) -> Vec<(DeviceName, String)> {
        let mut names = Vec::new();
        for (index, drive) in self.drives.iter().enumerate() {
            names.push((DeviceName::Drive(drive.drive_id.clone()), format!("disk{index}")));
        }
        for (index, pmem) in self.pmem.iter().enumerate() {
            names.push((DeviceName::Pmem(pmem.id.clone()), format!("pmem{index}")));
        }
        for (index, net) in self.network_interfaces.iter().enumerate() {
            names.push((DeviceName::Interface(net.iface_id.clone()), format!("net{index}")));
        }
        names
    }

    pub fn drive(&self, id: &str) -> Result<&Drive> {
        self.drives.iter().find(|drive| drive.drive_id == id).with_context(|| unknown(id))
    }

    pub fn pmem(&self, id: &str) -> Result<&Pmem> {
        self.pmem.iter().find(|pmem| pmem.id == id).with_context(|| unknown(id))
    }

    pub fn interface(&self, id: &str) -> Result<&Interface> {
        self.network_interfaces.iter().find(|net| net.iface_id == id).with_context(|| unknown(id))
    }

    pub fn memory(&self) -> Result<MemoryHotplug> {
        self.memory_hotplug.context("the VM has no memory to plug")
    }

    pub fn balloon(&self) -> Result<Balloon> {
        self.balloon.context(NO_BALLOON)
    }

    /// Fails unless the VM has a balloon that takes hints.
    pub fn check_hinting(&self) -> Result<()> {
        ensure!(self.balloon()?.free_page_hinting, "the balloon has no free_page_hinting");
        Ok(())
    }

    fn balloon_mut(&mut self) -> Result<&mut Balloon> {
        self.balloon.as_mut().context(NO_BALLOON)
    }

    /// Of a static and a custom CPU template, the later one counts.
    fn set_machine(&mut self, given: Machine, rest: Machine) {
        if given.cpu_template.is_some() {
            self.cpu_config = None;
        }
        let mut machine = given.or(rest);
        machine.cpu_template.take_if(|template| *template == StaticCpuTemplate::None);
        self.machine_config = Some(machine);
    }

    fn remove(&mut self, name: &DeviceName) -> Result<()> {
        let is_root = match name {
            DeviceName::Drive(id) => take(&mut self.drives, id, |it| &it.drive_id)?.is_root_device,
            DeviceName::Pmem(id) => take(&mut self.pmem, id, |it| &it.id)?.root_device,
            DeviceName::Interface(id) => {
                take(&mut self.network_interfaces, id, |it| &it.iface_id)?;
                if let Some(mmds) = &mut self.mmds_config {
                    mmds.network_interfaces.retain(|other| other != id);
                }
                false
            }
        };
        ensure!(!is_root, "{name} is the root device, and stays");
        Ok(())
    }
}

const NO_BALLOON: &str = "the VM has no balloon";

/// Puts `item` in the place of the one with its ID, or else at the end.
fn put<T>(list: &mut Vec<T>, item: T, id: fn(&T) -> &String) {
    match list.iter().position(|it| id(it) == id(&item)) {
        Some(index) => list[index] = item,
        None => list.push(item),
    }
}

fn find<'a, T>(list: &'a mut [T], wanted: &str, id: fn(&T) -> &String) -> Result<&'a mut T> {
    list.iter_mut().find(|it| id(it) == wanted).with_context(|| unknown(wanted))
}

fn take<T>(list: &mut Vec<T>, wanted: &str, id: fn(&T) -> &String) -> Result<T> {
    let index = list.iter().position(|it| id(it) == wanted).with_context(|| unknown(wanted))?;
    Ok(list.remove(index))
}

fn unknown(id: &str) -> String {
    format!("the VM has no such device: {id}")
}
