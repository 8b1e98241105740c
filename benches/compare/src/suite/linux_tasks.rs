//! What I/O costs with a Linux guest. A guest does its tasks in this order, so reads come first.

use turnstile_bare::step::Link::{self, Net, Vsock};
use turnstile_bare::step::Operation::{Read, Write};
use turnstile_harness::vmm::Vmm;

use crate::clock::Clock;
use crate::contender::{Attachment, Contender, Group, Runtime, ShareMode};
use crate::experiment::{Experiment, Label};
use crate::meter::{EPT_VIOLATIONS, USER_EXITS};
use crate::metric::{EXITS, Metric};
use crate::server::{Server, Threads};
use crate::session::{INTERRUPTS, UNITS};
use crate::target::{Rival, Target};
use crate::task::{BLOCK_BYTES, FioJob, Kind, MIB, Task};

pub fn on_disk(clock: Clock) -> Vec<Experiment> {
    let fio = |label, job: FioJob| {
        let metrics = [clock.nanoseconds(), clock.p99(), EXITS, USER_EXITS, INTERRUPTS, UNITS];
        let targets = match job {
            FioJob { is_beside_spinner: true, .. } => vec![no_more(clock.p99())],
            FioJob { depth: 1, .. } => lead(clock, 1.15, &[]),
            _ => lead(clock, 1.25, &[EXITS, INTERRUPTS]),
        };
        Experiment { targets, ..Experiment::in_linux(label, Group::Disk, &metrics, Task::Fio(job)) }
    };
    let singly =
        |operation, depth| FioJob { operation, depth, is_batched: false, is_beside_spinner: false };
    let batched = |operation, depth| FioJob { is_batched: true, ..singly(operation, depth) };
    let beside_spinner = FioJob { is_beside_spinner: true, ..singly(Read, 1) };
    vec![
        fio(("fio-read-1", "fio: 4 KiB read, depth 1"), singly(Read, 1)),
        fio(("fio-read-4", "fio: 4 KiB read, depth 4"), singly(Read, 4)),
        fio(("fio-read-4-batch", "fio: 4 KiB read, batches of 4"), batched(Read, 4)),
        fio(("fio-read-32", "fio: 4 KiB read, depth 32"), singly(Read, 32)),
        fio(("fio-read-32-batch", "fio: 4 KiB read, batches of 32"), batched(Read, 32)),
        fio(("fio-read-busy", "fio: 4 KiB read beside a busy thread"), beside_spinner),
        fio(("fio-write-1", "fio: 4 KiB write, depth 1"), singly(Write, 1)),
        fio(("fio-write-4", "fio: 4 KiB write, depth 4"), singly(Write, 4)),
        fio(("fio-write-4-batch", "fio: 4 KiB write, batches of 4"), batched(Write, 4)),
        fio(("fio-write-32", "fio: 4 KiB write, depth 32"), singly(Write, 32)),
        fio(("fio-write-32-batch", "fio: 4 KiB write, batches of 32"), batched(Write, 32)),
    ]
}

pub fn on_share(clock: Clock) -> Vec<Experiment> {
    let share = |label, task| Experiment {
        targets: lead(clock, 1.25, &[]),
        admits: Box::new(move |contender| match contender.attachment {
            // With one CPU, a pool only adds a switch between threads.
            Attachment::Served(Server::C(Threads::Pool) | Server::Rust(Threads::Pool))
                if clock == Clock::Instructions =>
            {
                false
            }
            Attachment::Served(_) => contender.runtime != Runtime::Vm(Vmm::TURNSTILE),
            _ => contender.missing_remedy().is_none(),
        }),
        ..experiment(clock, label, Group::Share, task)
    };
    vec![
        share(("share-read-4k", "Linux on a share: 4 KiB read"), Task::FileIo(Read, BLOCK_BYTES)),
        share(("share-read-1m", "Linux on a share: 1 MiB read"), Task::FileIo(Read, MIB)),
        share(
            ("share-write-4k", "Linux on a share: 4 KiB write"),
            Task::FileIo(Write, BLOCK_BYTES),
        ),
        share(("share-write-1m", "Linux on a share: 1 MiB write"), Task::FileIo(Write, MIB)),
        share(("share-walk", "Linux on a share: walking a tree, a file"), Task::Walk),
        share(("share-unpack", "Linux on a share: unpacking a tree, a file"), Task::Unpack),
    ]
}

pub fn on_mappings(clock: Clock) -> Vec<Experiment> {
    let pages = Kind::Mapping.data_bytes() / BLOCK_BYTES;
    let metrics = [EPT_VIOLATIONS, clock.nanoseconds(), EXITS, USER_EXITS, UNITS];
    let mapping = |label, task| Experiment {
        // A hundredth of one violation for each page.
        targets: vec![Target::absolute(EPT_VIOLATIONS, (pages / 100) as f64)],
        // No peer has DAX.
        admits: Box::new(|contender| {
            contender.attachment == Attachment::Share(ShareMode::Default)
                && contender.runtime == Runtime::Vm(Vmm::TURNSTILE)
        }),
        ..Experiment::in_linux(label, Group::Share, &metrics, task)
    };
    vec![
        mapping(("pmem-read", "Linux reads 256 MiB of pmem, a MiB"), Task::ReadPmem),
        mapping(("dax-write", "Linux writes 256 MiB through DAX, a MiB"), Task::WriteDax),
    ]
}

pub fn on_sockets(clock: Clock) -> Vec<Experiment> {
    let socket = |label, task: Task| Experiment {
        targets: lead(clock, 1.1, &[EXITS]),
        admits: Box::new(move |contender| task.link().is_some_and(|it| reaches(contender, it))),
        ..experiment(clock, label, Group::Stream, task)
    };
    vec![
        socket(("socket-tcp-send", "TCP from Linux, a MiB"), Task::Stream(Net, Write)),
        socket(("socket-tcp-receive", "TCP to Linux, a MiB"), Task::Stream(Net, Read)),
        socket(
            ("socket-tcp-rr", "TCP with Linux, a request and its response"),
            Task::RoundTrips(Net),
        ),
        socket(("socket-vsock-send", "vsock from Linux, a MiB"), Task::Stream(Vsock, Write)),
        socket(("socket-vsock-receive", "vsock to Linux, a MiB"), Task::Stream(Vsock, Read)),
        socket(
            ("socket-vsock-rr", "vsock with Linux, a request and its response"),
            Task::RoundTrips(Vsock),
        ),
    ]
}

/// QEMU's vsock ends in the host's kernel, and not in a Unix socket.
fn reaches(contender: &Contender, link: Link) -> bool {
    link == Net || !matches!(contender.runtime, Runtime::Vm(Vmm::Qemu(_)))
}

fn experiment(clock: Clock, label: Label, group: Group, task: Task) -> Experiment {
    let metrics = [clock.nanoseconds(), EXITS, USER_EXITS, INTERRUPTS, UNITS];
    Experiment::in_linux(label, group, &metrics, task)
}

/// Turnstile is to be so many `times` as fast as the best peer, with no more of the `costs`.
fn lead(clock: Clock, times: f64, costs: &[Metric]) -> Vec<Target> {
    let mut targets = vec![Target::relative(clock.nanoseconds(), 1.0 / times, Rival::AnyPeer)];
    targets.extend(costs.iter().copied().map(no_more));
    targets.push(Target::NO_WAITING);
    targets.extend(Target::for_counters(clock.nanoseconds()));
    targets
}

fn no_more(cost: Metric) -> Target {
    Target::relative(cost, 1.0, Rival::AnyPeer)
}
