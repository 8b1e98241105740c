//! The connection on which the host gives its orders, which every restore breaks.

use std::fs::File;
use std::io;
use std::iter::Cycle;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use turnstile_init::protocol::{self, CONTROL_PORT, HOST_LIMIT, Order, VERSION};

use super::vsock;

/// The agent's own ports, which only a privileged process can bind. Each connection takes the next,
/// because the host's reset of the last one may still be on its way.
const SOURCE_PORTS: RangeInclusive<u32> = 512..=1023;

pub struct Control {
    socket: File,
    source_ports: Cycle<RangeInclusive<u32>>,
}

impl Control {
    pub fn connect() -> Result<Self> {
        let mut source_ports = SOURCE_PORTS.cycle();
        let socket = connect(&mut source_ports)
            .context("cannot reach the host; the kernel needs CONFIG_VIRTIO_VSOCKETS")?;
        Ok(Self { socket, source_ports })
    }

    /// Waits for an order. Returns `None` if the connection was lost, and a new one has been made.
    pub fn next_order(&mut self) -> Result<Option<Order>> {
        match protocol::receive(&self.socket, HOST_LIMIT) {
            Ok(order) => Ok(Some(order)),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                Err(error).context("cannot understand the host")
            }
            Err(_) => {
                self.socket = connect(&mut self.source_ports).context("lost the host")?;
                Ok(None)
            }
        }
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// A port may be in use, and a snapshot in the middle of a call looks like a refusal. So only a
/// failure from every port is final.
fn connect(source_ports: &mut Cycle<RangeInclusive<u32>>) -> io::Result<File> {
    let mut last_error = io::ErrorKind::AddrInUse.into();
    for source_port in source_ports.take(SOURCE_PORTS.count()) {
        let greeted = vsock::connect_from(source_port, CONTROL_PORT).and_then(|socket| {
            protocol::send(&socket, &VERSION)?;
            Ok(socket)
        });
        match greeted {
            Ok(socket) => return Ok(socket),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}
