//! The host's side of the tasks on TCP and vsock.

use std::fs::File;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::thread;

use anyhow::{Context, Result};
use itertools::Itertools;
use rustix::net::sockopt::set_tcp_nodelay;
use turnstile_bare::step::Link;
use turnstile_bare::{peer, tap};
use turnstile_harness::vmm::Device;

use super::Outcome;
use crate::exchange::Exchange;
use crate::experiment::Trial;
use crate::task::Task;
use crate::vm::{VSOCK_SOCKET, remove_socket, stream_device};

/// Boots the guest in a network namespace of its own, and answers each of its connections.
pub fn serve(
    trial: Trial<'_>,
    tasks: &[Task],
    boot: impl FnOnce(Vec<Device>) -> Result<Vec<Outcome>> + Send,
) -> Result<Vec<Outcome>> {
    let links: Vec<_> = tasks.iter().filter_map(|task| task.link()).collect();
    let devices = links.iter().copied().dedup().map(stream_device).collect();
    remove_socket(trial.bench, VSOCK_SOCKET)?;
    let vsock = peer::listen_beside(trial.bench.directory(), VSOCK_SOCKET)?;
    tap::with_tap(|tcp| {
        let host = thread::spawn(move || answer(&links, &tcp, &vsock));
        // If the guest fails, the thread is left to time out.
        let outcomes = boot(devices)?;
        host.join().expect("the host's end does not panic").context("at the host's end")?;
        Ok(outcomes)
    })?
}

fn answer(links: &[Link], tcp: &TcpListener, vsock: &UnixListener) -> Result<()> {
    // Each connection inherits this.
    set_tcp_nodelay(tcp, true)?;
    for link in links {
        let socket: File = match link {
            Link::Net => peer::accept(tcp)?,
            Link::Vsock => peer::accept(vsock)?,
        };
        Exchange::new(socket).serve()?;
    }
    Ok(())
}
