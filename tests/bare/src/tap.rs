//! A network with nothing on it but the host's end of the guest's link.

use std::net::TcpListener;
use std::process::Command;
use std::{io, panic, thread};

use rustix::net::sockopt::set_tcp_congestion;
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::stream::{GUEST_IP, GUEST_MAC, HOST_IP, HOST_MAC, PORT};

/// The name of the tap.
pub const TAP: &str = "tap0";

/// Runs `work` on a thread in a new network namespace, which has [`TAP`] and the socket that the
/// guest connects to. The processes that it starts are there too. This needs root, and `ip`.
pub fn with_tap<T: Send>(work: impl FnOnce(TcpListener) -> T + Send) -> io::Result<T> {
    let inside = || {
        // SAFETY: the descriptor table stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.map_err(|error| {
            io::Error::other(format!("cannot make a network namespace, which needs root: {error}"))
        })?;
        ip(&format!("tuntap add {TAP} mode tap"))?;
        ip(&format!("link set {TAP} address {} up", mac(HOST_MAC)))?;
        ip(&format!("address add {HOST_IP}/24 dev {TAP}"))?;
        ip(&format!("neighbour add {GUEST_IP} lladdr {} dev {TAP}", mac(GUEST_MAC)))?;
        let listener = TcpListener::bind((HOST_IP, PORT))?;
        // Hosts differ in their default, and BBR's pacing would be measured in place of the device.
        set_tcp_congestion(&listener, "cubic")?;
        Ok(work(listener))
    };
    thread::scope(|scope| scope.spawn(inside).join()).unwrap_or_else(|it| panic::resume_unwind(it))
}

/// A hardware address as programs take it.
pub fn mac(address: [u8; 6]) -> String {
    address.map(|byte| format!("{byte:02x}")).join(":")
}

fn ip(arguments: &str) -> io::Result<()> {
    let failure = |why| io::Error::other(format!("`ip {arguments}` failed: {why}"));
    let output = Command::new("ip").args(arguments.split(' ')).output();
    let output = output.map_err(|error| failure(error.to_string()))?;
    if !output.status.success() {
        return Err(failure(String::from_utf8_lossy(&output.stderr).trim_end().into()));
    }
    Ok(())
}
