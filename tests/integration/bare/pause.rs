//! `Vm::pause`, on sandboxed VMs in this process. Each test gives its guest a size of memory that no
//! other has, by which it finds that memory.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use turnstile::{Disk, End, Rate, Sandbox, Transport, Vm, VmBuilder, Vsock};
use turnstile_bare::line::Flood;
use turnstile_bare::step::{Amount, Check, Connect, Load};
use turnstile_bare::{Line, Step, command_line, peer};
use turnstile_lab::eventually;

use crate::pick;
use crate::support::*;

/// Long enough for a device that still ran to write to the guest.
const PAUSE: Duration = Duration::from_millis(150);
const PAGE_BYTES: usize = 4096;

fn builder(scratch: &Scratch, memory_mib: u64, steps: &[Step]) -> VmBuilder {
    let builder = Vm::builder().kernel(scratch.path(KERNEL)).cmdline(command_line(steps));
    builder.memory_mib(memory_mib).sandbox(Sandbox::On)
}

/// A copy of the memory of the one guest in this process that has `mib` MiB.
fn guest_memory(mib: u64) -> Vec<u8> {
    let mut starts = Vec::new();
    for mapping in fs::read_to_string("/proc/self/maps").unwrap().lines() {
        let (range, rest) = mapping.split_once(' ').unwrap();
        let (start, end) = range.split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        // A copy that this function made has a header, and so another size.
        if end - start == mib << 20 && start.is_multiple_of(2 << 20) && rest.starts_with("rw") {
            starts.push(start);
        }
    }
    assert_eq!(starts.len(), 1, "mappings of {mib} MiB");
    let mut bytes = vec![0; usize::try_from(mib << 20).unwrap()];
    File::open("/proc/self/mem").unwrap().read_exact_at(&mut bytes, starts[0]).unwrap();
    bytes
}

/// Pauses `vm`, calls `meanwhile`, and checks that the guest's memory stays as it is.
#[track_caller]
fn assert_pause_freezes<T>(vm: &Vm, memory_mib: u64, meanwhile: impl FnOnce() -> T) -> T {
    vm.pause().unwrap();
    let before = guest_memory(memory_mib);
    let result = meanwhile();
    thread::sleep(PAUSE);
    let after = guest_memory(memory_mib);
    assert!(before.iter().any(|byte| *byte != 0), "that is no guest's memory");
    let mut pages = before.chunks(PAGE_BYTES).zip(after.chunks(PAGE_BYTES));
    assert_eq!(pages.position(|(before, after)| before != after), None, "a page has changed");
    result
}

/// Waits for the guest to reset, and returns what it printed.
#[track_caller]
fn finish(vm: &Vm) -> Console {
    let end = eventually("the guest ends", || vm.try_wait());
    assert_eq!(end, End::Reboot, "{}", vm.console_tail());
    Console { stdout: vm.console_tail(), stderr: String::new() }
}

/// The limit keeps a full queue of reads waiting in the device whenever the pause comes.
fn throttled_disk(scratch: &Scratch) -> Disk {
    let rate = Rate::new(NonZeroU64::MIN, Duration::from_millis(10));
    Disk::new(scratch.path(DISK)).direct(true).request_limit(rate)
}

fn wait_for_a_request(vm: &Vm) {
    let requests = || vm.stats().devices[0].total.requests;
    let before = requests();
    eventually("the disk serves requests", || (requests() > before).then_some(()));
}

#[test]
fn reads_in_flight_change_no_byte_of_a_paused_guest_and_none_is_lost() {
    const MEMORY_MIB: u64 = 10;
    const COUNT: u64 = 250;
    let scratch = Scratch::new();
    let load = Step::Load(Load { depth: 32, count: COUNT, check: Check::All, ..Load::default() });
    for transport in [Transport::Pci, Transport::Mmio] {
        let builder = builder(&scratch, MEMORY_MIB, &[load]).transport(transport);
        let vm = builder.disk(throttled_disk(&scratch)).start().unwrap();
        for _ in 0..2 {
            wait_for_a_request(&vm);
            assert_pause_freezes(&vm, MEMORY_MIB, || ());
            vm.resume().unwrap();
        }
        vm.set_limits("disk0", None, None).unwrap();
        assert_eq!(finish(&vm).first(pick!(Measured)).requests, COUNT);
        let total = &vm.stats().devices[0].total;
        assert_eq!((total.requests, total.errors), (COUNT, 0));
    }
}

#[test]
fn what_the_host_sends_to_a_paused_guest_arrives_after_the_resume() {
    const MEMORY_MIB: u64 = 14;
    const BYTES: u64 = 4 << 20;
    let scratch = Scratch::new();
    // The scratch directory's path may be too long for a socket's.
    let sockets = tempfile::tempdir().unwrap();
    let listener = peer::listen_beside(sockets.path(), "vsock").unwrap();
    let steps = [Step::Connect(Connect::default()), Step::Receive(Amount { bytes: BYTES })];
    let vsock = Vsock::new(sockets.path().join("vsock"));
    let vm = builder(&scratch, MEMORY_MIB, &steps).vsock(vsock).start().unwrap();
    let socket: UnixStream = peer::accept(&listener).unwrap();
    eventually("the guest is connected", || vm.console_tail().find("connected"));

    let send = || thread::spawn(move || peer::give(socket, BYTES));
    let sender = assert_pause_freezes(&vm, MEMORY_MIB, send);
    vm.resume().unwrap();
    sender.join().unwrap().unwrap();
    assert_eq!(finish(&vm).first(pick!(Streamed)).bytes, BYTES);
}

#[test]
fn a_paused_vm_can_be_stopped_and_frees_its_image() {
    let scratch = Scratch::new();
    let load = Step::Load(Load { depth: 32, count: u64::MAX, ..Load::default() });
    let with_disk = || builder(&scratch, 18, &[load]).disk(throttled_disk(&scratch));
    let vm = with_disk().start().unwrap();
    wait_for_a_request(&vm);
    vm.pause().unwrap();
    vm.pause().unwrap();
    vm.stop();
    assert_eq!(eventually("the VM ends", || vm.try_wait()), End::Stopped);
    assert!(matches!(vm.resume(), Err(turnstile::Error::Ended(End::Stopped))));
    with_disk().prepare().expect("the image is unlocked");
}

#[test]
fn a_full_console_does_not_hold_up_a_pause_and_loses_no_byte() {
    const LINES: u64 = 1000;
    let scratch = Scratch::new();
    let (reader, writer) = io::pipe().unwrap();
    rustix::pipe::fcntl_setpipe_size(&writer, PAGE_BYTES).unwrap();
    let probe = writer.try_clone().unwrap();
    let vm = builder(&scratch, 22, &[Step::Flood]).console_output(writer).start().unwrap();
    let is_full = || {
        let mut polled = [rustix::event::PollFd::new(&probe, rustix::event::PollFlags::OUT)];
        rustix::event::poll(&mut polled, Some(&Default::default())) == Ok(0)
    };
    eventually("the pipe is full", || is_full().then_some(()));
    for _ in 0..3 {
        // Lets the guest reach the byte that finds no room.
        thread::sleep(Duration::from_millis(20));
        vm.pause().unwrap();
        vm.resume().unwrap();
    }

    let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
    assert_eq!(Line::parse(lines.next().unwrap().trim_end()), Ok(Line::Started));
    for (number, line) in (0..LINES).zip(lines) {
        assert_eq!(Line::parse(line.trim_end()), Ok(Line::Flood(Flood { number })));
    }
}
