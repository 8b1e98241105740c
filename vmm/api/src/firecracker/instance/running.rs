//! Changes a VM that has started. This process is in its sandbox by now, and the broker opens the
//! files that requests name.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use turnstile_vmm::{Pluggable, SaveParts, Transport, Vm};

use crate::firecracker::broker::BrokerLink;
use crate::firecracker::config::*;
use crate::firecracker::errors::advise;
use crate::firecracker::translate::MIB;

pub(super) const HAS_STARTED: &str = "the VM has started already";

pub(super) struct Running {
    pub(super) vm: Arc<Vm>,
    /// The library's ID for each device that can come and go.
    pub(super) device_ids: BTreeMap<DeviceName, String>,
    pub(super) is_paused: bool,
    /// Whether a snapshot has left the images to a VM that may be restored from it.
    are_images_unlocked: bool,
    transport: Transport,
}

/// Where one snapshot goes.
struct Parts<'a> {
    /// What each device's ID will be after a restore, by its present one.
    restored_ids: BTreeMap<&'a str, String>,
    broker: &'a BrokerLink,
}

impl Running {
    /// Gives the devices of `vm`, which is paused, their rate limits.
    pub(super) fn new(vm: Arc<Vm>, config: &Config, transport: Transport) -> Result<Self> {
        let device_ids = config.device_names().into_iter().collect();
        let running =
            Self { vm, device_ids, is_paused: true, are_images_unlocked: false, transport };
        for name in running.device_ids.keys() {
            running.apply_limits(config, name)?;
        }
        if let Some(entropy) = &config.entropy {
            running.limit("rng", entropy.rate_limiter)?;
        }
        if let Some(serial) = &config.serial {
            running
                .limit("serial", Some(RateLimiter { bandwidth: serial.rate_limiter, ops: None }))?;
        }
        Ok(running)
    }

    /// Lets the guest run for the first time.
    pub(super) fn start(&mut self) {
        // This fails only if the guest has ended already, which the caller learns from the VM.
        let _ = self.vm.resume();
        self.is_paused = false;
    }

    /// Adds the device of `setting`, and returns the configuration with it.
    pub(super) fn add(
        &mut self,
        config: &Config,
        setting: &Setting,
        broker: &BrokerLink,
    ) -> Result<Config> {
        let (device, is_root) = match setting {
            Setting::Drive(drive) => (Pluggable::Disk(drive.translate()), drive.is_root_device),
            Setting::Pmem(pmem) => (Pluggable::Pmem(pmem.translate()), pmem.root_device),
            Setting::Interface(interface) => (Pluggable::Net(interface.translate()?), false),
            _ => bail!(HAS_STARTED),
        };
        let name = setting.device_name().context(HAS_STARTED)?;
        self.check_pci()?;
        ensure!(!self.device_ids.contains_key(&name), "the VM has {name} already");
        ensure!(!is_root, "a root device cannot be added to a guest that runs");
        let config = config.with(setting)?;
        let file = broker.open().with_context(|| format!("cannot open {name}"))?;
        self.device_ids.insert(name.clone(), self.vm.plug(&device, file)?);
        self.apply_limits(&config, &name)?;
        Ok(config)
    }

    /// Makes `change`, and returns the configuration after it.
    pub(super) fn change(
        &mut self,
        config: &Config,
        change: &Change,
        broker: &BrokerLink,
    ) -> Result<Config> {
        if let Change::Remove(_) = change {
            self.check_pci()?;
        }
        let config = config.after(change)?;
        let vm = &self.vm;
        match change {
            Change::Pause => {
                vm.pause()?;
                self.is_paused = true;
            }
            Change::Resume => self.resume()?,
            Change::CtrlAltDel => vm.press_ctrl_alt_del(),
            Change::Drive(change) => self.change_drive(&config, change, broker)?,
            Change::Pmem(PmemChange { id, rate_limiter }) => {
                if rate_limiter.is_some() {
                    self.apply_limits(&config, &DeviceName::Pmem(id.clone()))?;
                }
            }
            Change::Interface(change) => {
                self.apply_limits(&config, &DeviceName::Interface(change.iface_id.clone()))?;
            }
            Change::Remove(name) => {
                vm.unplug(self.id_of(name)?)?;
                self.device_ids.remove(name);
            }
            Change::BalloonSize(mib) => {
                ensure!(
                    vm.balloon_status()?.is_active,
                    "the guest has no driver for the balloon yet"
                );
                vm.set_balloon_target(u64::from(*mib) * MIB)?;
            }
            Change::BalloonInterval(0) | Change::FlushMetrics => {}
            Change::BalloonInterval(seconds) => {
                vm.set_balloon_statistics_interval(Duration::from_secs((*seconds).into()))?;
            }
            Change::StartHinting { acknowledge_on_stop } => {
                config.check_hinting()?;
                vm.start_free_page_hinting(*acknowledge_on_stop)?;
            }
            Change::StopHinting => {
                config.check_hinting()?;
                vm.stop_free_page_hinting()?;
            }
            Change::MemorySize(mib) => {
                let MemoryHotplug { total_size_mib, block_size_mib, .. } = config.memory()?;
                ensure!(
                    *mib <= total_size_mib && mib.is_multiple_of(block_size_mib),
                    "requested_size_mib must be a multiple of {block_size_mib}, up to {total_size_mib}"
                );
                ensure!(
                    vm.memory_status()?.is_active,
                    "the guest has no driver for that memory yet"
                );
                vm.request_memory(mib * MIB)?;
            }
            Change::Snapshot(create) => self.snapshot(&config, create.snapshot_type, broker)?,
        }
        Ok(config)
    }

