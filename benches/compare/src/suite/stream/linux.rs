//! An endless stream of socat's in a Linux guest, of which the host meters a stretch.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use turnstile_bare::peer;
use turnstile_bare::step::{Link, Operation};
use turnstile_bare::stream::{GUEST_IP, HOST_IP, PIECE_BYTES, PORT};

use super::{BANDWIDTH, EXITS, MIB, Stream};
use crate::bench::Bench;
use crate::contender::Program;
use crate::metric::Readings;
use crate::scripted::Scripted;
use crate::vmm::{Device, MEMORY_MIB};

const MODULES: [&str; 2] = ["virtio_net", "vmw_vsock_virtio_transport"];

pub fn measure(
    stream: &Stream,
    bench: &Bench,
    program: &Program,
    listener: OwnedFd,
) -> Result<Readings> {
    let guest = Scripted {
        program: "socat",
        modules: &MODULES,
        script: script(stream),
        memory_mib: MEMORY_MIB,
    };
    let mut vm = guest.boot(bench, program, Device::Stream { over: stream.connect.over })?;
    let mut socket = peer::accept(listener).map_err(|_| vm.failure("the guest did not connect"))?;

    let length = Duration::from_millis(bench.millis);
    let exits = || bench.kvm.as_ref().ok().map(|kvm| kvm.exits(vm.pid())).transpose();
    // This also fills the sockets' buffers, after which as much leaves them as enters.
    pump(&mut socket, stream.operation, length / 2)?;
    let (before, start) = (exits()?, Instant::now());
    let mib = pump(&mut socket, stream.operation, length)? as f64 / f64::from(MIB);
    let mut readings = vec![(BANDWIDTH, mib / start.elapsed().as_secs_f64())];
    readings.extend(exits()?.zip(before).map(|(end, start)| (EXITS, (end - start) as f64 / mib)));
    Ok(readings)
}

/// Does the opposite of the guest for a while, and returns how many bytes that moved.
fn pump(socket: &mut File, guest: Operation, length: Duration) -> Result<usize> {
    let (mut buffer, mut bytes, start) = (vec![0; PIECE_BYTES], 0, Instant::now());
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

fn script(stream: &Stream) -> String {
    let (set_up, socket) = match stream.connect.over {
        Link::Net => {
            (format!("/busybox ifconfig eth0 {GUEST_IP} up"), format!("TCP:{HOST_IP}:{PORT}"))
        }
        Link::Vsock => (String::new(), format!("VSOCK-CONNECT:2:{PORT}")),
    };
    let ends = match stream.operation {
        Operation::Read => format!("{socket} OPEN:/dev/null"),
        Operation::Write => format!("OPEN:/dev/zero {socket}"),
    };
    format!("{set_up}\nexec /socat -u -b {PIECE_BYTES} {ends}\n")
}
