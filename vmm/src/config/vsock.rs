//! The configuration of the vsock device.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use turnstile_devices::virtio::vsock::{self, Linger, LocalListeners, VsockOptions};
use turnstile_sys::sandbox::DevicePolicy;
use turnstile_sys::socket::SocketFile;

use super::device::{BuiltDevice, Descriptor, DeviceConfig, HostResource, OpenContext, OpenDevice};
use crate::error::{Context, Error};

/// The first address that is not reserved.
const DEFAULT_CID: u32 = 3;

/// Stream sockets between host and guest, by Firecracker's convention.
///
/// To reach the guest's port 52, connect to the socket, send `CONNECT 52\n` and read a line that
/// starts with `OK`. A guest that connects to the host's port 52 reaches the socket `PATH_52`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Vsock {
    /// `None` if the device serves only the agent.
    path: Option<PathBuf>,
    cid: u32,
}

/// The parts of the device that the VM's owner keeps.
pub(crate) struct VsockHostSide {
    pub(crate) listeners: LocalListeners,
    pub(crate) linger: Arc<Linger>,
    pub(crate) socket_file: Option<SocketFile>,
}

impl Vsock {
    /// Listens at `path`, for this user alone, until the VM ends.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: Some(path.into()), cid: DEFAULT_CID }
    }

    pub(crate) fn without_socket() -> Self {
        Self { path: None, cid: DEFAULT_CID }
    }

    /// This socket for a restored guest, which has `saved`.
    pub(crate) fn in_place_of(self, saved: &Self) -> Self {
        if self.cid == DEFAULT_CID { self.cid(saved.cid) } else { self }
    }

    /// The socket.
    pub fn path(&self) -> &Path {
        self.path.as_deref().unwrap_or(Path::new(""))
    }

    /// The guest's address, from 3, the default. VMs need not have different ones.
    pub fn cid(self, cid: u32) -> Self {
        Self { cid, ..self }
    }
}

impl DeviceConfig for Vsock {
    fn id(&self, _index: usize) -> String {
        "vsock".into()
    }

    fn setting(&self) -> &'static str {
        "--vsock"
    }

    fn guest_modules(&self) -> &'static [&'static str] {
        &["vmw_vsock_virtio_transport"]
    }

    fn policy(&self) -> &'static DevicePolicy {
        if self.path.is_some() { &vsock::POLICY_WITH_CONNECT } else { &vsock::POLICY }
    }

    fn host_resource(&mut self) -> Option<HostResource<'_>> {
        self.path.as_mut().map(HostResource::Socket)
    }

    fn check(&self, setting: &'static str, _taken: &mut BTreeSet<String>) -> Result<(), Error> {
        if !(DEFAULT_CID..u32::MAX).contains(&self.cid) {
            let problem = format!("cid={} is reserved; use 3 or more", self.cid);
            return Err(Error::file(setting, self.path(), problem));
        }
        Ok(())
    }

    fn open(&self, context: OpenContext<'_>) -> Result<OpenDevice, Error> {
        let mut options =
            VsockOptions { name: context.id.into(), guest_cid: self.cid, socket: None };
        let mut socket_file = None;
        let mut descriptor = None;
        if let Some(path) = &self.path {
            let (listener, file) = bind(path).map_err(|mut problem| {
                if context.saved.is_some() {
                    problem += "; each clone needs a socket of its own, which --vsock names";
                }
                Error::file(context.setting, path, problem)
            })?;
            descriptor = Some(Descriptor::Listener(listener.try_clone().context("open --vsock")?));
            options.socket = Some((listener, path.clone()));
            socket_file = Some(file);
        }
        let device = OpenDevice::new(move |vm| {
            let device = vsock::Vsock::new(options, vm.threads)?;
            let host_side = VsockHostSide {
                listeners: device.local_listeners(),
                linger: device.linger(),
                socket_file,
            };
            Ok(BuiltDevice { host_side: Some(Box::new(host_side)), ..BuiltDevice::new(device) })
        });
        Ok(OpenDevice { descriptor, ..device })
    }
}

fn bind(path: &Path) -> Result<(UnixListener, SocketFile), String> {
    SocketFile::bind(path).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => "a file is there, or another program listens there".into(),
        ErrorKind::InvalidFilename => "a socket's path can have at most 108 bytes".into(),
        _ => error.to_string(),
    })
}
