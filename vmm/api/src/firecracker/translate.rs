//! Checks each setting as it comes, and makes a VM of them all.

use std::ffi::CString;
use std::fs::File;
use std::num::NonZeroU64;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use turnstile_vmm::{self as vmm, Rate, Vm, VmBuilder};

use super::action::unsupported;
use super::config::*;

// Firecracker's default and limits.
const DEFAULT_CMDLINE: &str = "reboot=k panic=1 nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux \
                             i8042.dumbkbd swiotlb=noforce";
const MAX_CMDLINE_LEN: usize = 2047;
const MAX_CPUS: u8 = 32;
const MAX_SERIAL_LEN: usize = 20;

impl Config {
    /// Refuses what Firecracker would have refused by now. Other mistakes show at the start.
    pub fn check(&self) -> Result<()> {
        if let Some(boot) = &self.boot_source {
            boot.check()?;
        }
        self.machine().check()?;
        for drive in each(&self.drives) {
            _ = drive.translate()?;
        }
        for pmem in each(&self.pmem) {
            can_open(&pmem.path_on_host, !pmem.read_only)?;
        }
        for share in each(&self.shares) {
            _ = share.translate()?;
        }
        let roots = each(&self.drives).filter(|it| it.is_root_device).count()
            + each(&self.pmem).filter(|it| it.root_device).count();
        ensure!(roots < 2, "there is a root device already");
        let mut macs = Vec::new();
        for interface in each(&self.network_interfaces) {
            let mac = interface.translate().and_then(|_| interface.mac())?;
            ensure!(mac.is_none() || !macs.contains(&mac), "another interface has that guest_mac");
            macs.push(mac);
        }
        if let Some(Vsock { uds_path, .. }) = &self.vsock {
            let dir = uds_path.parent().filter(|it| !it.as_os_str().is_empty());
            ensure!(
                dir.is_none_or(Path::is_dir),
                "{}: there is no such directory",
                uds_path.display()
            );
        }
        Ok(())
    }

    pub fn machine(&self) -> Machine {
        self.machine_config.clone().unwrap_or(Machine::DEFAULT)
    }

    pub fn translate(&self, vm: VmBuilder) -> Result<VmBuilder> {
        let boot = self.boot_source.as_ref().context("there is no boot-source")?;
        let machine = self.machine();
        let mut vm = vm.boot_plainly().kernel(&boot.kernel_image_path).cmdline(self.cmdline(boot));
        vm = vm.cpus(machine.vcpu_count.unwrap_or(1).into());
        vm = vm.memory_mib(machine.mem_size_mib.unwrap_or(0)).rng(self.entropy.is_some());
        if machine.huge_pages == Some(HugePages::Hugetlb) {
            vm = vm.huge_pages(vmm::HugePages::Hugetlb);
        }
        if let Some(initrd) = &boot.initrd_path {
            vm = vm.initrd(initrd);
        }
        if let Some(vsock) = &self.vsock {
            vm = vm.vsock(vmm::Vsock::new(&vsock.uds_path).cid(vsock.guest_cid));
        }
        for drive in each(&self.drives) {
            vm = vm.disk(drive.translate()?);
        }
        for share in each(&self.shares) {
            vm = vm.share(share.translate()?);
        }
        for interface in each(&self.network_interfaces) {
            vm = vm.net(interface.translate()?);
        }
        for pmem in each(&self.pmem) {
            vm = vm
                .pmem(vmm::Pmem::new(&pmem.path_on_host).read_only(pmem.read_only).known_raw(true));
        }
        for device in each(&self.devices) {
            vm = vm.device(vmm::PciDevice::new(&device.address));
        }
        Ok(vm)
    }

    /// Gives each device of `vm` its rate limiter.
    pub fn apply_limits(&self, vm: &Vm) -> Result<()> {
        for (index, drive) in each(&self.drives).enumerate() {
            apply_limiter(vm, &format!("disk{index}"), drive.rate_limiter)?;
        }
        for (index, pmem) in each(&self.pmem).enumerate() {
            apply_limiter(vm, &format!("pmem{index}"), pmem.rate_limiter)?;
        }
        for (index, interface) in each(&self.network_interfaces).enumerate() {
            apply_limiter(vm, &format!("net{index}-rx"), interface.rx_rate_limiter)?;
            apply_limiter(vm, &format!("net{index}-tx"), interface.tx_rate_limiter)?;
        }
        if let Some(entropy) = &self.entropy {
            apply_limiter(vm, "rng", entropy.rate_limiter)?;
        }
        if let Some(serial) = &self.serial {
            vm.set_limits("serial", serial.rate_limiter.and_then(rate), None)?;
        }
        Ok(())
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
        if let Some(drive) = each(&self.drives).find(|drive| drive.is_root_device) {
            let by_uuid = drive.partuuid.as_ref().map(|uuid| format!("PARTUUID={uuid}"));
            return Some((by_uuid.unwrap_or("/dev/vda".into()), drive.is_read_only == Some(true)));
        }
        let (index, pmem) = each(&self.pmem).enumerate().find(|(_, pmem)| pmem.root_device)?;
        Some((format!("/dev/pmem{index}"), pmem.read_only))
    }
}

/// Limits the device that Turnstile calls `id`, if there is a limiter.
pub fn apply_limiter(vm: &Vm, id: &str, limiter: Option<RateLimiter>) -> Result<()> {
    let Some(RateLimiter { bandwidth, ops }) = limiter else { return Ok(()) };
    Ok(vm.set_limits(id, bandwidth.and_then(rate), ops.and_then(rate))?)
}

