//! The guest's end of a connection that was made to the pod's loopback on the host.

use std::fs::File;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::{io, thread};

/// Returns when the server has hung up.
pub fn relay(port: u16, mut from_host: File, mut to_host: File) -> io::Result<()> {
    let addresses: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let mut server = TcpStream::connect(&addresses[..])?;
    server.set_nodelay(true)?;
    let mut to_server = server.try_clone()?;
    thread::Builder::new().spawn(move || {
        io::copy(&mut from_host, &mut to_server).and(to_server.shutdown(Shutdown::Write))
    })?;
    io::copy(&mut server, &mut to_host).map(drop)
}
