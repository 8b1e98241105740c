//! Connections from the guest that end in this process, with no path in the file system.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::{fmt, io};

use turnstile_sys as sys;

use super::packet::Ports;
use super::socket::{self, Socket};

const SECRET_PORTS: Range<u32> = 0xc000_0000..0xffff_0000;

/// Linux lets only a process with `CAP_NET_BIND_SERVICE` bind a port up to this one.
const LAST_PRIVILEGED_PORT: u32 = 1023;

#[derive(Debug)]
struct Expected {
    /// The device's end.
    socket: Socket,
    /// The highest port of the guest's from which the connection may come.
    last_guest_port: u32,
}

/// Makes the connection for a guest that calls a port of the host's, or refuses it.
struct Connector(Box<dyn Fn(u32) -> Option<UnixStream> + Send + Sync>);

impl fmt::Debug for Connector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Connector")
    }
}

/// Joins connections from the guest to sockets of this process. Clones share one device, and do not
/// keep it alive.
#[derive(Clone, Debug)]
pub struct LocalListeners {
    /// The connections by host port, or `None` once the device is gone.
    expected: Arc<Mutex<Option<HashMap<u32, Expected>>>>,
    connector: Arc<OnceLock<Connector>>,
}

impl LocalListeners {
    pub(super) fn open() -> Self {
        Self { expected: Arc::new(Mutex::new(Some(HashMap::new()))), connector: Arc::default() }
    }

    /// Has `connect` called, on the device's thread, for each port whose socket would otherwise be
    /// looked for in the file system. The first call stands.
    pub fn set_connector(
        &self,
        connect: impl Fn(u32) -> Option<UnixStream> + Send + Sync + 'static,
    ) {
        self.connector.get_or_init(|| Connector(Box::new(connect)));
    }

    /// Connects to the host's `port`, whose socket is at `path` unless there is a connector.
    pub(super) fn connect(&self, port: u32, path: &Path) -> Option<Socket> {
        match self.connector.get() {
            Some(Connector(connect)) => connect(port).map(Socket::new),
            None => Socket::connect(&port_path(path, port)).ok(),
        }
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
        self.add(port, u32::MAX)
    }

    /// Does what [`Self::expect_on`] does, for a connection from a privileged port of the guest's.
    /// An ordinary user in the guest can then not take a port that is well known.
    pub fn expect_privileged_on(&self, port: u32) -> io::Result<UnixStream> {
        self.add(port, LAST_PRIVILEGED_PORT)
    }

    fn add(&self, port: u32, last_guest_port: u32) -> io::Result<UnixStream> {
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
        place.insert(Expected { socket: Socket::new(devices), last_guest_port });
        Ok(callers)
    }

    /// Stops expecting a connection to `port`, if none has come.
    pub fn withdraw(&self, port: u32) {
        if let Some(expected) = sys::lock(&self.expected).as_mut() {
            expected.remove(&port);
        }
    }

    pub(super) fn claim(&self, ports: Ports) -> Option<Socket> {
        match sys::lock(&self.expected).as_mut()?.entry(ports.host) {
            Entry::Occupied(entry) if ports.guest <= entry.get().last_guest_port => {
                Some(entry.remove().socket)
            }
            _ => None,
        }
    }

    pub(super) fn close(&self) {
        *sys::lock(&self.expected) = None;
    }
}

/// The socket that a guest reaches by calling the host's `port`, where the device's own is at `path`.
pub fn port_path(path: &Path, port: u32) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    path.push(format!("_{port}"));
    path.into()
}

fn secret_port() -> io::Result<u32> {
    loop {
        let port = u32::from_ne_bytes(sys::random_bytes()?);
        if SECRET_PORTS.contains(&port) {
            return Ok(port);
        }
    }
}
