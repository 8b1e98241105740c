//! One stream between the bare guest and the host, over the network or vsock: its speed, and what a MiB costs.
//!
//! The network is a tap with one queue, in a namespace of the trial's own, and vsock ends in a Unix
//! socket. The host's end reads or writes 128 KiB at a time. Both ends check every byte.
//!
//! The guest's drivers follow Linux's in their windows, buffer sizes and refills. Unlike Linux, the
//! guest polls, and its receive buffers are all adjacent, which lets Turnstile read them as one.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::thread;

use anyhow::{Context, Result};
use turnstile_bare::step::{Connect, Link, Load, Operation};
use turnstile_bare::{Step, peer, tap};
use turnstile_harness::vmm::Vmm;

use super::load::{self, BANDWIDTH, EXITS_PER_MIB};
use crate::contender::{Group, Runtime};
use crate::experiment::{Experiment, Label, Need, Trial};
use crate::metric::{Metric, Readings};
use crate::target::{Rival, Target};
use crate::vm::{Setup, VSOCK_SOCKET, remove_socket};

const CPU: Metric = Metric::cost("VMM CPU µs/MiB");
const HOST_CPU: Metric = Metric::cost("Host's end µs/MiB");
const KICKS: Metric = Metric::cost("Doorbells/MiB");

const MIB: u32 = 1 << 20;

pub fn suite() -> Vec<Experiment> {
    use Operation::{Read, Write};
    let vsock = Connect { over: Link::Vsock, ..Connect::default() };
    let net = Connect { over: Link::Net, ..vsock };
    let mtu = Connect { tso: false, ..net };
    vec![
        experiment(("net-send", "TCP from the guest, 64 KiB frames"), net, Write),
        experiment(("net-receive", "TCP to the guest, 64 KiB frames"), net, Read),
        experiment(("net-send-mtu", "TCP from the guest, 1,500-byte packets"), mtu, Write),
        experiment(("net-receive-mtu", "TCP to the guest, 1,500-byte packets"), mtu, Read),
        experiment(("vsock-send", "vsock from the guest"), vsock, Write),
        experiment(("vsock-receive", "vsock to the guest"), vsock, Read),
    ]
}

fn experiment(label: Label, connect: Connect, operation: Operation) -> Experiment {
    let metrics = &[BANDWIDTH, CPU, HOST_CPU, KICKS, EXITS_PER_MIB];
    let experiment = Experiment::new(label, Group::Stream, metrics, move |trial| {
        if connect.over == Link::Net {
            return tap::with_tap(|listener| measure(trial, connect, operation, listener.into()))?;
        }
        remove_socket(trial.bench, VSOCK_SOCKET)?;
        let listener = peer::listen_beside(trial.bench.directory(), VSOCK_SOCKET)?;
        measure(trial, connect, operation, listener.into())
    });
    Experiment {
        targets: vec![Target::relative(BANDWIDTH, 1.0, Rival::AnyPeer)],
        // The bare guest's network driver needs firmware that assigns BARs, and qboot assigns none.
        admits: Box::new(|contender| !matches!(contender.runtime, Runtime::Vm(Vmm::Qemu(_)))),
        needs: if connect.over == Link::Net { vec![Need::Root] } else { Vec::new() },
        ..experiment
    }
}

/// The bare-metal guest times its stream, and both ends check every byte.
fn measure(
    trial: Trial<'_>,
    connect: Connect,
    operation: Operation,
    listener: OwnedFd,
) -> Result<Readings> {
    let bench = trial.bench;
    let load = Load {
        operation,
        bytes: MIB,
        millis: bench.millis,
        // Both grow with `--millis`, which a slow host needs more of.
        warm_up_millis: bench.millis / 5,
        settle_millis: (bench.millis / 20).max(10),
        tsc_khz: bench.tsc_khz,
        ..Load::default()
    };
    let host = thread::spawn(move || peer::accept::<File>(listener).and_then(peer::serve));
    let run = load::in_guest(trial, Step::StreamLoad, load, Setup { connect, ..Setup::default() });
    // If the guest failed first, the thread is left to time out.
    if run.is_ok() || host.is_finished() {
        let served = host.join().expect("the host's end does not panic");
        served.with_context(|| match &run {
            Ok(_) => "at the host's end".into(),
            Err(error) => format!("{error:#}; at the host's end"),
        })?;
    }

    let run = run?;
    let mib = run.measured.requests as f64;
    let mut readings = run.costs(CPU, EXITS_PER_MIB, mib);
    readings.push((BANDWIDTH, bench.per_second(mib, run.measured.cycles)));
    readings.push((KICKS, run.measured.kicks as f64 / mib));
    if let Some(time) = run.own_cpu {
        readings.push((HOST_CPU, time.as_secs_f64() * 1e6 / mib));
    }
    Ok(readings)
}
