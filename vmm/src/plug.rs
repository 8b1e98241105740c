//! Makes each virtio device from what was opened for it, and plugs it into the machine.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use turnstile_devices::GuestRam;
use turnstile_devices::virtio::block::{Block, BlockHandle};
use turnstile_devices::virtio::fs::{self, Fs, FsOptions};
use turnstile_devices::virtio::net::Net;
use turnstile_devices::virtio::pmem::Pmem;
use turnstile_devices::virtio::rng::Rng;
use turnstile_devices::virtio::vsock::{Linger, LocalListeners, Vsock, VsockOptions};
use turnstile_devices::window::Window;
use turnstile_fsd::DeviceMemory;
use turnstile_sys::socket::SocketFile;
use turnstile_sys::threads::Threads;
use vm_memory::{GuestAddress, VolatileSlice};

use crate::config::share::OpenShare;
use crate::config::vsock::OpenVsock;
use crate::end::EndLatch;
use crate::kvm::SpareVcpu;
use crate::machine::{DeviceProbe, Machine};
use crate::memory::Windows;
use crate::meter::ShareProbe;
use crate::prepare::Devices;
use crate::{Dax, End};

/// What devices need of their VM.
pub(crate) struct Backplane<'a> {
    pub(crate) machine: &'a mut Machine,
    pub(crate) memory: &'a GuestRam,
    pub(crate) windows: &'a Windows,
    pub(crate) threads: &'a Threads,
    pub(crate) spare_vcpu: &'a SpareVcpu,
    pub(crate) ending: &'a Arc<EndLatch>,
}

/// What the VM needs of its devices.
pub(crate) struct Plugged {
    pub(crate) devices: Vec<DeviceProbe>,
    pub(crate) shares: Vec<(String, ShareProbe)>,
    pub(crate) trays: BTreeMap<String, BlockHandle>,
    pub(crate) switchboard: Option<LocalListeners>,
    pub(crate) vsock_file: Option<SocketFile>,
    pub(crate) vsock_linger: Option<Arc<Linger>>,
}

impl Backplane<'_> {
    pub(crate) fn plug(mut self, devices: Devices) -> io::Result<Plugged> {
        let (mut probes, mut trays) = (Vec::new(), BTreeMap::new());
        let mut dax = self.windows.all().into_iter().skip(devices.pmem.len());
        let dax: Vec<_> = devices
            .shares
            .iter()
            .map(|it| it.connection.window_len().and_then(|_| dax.next()))
            .collect();
        for disk in devices.disks {
            let id = disk.options.name.clone();
            let device = Block::new(disk.image, disk.options, self.threads.clone());
            trays.insert(id.clone(), device.tray());
            probes.push(self.machine.add_virtio(id, Box::new(device), self.ending)?);
        }
        for (index, image) in devices.pmem.into_iter().enumerate() {
            let window = self.windows.get(index);
            let id = format!("pmem{index}");
            let device = Pmem::new(id.clone(), image, window, self.threads.clone())?;
            probes.push(self.machine.add_virtio(id, Box::new(device), self.ending)?);
        }
        let shares = devices.shares.into_iter().zip(dax).enumerate();
        let shares = shares
            .map(|(index, (share, window))| self.plug_share(format!("fs{index}"), share, window));
        let shares = shares.collect::<io::Result<_>>()?;
        for net in devices.nets {
            let id = net.options.name.clone();
            let device = Net::new(net.tap, net.options, self.threads.clone());
            probes.push(self.machine.add_virtio(id, Box::new(device), self.ending)?);
        }
        let (mut switchboard, mut vsock_file) = (None, None);
        let mut vsock_linger = None;
        if let Some(OpenVsock { cid, socket, file }) = devices.vsock {
            let options = VsockOptions { name: "vsock".into(), guest_cid: cid, socket };
            let device = Vsock::new(options, self.threads)?;
            (switchboard, vsock_file) = (Some(device.switchboard()), file);
            vsock_linger = Some(device.linger());
            probes.push(self.machine.add_virtio("vsock".into(), Box::new(device), self.ending)?);
        }
        if devices.rng {
            let device = Rng::new("rng".into(), self.threads.clone());
            probes.push(self.machine.add_virtio("rng".into(), Box::new(device), self.ending)?);
        }
        Ok(Plugged { devices: probes, shares, trays, switchboard, vsock_file, vsock_linger })
    }

    fn plug_share(
        &mut self,
        id: String,
        share: OpenShare,
        window: Option<Arc<Window>>,
    ) -> io::Result<(String, ShareProbe)> {
        let OpenShare { tag, connection, dax, mut server } = share;
        if let Some(server) = server.as_mut().filter(|_| self.memory.has_windows()) {
            server.lend(Lent(self.memory.clone()), self.threads).map_err(io::Error::other)?;
        }
        let prefault = (dax == Dax::Eager).then(|| {
            let vcpu = self.spare_vcpu.clone();
            Box::new(move |range| vcpu.map_for_guest(range)) as _
        });
        let (ending, subject) =
            (Arc::clone(self.ending), format!("the server of the share `{tag}`"));
        let options = FsOptions {
            name: id.clone(),
            tag: tag.clone(),
            dax: window.map(|window| fs::Dax::new(window, prefault)),
            on_failure: Box::new(move |what| {
                ending.declare(End::failed(format!("{subject} {what}")))
            }),
        };
        let device = Fs::new(connection, self.memory.clone(), options, self.threads)?;
        let DeviceProbe { id, counters } =
            self.machine.add_virtio(id, Box::new(device), self.ending)?;
        Ok((id, ShareProbe { tag, counters, server }))
    }
}

/// The windows, for a server whose requests have buffers there.
struct Lent(GuestRam);

impl DeviceMemory for Lent {
    fn slice(&self, address: u64, len: usize) -> Option<VolatileSlice<'_>> {
        // SAFETY: `self` keeps the addresses reserved, and the trait lets only system calls touch them.
        self.0
            .in_window(GuestAddress(address), len)
            .map(|start| unsafe { VolatileSlice::new(start, len) })
    }
}
