//! Checks each setting as it comes, and makes a VM of them all.

use std::ffi::CString;
use std::fs::File;
use std::num::NonZeroU64;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use turnstile_vmm::{self as vmm, Rate, Vm, VmBuilder};

use super::action::missing;
use super::config::*;

/// Firecracker's.
const USUAL_CMDLINE: &str = "reboot=k panic=1 nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux \
                             i8042.dumbkbd swiotlb=noforce";
const LONGEST_CMDLINE: usize = 2047;
const MOST_CPUS: u8 = 32;
const LONGEST_SERIAL: usize = 20;

impl Config {
    /// Those that Firecracker would have refused by now. The rest shows at the start.
    pub fn check(&self) -> Result<()> {
        self.boot_source.iter().try_for_each(BootSource::check)?;
        self.machine().check()?;
        each(&self.drives).try_for_each(|it| it.translate().map(drop))?;
        each(&self.pmem).try_for_each(|it| can_open(&it.path_on_host, !it.read_only))?;
        each(&self.shares).try_for_each(|it| it.translate().map(drop))?;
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
        self.machine_config.clone().unwrap_or(Machine::USUAL)
    }

    pub fn translate(&self, vm: VmBuilder) -> Result<VmBuilder> {
        let (boot, machine) =
            (self.boot_source.as_ref().context("there is no boot-source")?, self.machine());
        let mut vm = vm.boot_plainly().kernel(&boot.kernel_image_path).cmdline(self.cmdline(boot));
        vm = boot.initrd_path.iter().fold(vm, VmBuilder::initrd).rng(self.entropy.is_some());
        vm = vm
            .cpus(machine.vcpu_count.unwrap_or(1).into())
            .memory_mib(machine.mem_size_mib.unwrap_or(0));
        if machine.huge_pages == Some(HugePages::Hugetlb) {
            vm = vm.huge_pages(vmm::HugePages::Hugetlb);
        }
        vm = each(&self.drives).try_fold(vm, |vm, it| it.translate().map(|it| vm.disk(it)))?;
        vm = each(&self.shares).try_fold(vm, |vm, it| it.translate().map(|it| vm.share(it)))?;
        vm = each(&self.network_interfaces)
            .try_fold(vm, |vm, it| it.translate().map(|it| vm.net(it)))?;
        let pmem =
            |it: &Pmem| vmm::Pmem::new(&it.path_on_host).read_only(it.read_only).known_raw(true);
        vm = each(&self.pmem).map(pmem).fold(vm, VmBuilder::pmem);
        vm = each(&self.devices)
            .map(|it| vmm::PciDevice::new(&it.address))
            .fold(vm, VmBuilder::device);
        Ok(self
            .vsock
            .iter()
            .map(|it| vmm::Vsock::new(&it.uds_path).cid(it.guest_cid))
            .fold(vm, VmBuilder::vsock))
    }

    /// By the IDs of Turnstile's devices.
    pub fn limits(&self) -> Vec<(String, RateLimiter)> {
        let numbered = |kind: &str, end: &str, limits: Vec<Option<RateLimiter>>| {
            limits
                .into_iter()
                .enumerate()
                .map(|(index, it)| (format!("{kind}{index}{end}"), it))
                .collect::<Vec<_>>()
        };
        let serial = self
            .serial
            .iter()
            .map(|it| Some(RateLimiter { bandwidth: it.rate_limiter, ops: None }));
        let all = [
            numbered("disk", "", each(&self.drives).map(|it| it.rate_limiter).collect()),
            numbered("pmem", "", each(&self.pmem).map(|it| it.rate_limiter).collect()),
            numbered(
                "net",
                "-rx",
                each(&self.network_interfaces).map(|it| it.rx_rate_limiter).collect(),
            ),
            numbered(
                "net",
                "-tx",
                each(&self.network_interfaces).map(|it| it.tx_rate_limiter).collect(),
            ),
            self.entropy.iter().map(|it| ("rng".into(), it.rate_limiter)).collect(),
            serial.map(|it| ("serial".into(), it)).collect(),
        ];
        all.into_iter().flatten().filter_map(|(id, limits)| Some((id, limits?))).collect()
    }

