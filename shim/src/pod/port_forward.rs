//! Carries connections to the pod's loopback on the host, as `kubectl port-forward` makes them, to
//! the guest's.

use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Weak};
use std::{io, thread};

use anyhow::Result;
use turnstile_pod_network::Joined;
use turnstile_sys::{frame, spawn};

use super::client::GuestClient;
use crate::guest::protocol::Role;
use crate::rpc;

/// Serves until `joined` is dropped.
pub fn start(joined: &Joined, client: &Arc<GuestClient>) -> io::Result<()> {
    let listener = joined.listen_on_loopback()?;
    let client = Arc::downgrade(client);
    spawn("port-forward".into(), move || {
        while let Some((stream, port)) = listener.accept() {
            if let Err(error) = forward(stream, port, &client) {
                log::warn!("a connection to port {port} has not reached the guest: {error:#}");
            }
        }
    })
    .map(drop)
}

fn forward(stream: TcpStream, port: u16, client: &Weak<GuestClient>) -> Result<()> {
    let Some(client) = client.upgrade() else { return Ok(()) };
    let [to_guest, from_guest, _] = client.vm.spawn_agent()?;
    frame::send(&to_guest, &Role::Connect(port))?;
    stream.set_nodelay(true)?;
    // A failure in either direction ends the connection, which is all that its peers need to know.
    thread::Builder::new().spawn(move || {
        thread::scope(|scope| {
            let upstream =
                || io::copy(&mut &stream, &mut &to_guest).and(to_guest.shutdown(Shutdown::Write));
            if thread::Builder::new().spawn_scoped(scope, upstream).is_ok() {
                let _ = io::copy(&mut &from_guest, &mut &stream);
            }
            let _ = stream.shutdown(Shutdown::Both);
            rpc::hang_up(&to_guest);
        });
    })?;
    Ok(())
}
