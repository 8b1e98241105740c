//! The configuration of the vsock device.

use std::io::ErrorKind;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use turnstile_sys::socket::SocketFile;

use super::device::{DeviceConfig, HostResource};
use crate::Error;

/// The first that is not reserved.
const DEFAULT_CID: u32 = 3;

/// Stream sockets between host and guest, by Firecracker's convention.
///
/// To reach the guest's port 52, connect to the socket, send `CONNECT 52\n` and read a line that
/// starts with `OK`. A guest that connects to the host's port 52 reaches the socket `PATH_52`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Vsock {
    path: PathBuf,
    cid: u32,
}

/// The device as it will be. The agent alone needs no socket.
#[derive(Debug)]
pub(crate) struct OpenVsock {
    pub(crate) cid: u32,
    pub(crate) socket: Option<(UnixListener, PathBuf)>,
    pub(crate) file: Option<SocketFile>,
}

impl Vsock {
    /// Listens at `path`, for this user alone, until the VM ends.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), cid: DEFAULT_CID }
    }

    /// The socket.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The guest's address, from 3, the default. VMs need not have different ones.
    pub fn cid(self, cid: u32) -> Self {
        Self { cid, ..self }
    }

    pub(crate) fn open(&self) -> Result<OpenVsock, Error> {
        let refuse = |problem: String| Error::file("--vsock", &self.path, problem);
        if !(DEFAULT_CID..u32::MAX).contains(&self.cid) {
            return Err(refuse(format!("cid={} is reserved; use 3 or more", self.cid)));
        }
        let (listener, file) = SocketFile::bind(&self.path).map_err(|error| {
            refuse(match error.kind() {
                ErrorKind::AddrInUse => "a file is there, or another program listens there".into(),
                ErrorKind::InvalidFilename => "a socket's path can have at most 108 bytes".into(),
                _ => error.to_string(),
            })
        })?;
        Ok(OpenVsock {
            cid: self.cid,
            socket: Some((listener, self.path.clone())),
            file: Some(file),
        })
    }
}

impl OpenVsock {
    pub(crate) fn for_the_agent() -> Self {
        Self { cid: DEFAULT_CID, socket: None, file: None }
    }
}

impl DeviceConfig for Vsock {
    fn id(&self, _index: usize) -> String {
        "vsock".into()
    }

    fn setting(&self) -> &'static str {
        "--vsock"
    }

    fn host_resource(&mut self) -> Option<HostResource<'_>> {
        Some(HostResource::Socket(&mut self.path))
    }
}