    /// The root comes after the user's words, and before those for init.
    fn cmdline(&self, boot: &BootSource) -> String {
        let drive = each(&self.drives).find(|it| it.is_root_device).map(|it| {
            let device =
                it.partuuid.as_ref().map_or("/dev/vda".into(), |it| format!("PARTUUID={it}"));
            (device, it.is_read_only == Some(true))
        });
        let pmem = each(&self.pmem).enumerate().find(|(_, it)| it.root_device);
        let root = drive.or(pmem.map(|(index, it)| (format!("/dev/pmem{index}"), it.read_only)));
        let root = root.map(|(it, is_read_only)| {
            format!(" root={it} {}", if is_read_only { "ro" } else { "rw" })
        });
        let text = boot.boot_args.as_deref().unwrap_or(USUAL_CMDLINE);
        let (kernels, inits) = text.split_at(text.find(" -- ").unwrap_or(text.len()));
        format!("{kernels}{}{inits}", root.unwrap_or_default())
    }
}

impl RateLimiter {
    pub fn impose(self, vm: &Vm, id: &str) -> Result<()> {
        let rate = |TokenBucket { size, one_time_burst, refill_time }| {
            let size = NonZeroU64::new(size).filter(|_| refill_time > 0)?;
            Some(
                Rate::new(size, Duration::from_millis(refill_time))
                    .one_time_burst(one_time_burst.unwrap_or(0)),
            )
        };
        Ok(vm.set_limits(id, self.bandwidth.and_then(rate), self.ops.and_then(rate))?)
    }
}

impl BootSource {
    fn check(&self) -> Result<()> {
        self.initrd_path
            .iter()
            .chain([&self.kernel_image_path])
            .try_for_each(|it| can_open(it, false))?;
        let len = self.boot_args.as_ref().map_or(0, String::len);
        ensure!(
            len <= LONGEST_CMDLINE,
            "boot_args has {len} bytes, and the limit is {LONGEST_CMDLINE}"
        );
        Ok(())
    }
}

impl Machine {
    fn check(&self) -> Result<()> {
        let (cpus, mib) = (self.vcpu_count.unwrap_or(0), self.mem_size_mib.unwrap_or(0));
        ensure!((1..=MOST_CPUS).contains(&cpus), "vcpu_count is not from 1 to {MOST_CPUS}");
        ensure!(mib > 0, "mem_size_mib is 0");
        ensure!(self.huge_pages != Some(HugePages::Hugetlb) || mib % 2 == 0, "mem_size_mib is odd");
        ensure!(self.smt != Some(true), missing("smt"));
        ensure!(
            self.track_dirty_pages != Some(true),
            missing("track_dirty_pages, which is for snapshots")
        );
        ensure!(self.cpu_template.as_ref().is_none_or(|it| it == "None"), missing("CPU templates"));
        Ok(())
    }
}

impl Drive {
    fn translate(&self) -> Result<vmm::Disk> {
        ensure!(self.socket.is_none(), missing("vhost-user drives"));
        let path = self.path_on_host.as_ref().context("a drive needs a path_on_host")?;
        let is_read_only = self.is_read_only == Some(true);
        can_open(path, !is_read_only)?;
        let serial = &self.drive_id[..self.drive_id.floor_char_boundary(LONGEST_SERIAL)];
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
        let net = self.mac()?.into_iter().fold(vmm::Net::tap(&self.host_dev_name), vmm::Net::mac);
        ensure!(self.mtu.is_none_or(|it| it >= 68), "mtu is under 68");
        Ok(self.mtu.into_iter().fold(net, vmm::Net::mtu))
    }

    fn mac(&self) -> Result<Option<[u8; 6]>> {
        let parse = |text: &String| {
            vmm::parse_mac(text).with_context(|| format!("{text} is no MAC address"))
        };
        self.guest_mac.as_ref().map(parse).transpose()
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
        Ok(share.read_only(self.read_only).dax(if self.dax {
            vmm::Dax::Eager
        } else {
            vmm::Dax::Off
        }))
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
