//! One stream between guest and host, over the network or vsock: its speed, and what a MiB costs.

mod bare;
mod linux;

use std::fs;
use std::os::fd::OwnedFd;

use anyhow::Result;
use rustix::process::geteuid;
use turnstile_bare::step::Operation::{Read, Write};
use turnstile_bare::step::{Connect, Link, Operation};
use turnstile_bare::{peer, tap};

use super::Experiment;
use crate::bench::Bench;
use crate::contender::Contender;
use crate::metric::{Metric, Readings};
use crate::options::Options;
use crate::roster::Field;
use crate::target::{Rival, Target};
use crate::vmm::VSOCK_SOCKET;

const BANDWIDTH: Metric = Metric::gain("MiB/s");
const CPU: Metric = Metric::cost("VMM CPU µs/MiB");
const HOST_CPU: Metric = Metric::cost("Host's end µs/MiB");
const KICKS: Metric = Metric::cost("Doorbells/MiB");
const EXITS: Metric = Metric::cost("Exits/MiB");

const MIB: u32 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Guest {
    Bare,
    Linux,
}

struct Stream {
    name: &'static str,
    title: &'static str,
    guest: Guest,
    connect: Connect,
    /// What the guest does.
    operation: Operation,
}

pub fn suite() -> Vec<Box<dyn Experiment>> {
    let vsock = Connect { over: Link::Vsock, ..Connect::default() };
    let net = Connect { over: Link::Net, ..vsock };
    let mtu = Connect { tso: false, ..net };
    let stream = |guest| {
        move |name, title, connect, operation| {
            Box::new(Stream { name, title, guest, connect, operation }) as _
        }
    };
    let (bare, linux) = (stream(Guest::Bare), stream(Guest::Linux));
    vec![
        bare("net-send", "TCP from the guest, 64 KiB frames", net, Write),
        bare("net-receive", "TCP to the guest, 64 KiB frames", net, Read),
        bare("net-send-mtu", "TCP from the guest, 1,500-byte packets", mtu, Write),
        bare("net-receive-mtu", "TCP to the guest, 1,500-byte packets", mtu, Read),
        bare("vsock-send", "vsock from the guest", vsock, Write),
        bare("vsock-receive", "vsock to the guest", vsock, Read),
        linux("socat-net-send", "TCP from Linux", net, Write),
        linux("socat-net-receive", "TCP to Linux", net, Read),
        linux("socat-vsock-send", "vsock from Linux", vsock, Write),
        linux("socat-vsock-receive", "vsock to Linux", vsock, Read),
    ]
}

impl Experiment for Stream {
    fn name(&self) -> &'static str {
        self.name
    }

    fn title(&self) -> &'static str {
        self.title
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![BANDWIDTH, CPU, HOST_CPU, KICKS, EXITS]
    }

    fn targets(&self) -> Vec<Target> {
        vec![Target::relative(BANDWIDTH, 1.0, Rival::AnyPeer)]
    }

    fn field(&self) -> Field {
        Field::Stream
    }

    fn missing_flag(&self, options: &Options) -> Option<&'static str> {
        if self.guest == Guest::Linux && options.kernel.is_none() {
            return Some("--kernel");
        }
        (self.connect.over == Link::Net && !geteuid().is_root()).then_some("sudo")
    }

    fn trial(&self, bench: &Bench, contender: &Contender, _: u64) -> Result<Readings> {
        let program = contender.program.as_ref().expect("only VMMs are admitted");
        let measure = |listener: OwnedFd| match self.guest {
            Guest::Bare => bare::measure(self, bench, program, listener),
            Guest::Linux => linux::measure(self, bench, program, listener),
        };
        match self.connect.over {
            Link::Net => tap::with_tap(|listener| measure(listener.into()))?,
            Link::Vsock => {
                // The last VMM was killed.
                let _ = fs::remove_file(bench.directory().join(VSOCK_SOCKET));
                measure(peer::listen_beside(bench.directory(), VSOCK_SOCKET)?.into())
            }
        }
    }
}