    fn change_drive(
        &self,
        config: &Config,
        change: &DriveChange,
        broker: &BrokerLink,
    ) -> Result<()> {
        let name = DeviceName::Drive(change.drive_id.clone());
        let id = self.id_of(&name)?;
        if config.drive(&change.drive_id)?.socket.is_some() {
            self.vm.reread_disk(id)?;
        }
        if let Some(path) = &change.path_on_host {
            self.vm.change_image(id, path, || broker.open())?;
        }
        if change.rate_limiter.is_some() {
            self.apply_limits(config, &name)?;
        }
        Ok(())
    }

    fn snapshot(&mut self, config: &Config, kind: SnapshotType, broker: &BrokerLink) -> Result<()> {
        ensure!(self.is_paused, "a snapshot needs a paused VM; PATCH /vm first");
        self.lock_images()?;
        let mut parts = Parts { restored_ids: BTreeMap::new(), broker };
        for (name, restored_id) in config.device_names() {
            parts.restored_ids.insert(self.id_of(&name)?, restored_id);
        }
        self.vm.save_parts(&mut parts, kind == SnapshotType::Diff)?;
        self.unlock_images();
        Ok(())
    }

    fn resume(&mut self) -> Result<()> {
        self.lock_images()?;
        self.vm.resume()?;
        self.is_paused = false;
        Ok(())
    }

    fn unlock_images(&mut self) {
        self.are_images_unlocked = true;
        if let Err((id, error)) = self.vm.set_images_locked(false) {
            log::warn!("the image of {id} stays locked: {error}");
        }
    }

    fn lock_images(&mut self) -> Result<()> {
        if self.are_images_unlocked
            && let Err((id, error)) = self.vm.set_images_locked(true)
        {
            self.unlock_images();
            let name = self.device_ids.iter().find(|(_, other)| **other == id);
            let name = name.map_or(id.clone(), |(name, _)| name.to_string());
            return Err(anyhow!("the image of {name} {}", advise(&error.to_string())));
        }
        self.are_images_unlocked = false;
        Ok(())
    }

    fn apply_limits(&self, config: &Config, name: &DeviceName) -> Result<()> {
        let id = self.id_of(name)?;
        match name {
            DeviceName::Drive(drive_id) => self.limit(id, config.drive(drive_id)?.rate_limiter),
            DeviceName::Pmem(pmem_id) => self.limit(id, config.pmem(pmem_id)?.rate_limiter),
            DeviceName::Interface(iface_id) => {
                let interface = config.interface(iface_id)?;
                self.limit(&format!("{id}-rx"), interface.rx_rate_limiter)?;
                self.limit(&format!("{id}-tx"), interface.tx_rate_limiter)
            }
        }
    }

    fn limit(&self, id: &str, limiter: Option<RateLimiter>) -> Result<()> {
        let Some(RateLimiter { bandwidth, ops }) = limiter else { return Ok(()) };
        let [bytes, operations] = [bandwidth, ops].map(|it| it.and_then(TokenBucket::translate));
        Ok(self.vm.set_limits(id, bytes, operations)?)
    }

    fn id_of(&self, name: &DeviceName) -> Result<&str> {
        Ok(self.device_ids.get(name).with_context(|| format!("the VM does not have {name}"))?)
    }

    fn check_pci(&self) -> Result<()> {
        ensure!(
            self.transport == Transport::Pci,
            "{HAS_STARTED}, and only one with --enable-pci gains or loses devices"
        );
        Ok(())
    }
}

impl SaveParts for Parts<'_> {
    fn restored_id(&self, id: &str) -> String {
        self.restored_ids.get(id).map_or(id, String::as_str).into()
    }

    fn open_memory(&mut self) -> io::Result<File> {
        self.broker.open()
    }

    fn write_state(&mut self, state: Vec<u8>) -> io::Result<()> {
        self.broker.write_state(state)
    }
}
