//! Refuses a configuration that no VM can have. What depends on the host is checked elsewhere.

use anyhow::{Context, Result, anyhow, ensure};
use turnstile_vmm::PluggableMemory;

use super::*;

// Firecracker's limits.
const MAX_CMDLINE_LEN: usize = 2047;
const MAX_CPUS: u8 = 32;

const MIN_MTU: u16 = 68;

impl Config {
    pub(super) fn check(&self) -> Result<()> {
        let boot_args = self.boot_source.as_ref().and_then(|boot| boot.boot_args.as_ref());
        let len = boot_args.map_or(0, String::len);
        ensure!(
            len <= MAX_CMDLINE_LEN,
            "boot_args has {len} bytes, and the limit is {MAX_CMDLINE_LEN}"
        );
        let machine = self.machine();
        machine.check()?;
        for drive in &self.drives {
            drive.check()?;
        }
        let roots = self.drives.iter().filter(|it| it.is_root_device).count()
            + self.pmem.iter().filter(|it| it.root_device).count();
        ensure!(roots < 2, "there is a root device already");
        self.check_interfaces()?;
        if let Some(memory) = self.memory_hotplug {
            PluggableMemory::from(memory).check_sizes().map_err(|problem| anyhow!(problem))?;
        }
        if let Some(Balloon { amount_mib, .. }) = self.balloon {
            let mib = machine.mem_size_mib.unwrap_or(0);
            ensure!(
                u64::from(amount_mib) <= mib,
                "the balloon's amount_mib, {amount_mib}, is over mem_size_mib, {mib}"
            );
        }
        Ok(())
    }

    fn check_interfaces(&self) -> Result<()> {
        let mut macs = Vec::new();
        for interface in &self.network_interfaces {
            ensure!(interface.mtu.is_none_or(|mtu| mtu >= MIN_MTU), "mtu is under {MIN_MTU}");
            let mac = interface.mac()?;
            ensure!(mac.is_none() || !macs.contains(&mac), "another interface has that guest_mac");
            macs.push(mac);
        }
        let Some(mmds) = &self.mmds_config else { return Ok(()) };
        for id in &mmds.network_interfaces {
            let exists = self.network_interfaces.iter().any(|it| it.iface_id == *id);
            ensure!(exists, "network_interfaces: the VM has no interface {id}");
        }
        if let Some(address) = mmds.ipv4_address {
            // RFC 3927 reserves the first and the last 256 addresses.
            let is_usable = address.is_link_local() && (1..255).contains(&address.octets()[2]);
            ensure!(is_usable, "ipv4_address is not from 169.254.1.0 to 169.254.254.255");
        }
        Ok(())
    }
}

impl Machine {
    fn check(&self) -> Result<()> {
        let cpus = self.vcpu_count.unwrap_or(0);
        let mib = self.mem_size_mib.unwrap_or(0);
        ensure!((1..=MAX_CPUS).contains(&cpus), "vcpu_count is not from 1 to {MAX_CPUS}");
        ensure!(
            self.smt != Some(true) || cpus == 1 || cpus.is_multiple_of(2),
            "with smt, vcpu_count must be 1 or even"
        );
        ensure!(mib > 0, "mem_size_mib is 0");
        ensure!(
            self.huge_pages != Some(HugePages::Hugetlb) || mib.is_multiple_of(2),
            "mem_size_mib is odd, and huge_pages have 2 MiB"
        );
        Ok(())
    }
}

impl Drive {
    fn check(&self) -> Result<()> {
        if self.socket.is_none() {
            ensure!(self.path_on_host.is_some(), "a drive needs a path_on_host or a socket");
            return Ok(());
        }
        ensure!(
            self.path_on_host.is_none()
                && self.is_read_only.is_none()
                && self.io_engine.is_none()
                && self.rate_limiter.is_none(),
            "a drive with a socket takes no path_on_host, is_read_only, io_engine or rate_limiter"
        );
        Ok(())
    }
}

impl Interface {
    pub fn mac(&self) -> Result<Option<[u8; 6]>> {
        let Some(text) = &self.guest_mac else { return Ok(None) };
        let mac = turnstile_vmm::parse_mac(text);
        mac.map(Some).with_context(|| format!("guest_mac: {text} is no MAC address"))
    }
}

impl From<MemoryHotplug> for PluggableMemory {
    fn from(memory: MemoryHotplug) -> Self {
        Self {
            total_mib: memory.total_size_mib,
            block_mib: memory.block_size_mib,
            slot_mib: memory.slot_size_mib,
        }
    }
}
