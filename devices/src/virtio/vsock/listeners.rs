//! Connections from the guest that end in this process, with no path in the file system.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use turnstile_sys as sys;

use super::socket::{self, Socket};

const SECRET_PORTS: Range<u32> = 0xc000_0000..0xffff_0000;

/// Joins connections from the guest to sockets of this process. Clones share one device, and do not
/// keep it alive.
#[derive(Clone, Debug)]
pub struct LocalListeners {
    /// The device's ends by host port, or `None` once the device is gone.
    expected: Arc<Mutex<Option<HashMap<u32, Socket>>>>,
}

impl LocalListeners {
    pub(super) fn open() -> Self {
        Self { expected: Arc::new(Mutex::new(Some(HashMap::new()))) }
    }

    /// Calls [`Self::expect_on`] with a port that no program in the guest can guess.
    pub fn expect(&self) -> io::Result<(u32, UnixStream)> {
        loop {
            let port = secret_port()?;
            match self.expect_on(port) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                outcome => return outcome.map(|stream| (port, stream)),
            }
        }
    }

    /// Returns a stream that will lead to the guest's next connection to `port` of the host.
    ///
    /// Until then it holds what is written to it, through resets of the device too. It reaches its
    /// end of file if the device goes first.
    ///
    /// # Errors
    ///
    /// `AddrInUse` if the port is expected already, and `BrokenPipe` once the device is gone.
    pub fn expect_on(&self, port: u32) -> io::Result<UnixStream> {
        let mut expected = sys::lock(&self.expected);
        let Some(expected) = expected.as_mut() else {
            return Err(io::Error::new(io::ErrorKind::BrokenPipe, "the vsock device is gone"));
        };
        let Entry::Vacant(place) = expected.entry(port) else {
            let message = format!("a connection to vsock port {port} is expected already");
            return Err(io::Error::new(io::ErrorKind::AddrInUse, message));
        };
        let (callers, devices) = UnixStream::pair()?;
        socket::enlarge_send_buffer(&callers);
        place.insert(Socket::new(devices));
        Ok(callers)
    }

    /// Stops expecting a connection to `port`, if none has come.
    pub fn withdraw(&self, port: u32) {
        self.claim(port);
    }

    pub(super) fn claim(&self, port: u32) -> Option<Socket> {
        sys::lock(&self.expected).as_mut()?.remove(&port)
    }

    pub(super) fn close(&self) {
        *sys::lock(&self.expected) = None;
    }
}

fn secret_port() -> io::Result<u32> {
    let mut port = 0_u32;
    while !SECRET_PORTS.contains(&port) {
        // SAFETY: the call writes at most the bytes of `port`, any values of which are valid.
        if unsafe { libc::getrandom((&raw mut port).cast(), size_of::<u32>(), 0) } < 0 {
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
    }
    Ok(port)
}
