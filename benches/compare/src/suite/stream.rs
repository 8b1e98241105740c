//! One stream between guest and host, over the network or vsock: its speed, and what a MiB costs.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use turnstile_bare::step::{Connect, Link, Load, Operation};
use turnstile_bare::stream::{GUEST_IP, HOST_IP, PIECE_BYTES, PORT};
use turnstile_bare::{Step, peer, tap};
use turnstile_harness::program::Program;

use super::load::{self, BANDWIDTH, EXITS_PER_MIB};
use crate::contender::Group;
use crate::experiment::{Experiment, Label, Need, Trial};
use crate::metric::{Metric, Readings};
use crate::scripted::Scripted;
use crate::target::{Rival, Target};
use crate::vm::{MEMORY_MIB, Setup, VSOCK_SOCKET, remove_socket, stream_device};

const CPU: Metric = Metric::cost("VMM CPU µs/MiB");
const HOST_CPU: Metric = Metric::cost("Host's end µs/MiB");
const KICKS: Metric = Metric::cost("Doorbells/MiB");

const MIB: u32 = 1 << 20;

/// Measures while the guest does the operation, given the socket that it connects to.
type Measure = fn(Trial<'_>, Connect, Operation, OwnedFd) -> Result<Readings>;

pub fn suite() -> Vec<Experiment> {
    use Operation::{Read, Write};
    let vsock = Connect { over: Link::Vsock, ..Connect::default() };
    let net = Connect { over: Link::Net, ..vsock };
    let mtu = Connect { tso: false, ..net };
    let bare = |label, connect, operation| experiment(label, connect, operation, with_bare_guest);
    let linux = |label, connect, operation| {
        let mut experiment = experiment(label, connect, operation, with_socat);
        experiment.needs.insert(0, Need::Kernel);
        experiment
    };
    vec![
        bare(("net-send", "TCP from the guest, 64 KiB frames"), net, Write),
        bare(("net-receive", "TCP to the guest, 64 KiB frames"), net, Read),
        bare(("net-send-mtu", "TCP from the guest, 1,500-byte packets"), mtu, Write),
        bare(("net-receive-mtu", "TCP to the guest, 1,500-byte packets"), mtu, Read),
        bare(("vsock-send", "vsock from the guest"), vsock, Write),
        bare(("vsock-receive", "vsock to the guest"), vsock, Read),
        linux(("socat-net-send", "TCP from Linux"), net, Write),
        linux(("socat-net-receive", "TCP to Linux"), net, Read),
        linux(("socat-vsock-send", "vsock from Linux"), vsock, Write),
        linux(("socat-vsock-receive", "vsock to Linux"), vsock, Read),
    ]
}

fn experiment(
    label: Label,
    connect: Connect,
    operation: Operation,
    measure: Measure,
) -> Experiment {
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
        needs: if connect.over == Link::Net { vec![Need::Root] } else { Vec::new() },
        ..experiment
    }
}

/// The bare-metal guest times its stream, and both ends check every byte.
fn with_bare_guest(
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

/// socat in a Linux guest streams without end, and the host meters a stretch of that.
fn with_socat(
    trial: Trial<'_>,
    connect: Connect,
    operation: Operation,
    listener: OwnedFd,
) -> Result<Readings> {
    let guest = Scripted {
        program: Program::SOCAT,
        modules: &["virtio_net", "vmw_vsock_virtio_transport"],
        script: socat_script(connect.over, operation),
        memory_mib: MEMORY_MIB,
    };
    let mut vm = guest.boot(trial, stream_device(connect.over))?;
    let mut socket = peer::accept(listener).map_err(|_| vm.failure("the guest did not connect"))?;

    let length = Duration::from_millis(trial.bench.millis);
    // The warm-up also fills the sockets' buffers, after which as much leaves them as enters.
    transfer(&mut socket, operation, length / 2)?;
    let before = trial.bench.exits(vm.pid())?;
    let start = Instant::now();
    let mib = transfer(&mut socket, operation, length)? as f64 / f64::from(MIB);
    let mut readings = vec![(BANDWIDTH, mib / start.elapsed().as_secs_f64())];
    if let (Some(before), Some(after)) = (before, trial.bench.exits(vm.pid())?) {
        readings.push((EXITS_PER_MIB, (after - before) as f64 / mib));
    }
    Ok(readings)
}

/// Does the opposite of the guest for a while, and returns how many bytes that moved.
fn transfer(socket: &mut File, guest: Operation, length: Duration) -> Result<usize> {
    let mut buffer = vec![0; PIECE_BYTES];
    let mut bytes = 0;
    let start = Instant::now();
    while start.elapsed() < length {
        let moved = match guest {
            Operation::Read => socket.write(&buffer)?,
            Operation::Write => socket.read(&mut buffer)?,
        };
        ensure!(moved != 0, "the guest ended the stream");
        bytes += moved;
    }
    Ok(bytes)
}

fn socat_script(link: Link, operation: Operation) -> String {
    let socket = match link {
        Link::Net => format!("TCP:{HOST_IP}:{PORT}"),
        Link::Vsock => format!("VSOCK-CONNECT:2:{PORT}"),
    };
    let socat = match operation {
        Operation::Read => format!("exec /socat -u -b {PIECE_BYTES} {socket} OPEN:/dev/null\n"),
        Operation::Write => format!("exec /socat -u -b {PIECE_BYTES} OPEN:/dev/zero {socket}\n"),
    };
    if link == Link::Net { format!("/busybox ifconfig eth0 {GUEST_IP} up\n{socat}") } else { socat }
}