fn rate(bucket: TokenBucket) -> Option<Rate> {
    if bucket.refill_time == 0 {
        return None;
    }
    let rate = Rate::new(NonZeroU64::new(bucket.size)?, Duration::from_millis(bucket.refill_time));
    Some(rate.one_time_burst(bucket.one_time_burst.unwrap_or(0)))
}

impl BootSource {
    fn check(&self) -> Result<()> {
        if let Some(initrd) = &self.initrd_path {
            can_open(initrd, false)?;
        }
        can_open(&self.kernel_image_path, false)?;
        let len = self.boot_args.as_ref().map_or(0, String::len);
        ensure!(
            len <= MAX_CMDLINE_LEN,
            "boot_args has {len} bytes, and the limit is {MAX_CMDLINE_LEN}"
        );
        Ok(())
    }
}

impl Machine {
    fn check(&self) -> Result<()> {
        let cpus = self.vcpu_count.unwrap_or(0);
        let mib = self.mem_size_mib.unwrap_or(0);
        ensure!((1..=MAX_CPUS).contains(&cpus), "vcpu_count is not from 1 to {MAX_CPUS}");
        ensure!(mib > 0, "mem_size_mib is 0");
        ensure!(
            self.huge_pages != Some(HugePages::Hugetlb) || mib.is_multiple_of(2),
            "mem_size_mib is odd"
        );
        ensure!(self.smt != Some(true), unsupported("smt"));
        ensure!(
            self.track_dirty_pages != Some(true),
            unsupported("track_dirty_pages, which is for snapshots")
        );
        ensure!(
            self.cpu_template.as_ref().is_none_or(|it| it == "None"),
            unsupported("CPU templates")
        );
        Ok(())
    }
}

impl Drive {
    fn translate(&self) -> Result<vmm::Disk> {
        ensure!(self.socket.is_none(), unsupported("vhost-user drives"));
        let path = self.path_on_host.as_ref().context("a drive needs a path_on_host")?;
        let is_read_only = self.is_read_only == Some(true);
        can_open(path, !is_read_only)?;
        let serial = &self.drive_id[..self.drive_id.floor_char_boundary(MAX_SERIAL_LEN)];
        let disk = vmm::Disk::new(path).read_only(is_read_only).known_raw(true);
        Ok(disk.cache(self.cache()).serial(serial))
    }

    fn cache(&self) -> vmm::DiskCache {
        match self.cache_type {
            Cache::Unsafe => vmm::DiskCache::Unsafe,
            Cache::Writeback => vmm::DiskCache::Writeback,
        }
    }
}

impl Interface {
    fn translate(&self) -> Result<vmm::Net> {
        let name = CString::new(self.host_dev_name.as_str())?;
        // SAFETY: the call reads a C string.
        let exists = unsafe { libc::if_nametoindex(name.as_ptr()) } != 0;
        ensure!(exists, "there is no tap {}; Turnstile makes none", self.host_dev_name);
        let mut net = vmm::Net::tap(&self.host_dev_name);
        if let Some(mac) = self.mac()? {
            net = net.mac(mac);
        }
        if let Some(mtu) = self.mtu {
            ensure!(mtu >= 68, "mtu is under 68");
            net = net.mtu(mtu);
        }
        Ok(net)
    }

    fn mac(&self) -> Result<Option<[u8; 6]>> {
        let Some(text) = &self.guest_mac else { return Ok(None) };
        vmm::parse_mac(text).map(Some).with_context(|| format!("{text} is no MAC address"))
    }
}

impl Share {
    fn translate(&self) -> Result<vmm::Share> {
        let share = match (&self.path_on_host, &self.socket) {
            (Some(dir), None) if dir.is_dir() => vmm::Share::directory(&self.tag, dir),
            (Some(dir), None) => bail!("{}: there is no such directory", dir.display()),
            (None, Some(socket)) => vmm::Share::socket(&self.tag, socket),
            _ => bail!("a share needs either a path_on_host or a socket"),
        };
        let dax = if self.dax { vmm::Dax::Eager } else { vmm::Dax::Off };
        Ok(share.read_only(self.read_only).dax(dax))
    }
}

fn can_open(path: &Path, is_written: bool) -> Result<()> {
    // A FIFO would wait for its other end.
    let opened =
        File::options().read(true).write(is_written).custom_flags(libc::O_NONBLOCK).open(path);
    opened.map(drop).with_context(|| path.display().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_explicit_unsafe_gives_up_flushes() {
        let cache = |keys: &str| {
            let json = format!(r#"{{"drive_id": "a", "is_root_device": false{keys}}}"#);
            serde_json::from_str::<Drive>(&json).unwrap().cache()
        };
        assert_eq!(cache(""), vmm::DiskCache::Writeback);
        assert_eq!(cache(r#", "cache_type": "Writeback""#), vmm::DiskCache::Writeback);
        assert_eq!(cache(r#", "cache_type": "Unsafe""#), vmm::DiskCache::Unsafe);
    }

    #[test]
    fn the_root_is_named_before_the_arguments_of_init() {
        let config: Config = serde_json::from_str(
            r#"{"boot-source": {"kernel_image_path": "k", "boot_args": "quiet -- -c x"},
                "drives": [{"drive_id": "a", "is_root_device": true, "partuuid": "7", "is_read_only": true}]}"#,
        )
        .unwrap();
        assert_eq!(
            config.cmdline(config.boot_source.as_ref().unwrap()),
            "quiet root=PARTUUID=7 ro -- -c x"
        );
    }
}
