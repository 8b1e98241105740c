//! What the command takes to its emulated host and to its own threads, and the shim to its sandbox.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;

use turnstile_initramfs::Modules;
use turnstile_sys::sandbox::Policy;

use super::initrd::Initrd;
use super::{BootSource, Prepared, Source, sandbox};
use crate::config::device::Descriptor;
use crate::config::{HostResource, OpenImage, VmConfig};
use crate::snapshot::{RelayedWorkingSet, SnapshotOrigin};

#[doc(hidden)]
impl Prepared {
    pub fn read_kernel(&self) -> io::Result<Vec<u8>> {
        read_whole(&self.boot_source()?.kernel.file)
    }

    pub fn read_initrd(&self) -> io::Result<Option<Vec<u8>>> {
        Ok(match &self.boot_source()?.initrd {
            Some(Initrd::Given { file, .. }) => Some(read_whole(file)?),
            Some(Initrd::Supplied(bytes)) => Some(bytes.clone()),
            None => None,
        })
    }

    fn boot_source(&self) -> io::Result<&BootSource> {
        match &self.source {
            Source::Boot(source) => Ok(source),
            Source::Restore(_) => Err(io::Error::other("a restored guest boots no kernel")),
        }
    }

    /// The policy for a thread of the caller's that is to save the VM.
    pub fn policy(&mut self) -> Policy {
        sandbox::policy(&mut self.config, &self.resources.virtio)
    }

    /// Whether nothing that the guest holds can outlast it. A clone's images are thrown away.
    pub fn is_disposable(&mut self) -> bool {
        let leads_out = |(_, resource): &(_, HostResource<'_>)| match resource {
            HostResource::Kernel(_) | HostResource::Initrd(_) | HostResource::Image { .. } => false,
            HostResource::Directory(options) => !options.read_only,
            HostResource::Tap { .. }
            | HostResource::UserNetwork { .. }
            | HostResource::Socket(_)
            | HostResource::PciFunction(_) => true,
        };
        matches!(self.source, Source::Restore(_))
            && !self.config.host_resources().iter().any(leads_out)
    }

    pub fn snapshot_origin(&self) -> SnapshotOrigin {
        SnapshotOrigin {
            config: self.config.clone(),
            kernel: self.resources.guest.saved.kernel.clone(),
        }
    }

    /// Lends a restore's working set to an emulated host whose cache for those is `dir`. Returns
    /// `Some` if the set has yet to be recorded.
    pub fn relay_working_set(&mut self, dir: &Path) -> io::Result<Option<RelayedWorkingSet>> {
        let Source::Restore(source) = &mut self.source else { return Ok(None) };
        let id = source.snapshot.state.id;
        if let Some(working_set) = &source.working_set {
            working_set.copy_to(dir, id)?;
        }
        Ok(source.recorder.take().map(|recorder| RelayedWorkingSet {
            recorder,
            dir: dir.into(),
            id,
        }))
    }

    pub fn modules_dir(&self) -> Option<&Path> {
        self.resources.guest.modules.as_ref().map(Modules::dir)
    }

    /// The configuration, with the devices that Turnstile has added.
    pub fn config(&self) -> &VmConfig {
        &self.config
    }

    /// Ends the shares' servers and the network's helper. The emulated host gets others.
    pub fn end_helpers(&mut self) {
        self.resources.virtio.retain(|it| it.opened.server.is_none() && !it.opened.has_helper);
    }

    /// The socket on which the host's programs call the guest by vsock.
    pub fn vsock_listener(&self) -> Option<&UnixListener> {
        self.resources.virtio.iter().find_map(|device| match &device.opened.descriptor {
            Some(Descriptor::Listener(listener)) => Some(listener),
            _ => None,
        })
    }

    /// Each tap, with the guest's MAC address, the MTU and the number of queues.
    pub fn taps(&self) -> impl Iterator<Item = (BorrowedFd<'_>, [u8; 6], u16, u16)> {
        self.resources.virtio.iter().filter_map(|device| match &device.opened.descriptor {
            Some(Descriptor::Tap { queue, mac, mtu, queues }) => {
                Some((queue.as_fd(), *mac, *mtu, *queues))
            }
            _ => None,
        })
    }

    /// The locked images of the disks in the guest's order, and then those of pmem.
    pub fn images(&self) -> impl Iterator<Item = &OpenImage> {
        self.resources.virtio.iter().filter_map(|device| match &device.opened.descriptor {
            Some(Descriptor::Image(image)) => Some(image),
            _ => None,
        })
    }
}

fn read_whole(mut file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}
