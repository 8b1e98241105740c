//! Starts the drivers of passed-through devices, and waits until those can be used.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};
use turnstile_init::layout;
use turnstile_init::setup::{Device, PASSTHROUGH_PORT, Passthrough};

use crate::sys::Port;
use crate::{modules, network, sysfs};

/// Base classes, as sysfs writes them.
const STORAGE: &str = "0x01";
const NETWORK: &str = "0x02";

/// The host is asked this often while it is still opening the devices.
const HOST_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// At least, whatever the drivers are allowed: the host has all of the guest's memory to zero.
const MIN_HOST_TIMEOUT: Duration = Duration::from_mins(2);
/// For a change that the kernel does not announce.
const SYSFS_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Devices rank after virtio's interfaces for the default route.
const FIRST_RANK: u32 = 100;
const LATE_RANK: u32 = 200;

pub fn bring_up(passthrough: &Passthrough) -> Result<()> {
    let (changes, port) = (Changes::watch(), Port::open(PASSTHROUGH_PORT));
    modules::load_list(layout::PASSTHROUGH_LIST);
    if passthrough.is_hidden {
        let fix = "--device: this kernel has no ioperm(2); try --fast-start open,memory";
        let port = port.as_ref().ok().context(fix)?;
        let patience =
            passthrough.devices.iter().map(|it| it.timeout).fold(MIN_HOST_TIMEOUT, Duration::max);
        let start = Instant::now();
        while port.read() != 1 {
            ensure!(
                start.elapsed() < patience,
                "--device: the host has not made it ready in {patience:?}"
            );
            thread::sleep(HOST_POLL_INTERVAL);
        }
        sysfs::rescan().context("--device: cannot scan the PCI bus")?;
    }
    let start = Instant::now();
    for (rank, device) in
        (FIRST_RANK..).zip(&passthrough.devices).filter(|(_, it)| !it.timeout.is_zero())
    {
        let wait = Wait { changes: &changes, start, timeout: device.timeout };
        configure(device, rank, &wait).with_context(|| format!("--device {}", device.name))?;
    }
    port.iter().for_each(|port| port.write(1));
    Ok(())
}

/// For one that the host has added since the boot.
pub fn add(device: &Device) -> Result<()> {
    let wait = Wait { changes: &Changes::watch(), start: Instant::now(), timeout: device.timeout };
    sysfs::rescan().context("cannot scan the PCI bus")?;
    if device.timeout.is_zero() {
        return Ok(());
    }
    configure(device, LATE_RANK + u32::try_from(device.slot)?, &wait).context(device.name.clone())
}

fn configure(device: &Device, rank: u32, wait: &Wait<'_>) -> Result<()> {
    let dir = wait.until("place on the bus", || sysfs::function(device.slot))?;
    let read = |path: PathBuf| fs::read_to_string(path).ok().map(|text| text.trim_end().to_owned());
    let class = read(dir.join("class")).unwrap_or_default();
    if class.starts_with(NETWORK) || !device.addresses.is_empty() {
        let (interface, index) =
            wait.until("network interface; has the kernel a driver for it?", || {
                let interface = sysfs::interface(&dir)?;
                let index = read(interface.join("ifindex"))?.parse().ok()?;
                Some((interface, index))
            })?;
        network::set_up(index, &device.addresses, &device.gateways, rank)?;
        // A packet that is sent before then is dropped.
        let is_up = || {
            read(interface.join("operstate")).filter(|state| state == "up" || state == "unknown")
        };
        if !device.addresses.is_empty() {
            wait.until("carrier", is_up)?;
        }
    } else if class.starts_with(STORAGE) {
        wait.until("disk; has the kernel a driver for it?", || sysfs::disks(&dir).pop())?;
    }
    Ok(())
}

struct Wait<'a> {
    changes: &'a Changes,
    start: Instant,
    timeout: Duration,
}

impl Wait<'_> {
    fn until<T>(&self, what: &str, look: impl Fn() -> Option<T>) -> Result<T> {
        loop {
            match look() {
                Some(found) => return Ok(found),
                None if self.start.elapsed() < self.timeout => self.changes.wait(),
                None => bail!("timed out after {:?} with no {what}", self.timeout),
            }
        }
    }
}

/// The kernel's news of devices and of network links, as far as it gives any.
struct Changes(Vec<OwnedFd>);

impl Changes {
    fn watch() -> Self {
        let subscribe = |protocol| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
            // In both, the first group is the one.
            bind(&socket, &SocketAddrNetlink::new(0, 1))?;
            io::Result::Ok(socket)
        };
        Self([Some(KOBJECT_UEVENT), None].into_iter().flat_map(subscribe).collect())
    }

    fn wait(&self) {
        let mut sources: Vec<_> = self.0.iter().map(|it| PollFd::new(it, PollFlags::IN)).collect();
        let _ = poll(&mut sources, Timespec::try_from(SYSFS_POLL_INTERVAL).ok().as_ref());
        for socket in &self.0 {
            while rustix::io::read(socket, &mut [0]).is_ok() {}
        }
    }
}
