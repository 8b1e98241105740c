//! Starts the drivers of passed-through devices, and waits until the devices can be used.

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

use crate::sys::{self, PortAccess};
use crate::{modules, network, sysfs};

/// Base classes, as sysfs writes them.
const STORAGE: &str = "0x01";
const NETWORK: &str = "0x02";

/// The host is asked this often while it is still opening the devices.
const HOST_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The host gets at least this long, since it has all of the guest's memory to zero.
const MIN_HOST_TIMEOUT: Duration = Duration::from_mins(2);
/// How often sysfs is read, since the kernel does not announce every change.
const SYSFS_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Devices rank after virtio's interfaces for the default route.
const FIRST_RANK: u32 = 100;
const HOT_PLUG_RANK: u32 = 200;

pub fn bring_up(passthrough: &Passthrough) -> Result<()> {
    let events = KernelEvents::watch();
    let port_access = PortAccess::open(PASSTHROUGH_PORT..PASSTHROUGH_PORT + 1);
    modules::load_list(layout::PASSTHROUGH_LIST);
    if passthrough.is_hidden {
        ensure!(
            port_access.is_ok(),
            "--device: this kernel has no ioperm(2); try --fast-start open,memory"
        );
        let longest = passthrough.devices.iter().map(|device| device.timeout).max();
        let timeout = MIN_HOST_TIMEOUT.max(longest.unwrap_or_default());
        let start = Instant::now();
        while sys::read_port(PASSTHROUGH_PORT) != 1 {
            ensure!(
                start.elapsed() < timeout,
                "--device: the host has not made it ready in {timeout:?}"
            );
            thread::sleep(HOST_POLL_INTERVAL);
        }
        sysfs::rescan().context("--device: cannot scan the PCI bus")?;
    }
    let start = Instant::now();
    for (rank, device) in (FIRST_RANK..).zip(&passthrough.devices) {
        let wait = Wait { events: &events, start, timeout: device.timeout };
        configure(device, rank, &wait).with_context(|| format!("--device {}", device.name))?;
    }
    if port_access.is_ok() {
        sys::write_port(PASSTHROUGH_PORT, 1);
    }
    Ok(())
}

/// Brings up a device that the host has added since the boot.
pub fn add(device: &Device) -> Result<()> {
    let wait =
        Wait { events: &KernelEvents::watch(), start: Instant::now(), timeout: device.timeout };
    sysfs::rescan().context("cannot scan the PCI bus")?;
    configure(device, HOT_PLUG_RANK + u32::try_from(device.slot)?, &wait)
        .context(device.name.clone())
}

fn configure(device: &Device, rank: u32, wait: &Wait<'_>) -> Result<()> {
    if device.timeout.is_zero() {
        return Ok(());
    }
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
    events: &'a KernelEvents,
    start: Instant,
    timeout: Duration,
}

impl Wait<'_> {
    fn until<T>(&self, what: &str, look: impl Fn() -> Option<T>) -> Result<T> {
        loop {
            match look() {
                Some(found) => return Ok(found),
                None if self.start.elapsed() < self.timeout => self.events.wait(),
                None => bail!("timed out after {:?} with no {what}", self.timeout),
            }
        }
    }
}

/// The kernel's events about devices and network links, as far as it sends any.
struct KernelEvents(Vec<OwnedFd>);

impl KernelEvents {
    fn watch() -> Self {
        let subscribe = |protocol| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
            // Group 1 has the uevents of the one protocol, and the link events of the other.
            bind(&socket, &SocketAddrNetlink::new(0, 1))?;
            io::Result::Ok(socket)
        };
        Self([Some(KOBJECT_UEVENT), None].into_iter().flat_map(subscribe).collect())
    }

    fn wait(&self) {
        let mut sources: Vec<_> = self.0.iter().map(|it| PollFd::new(it, PollFlags::IN)).collect();
        // If the wait fails, the caller only looks again sooner.
        let _ = poll(&mut sources, Timespec::try_from(SYSFS_POLL_INTERVAL).ok().as_ref());
        for socket in &self.0 {
            while rustix::io::read(socket, &mut [0]).is_ok() {}
        }
    }
}
