//! Makes a VM of a configuration.

use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use turnstile_devices::virtio::balloon::PAGE_BYTES;
use turnstile_mmds::{self as mmds, Store};
use turnstile_vmm::{self as vmm, Rate, VmBuilder};

use super::config::*;

/// Firecracker's own default.
const DEFAULT_CMDLINE: &str = "reboot=k panic=1 nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux \
                             i8042.dumbkbd swiotlb=noforce";
const MAX_SERIAL_LEN: usize = 20;

pub const MIB: u64 = 1 << 20;

impl Config {
    pub fn translate(&self, vm: VmBuilder, metadata: &Store) -> Result<VmBuilder> {
        let boot = self.boot_source.as_ref().context("there is no boot-source")?;
        let mut vm = vm.boot_plainly().kernel(&boot.kernel_image_path).cmdline(self.cmdline(boot));
        vm = self.machine().translate(vm)?.rng(self.entropy.is_some());
        if let Some(CpuConfig::Template(template)) = &self.cpu_config {
            vm = vm.cpu_template(template.clone());
        }
        if let Some(initrd) = &boot.initrd_path {
            vm = vm.initrd(initrd);
        }
        if let Some(vsock) = &self.vsock {
            vm = vm.vsock(vmm::Vsock::new(&vsock.uds_path).cid(vsock.guest_cid));
        }
        if let Some(balloon) = self.balloon {
            vm = vm.balloon_with(balloon.translate()?);
        }
        if let Some(memory) = self.memory_hotplug {
            vm = vm.pluggable_memory(memory.into());
        }
        for drive in &self.drives {
            vm = vm.disk(drive.translate());
        }
        for share in &self.shares {
            vm = vm.share(share.translate()?);
        }
        for interface in &self.network_interfaces {
            let mut net = interface.translate()?;
            if let Some(mmds) = &self.mmds_config
                && mmds.network_interfaces.contains(&interface.iface_id)
            {
                net = net.metadata(metadata.clone(), mmds.translate());
            }
            vm = vm.net(net);
        }
        for pmem in &self.pmem {
            vm = vm.pmem(pmem.translate());
        }
        for device in &self.devices {
            vm = vm.device(vmm::PciDevice::new(&device.address));
        }
        Ok(vm)
    }

    /// The command line, with the root after the user's parameters and before the arguments of init.
    fn cmdline(&self, boot: &BootSource) -> String {
        let text = boot.boot_args.as_deref().unwrap_or(DEFAULT_CMDLINE);
        let Some((device, is_read_only)) = self.root() else { return text.into() };
        let (for_kernel, for_init) = text.split_at(text.find(" -- ").unwrap_or(text.len()));
        let mode = if is_read_only { "ro" } else { "rw" };
        format!("{for_kernel} root={device} {mode}{for_init}")
    }

    /// The guest's name for its root device, and whether that is read-only.
    fn root(&self) -> Option<(String, bool)> {
        if let Some(drive) = self.drives.iter().find(|drive| drive.is_root_device) {
            let by_uuid = drive.partuuid.as_ref().map(|uuid| format!("PARTUUID={uuid}"));
            return Some((by_uuid.unwrap_or("/dev/vda".into()), drive.is_read_only == Some(true)));
        }
        let (index, pmem) = self.pmem.iter().enumerate().find(|(_, pmem)| pmem.root_device)?;
        Some((format!("/dev/pmem{index}"), pmem.read_only))
    }
}

impl Machine {
    fn translate(&self, vm: VmBuilder) -> Result<VmBuilder> {
        let pages = match self.huge_pages {
            None | Some(HugePages::Transparent) => vmm::HugePages::Transparent,
            Some(HugePages::None) => vmm::HugePages::Off,
            Some(HugePages::Hugetlb) => vmm::HugePages::Hugetlb,
        };
        let mut vm = vm.cpus(self.vcpu_count.unwrap_or(1).into()).smt(self.smt == Some(true));
        vm = vm.memory_mib(self.mem_size_mib.unwrap_or(0)).huge_pages(pages);
        if let Some(name) = self.cpu_template {
            let template = name.template().map_err(|problem| anyhow!("cpu_template: {problem}"))?;
            vm = vm.cpu_template(template);
        }
        Ok(vm.track_dirty_pages(self.track_dirty_pages == Some(true)))
    }
}

impl Drive {
    pub fn translate(&self) -> vmm::Disk {
        let cache = match self.cache_type {
            Cache::Unsafe => vmm::DiskCache::Unsafe,
            Cache::Writeback => vmm::DiskCache::Writeback,
        };
        if let Some(socket) = &self.socket {
            return vmm::Disk::vhost_user(socket).cache(cache);
        }
        let serial = &self.drive_id[..self.drive_id.floor_char_boundary(MAX_SERIAL_LEN)];
        let disk = vmm::Disk::new(self.path_on_host.clone().unwrap_or_default()).in_place();
        disk.read_only(self.is_read_only == Some(true)).cache(cache).serial(serial)
    }
}

impl Pmem {
    pub fn translate(&self) -> vmm::Pmem {
        vmm::Pmem::new(&self.path_on_host).in_place().read_only(self.read_only)
    }
}

impl Interface {
    pub fn translate(&self) -> Result<vmm::Net> {
        let mut net = vmm::Net::tap(&self.host_dev_name).create_tap(true);
        if let Some(mac) = self.mac()? {
            net = net.mac(mac);
        }
        if let Some(mtu) = self.mtu {
            net = net.mtu(mtu);
        }
        Ok(net)
    }
}

impl Mmds {
    fn translate(&self) -> mmds::Settings {
        let version = match self.version {
            MmdsVersion::V1 => mmds::Version::V1,
            MmdsVersion::V2 => mmds::Version::V2,
        };
        let address = self.ipv4_address.unwrap_or(mmds::Settings::DEFAULT_ADDRESS);
        mmds::Settings { version, address, imds_compat: self.imds_compat }
    }
}

impl Balloon {
    fn translate(self) -> Result<vmm::Balloon> {
        let pages = u64::from(self.amount_mib) * MIB / PAGE_BYTES;
        let statistics_interval = match self.stats_polling_interval_s {
            0 => None,
            seconds => Some(Duration::from_secs(seconds.into())),
        };
        Ok(vmm::Balloon {
            target_pages: pages.try_into().context("the balloon's amount_mib is too large")?,
            deflate_on_oom: self.deflate_on_oom,
            statistics_interval,
            free_page_hinting: self.free_page_hinting,
            free_page_reporting: self.free_page_reporting,
        })
    }
}

impl Share {
    pub fn translate(&self) -> Result<vmm::Share> {
        let share = match (&self.path_on_host, &self.socket) {
            (Some(dir), None) if dir.is_dir() => vmm::Share::directory(&self.tag, dir),
            (Some(dir), None) => {
                bail!("path_on_host {}: there is no such directory", dir.display())
            }
            (None, Some(socket)) => vmm::Share::socket(&self.tag, socket),
            _ => bail!("a share needs either a path_on_host or a socket"),
        };
        let dax = if self.dax { vmm::Dax::Eager } else { vmm::Dax::Off };
        Ok(share.read_only(self.read_only).dax(dax))
    }
}

impl TokenBucket {
    pub fn translate(self) -> Option<Rate> {
        if self.refill_time == 0 {
            return None;
        }
        let rate = Rate::new(NonZeroU64::new(self.size)?, Duration::from_millis(self.refill_time));
        Some(rate.one_time_burst(self.one_time_burst.unwrap_or(0)))
    }
}
