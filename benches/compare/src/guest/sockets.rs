//! The tasks on TCP and vsock. Each has a connection of its own to the host.

use std::fs::File;
use std::io;
use std::net::TcpStream;
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::net::{AddressFamily, SocketType, socket};
use turnstile_bare::step::{Link, Operation};
use turnstile_bare::stream::{GUEST_IP, HOST_IP, Order, PORT};

use super::window;
use crate::exchange::Exchange;
use crate::task::{MIB, Window};

/// Several times what the sockets' buffers hold, so that most of a burst is a steady stream.
const BURST_MIB: usize = 16;

pub fn bring_up_network() -> Result<()> {
    let address = GUEST_IP.to_string();
    let status =
        Command::new("/bin/busybox").args(["ifconfig", "eth0", &address, "up"]).status()?;
    ensure!(status.success(), "ifconfig: {status}");
    Ok(())
}

pub fn stream(link: Link, operation: Operation, length: Duration) -> Result<Window> {
    let bytes = (BURST_MIB * MIB) as u64;
    let order = match operation {
        Operation::Read => Order { take: 0, give: bytes },
        // The answer tells that the last byte has arrived.
        Operation::Write => Order { take: bytes, give: 1 },
    };
    repeat(link, order, BURST_MIB, length)
}

pub fn round_trips(link: Link, length: Duration) -> Result<Window> {
    repeat(link, Order { take: 0, give: 1 }, 1, length)
}

fn repeat(link: Link, order: Order, units: usize, length: Duration) -> Result<Window> {
    let mut exchange = Exchange::new(File::from(connect(link).context("cannot reach the host")?));
    // The first step opens the windows and touches the buffers, and so is far slower than the rest.
    exchange.order(order)?;
    let window = window::repeat(length, units, || exchange.order(order))?;
    exchange.order(Order::LAST)?;
    Ok(window)
}

fn connect(link: Link) -> Result<OwnedFd> {
    if link == Link::Net {
        let stream = TcpStream::connect((HOST_IP, PORT))?;
        stream.set_nodelay(true)?;
        return Ok(stream.into());
    }
    let socket = socket(AddressFamily::VSOCK, SocketType::STREAM, None)?;
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK.try_into()?,
        svm_reserved1: 0,
        svm_port: PORT.into(),
        svm_cid: libc::VMADDR_CID_HOST,
        svm_zero: [0; 4],
    };
    let bytes = size_of_val(&address).try_into()?;
    // SAFETY: the call reads the address, whose size it is told.
    let status = unsafe { libc::connect(socket.as_raw_fd(), (&raw const address).cast(), bytes) };
    ensure!(status == 0, io::Error::last_os_error());
    Ok(socket)
}
