//! Each device, with what it needs of the host.

use std::os::unix::net::UnixListener;
use std::process::Command;
use std::sync::{Arc, Once};

use rustix::thread::{UnshareFlags, unshare_unsafe};
use tempfile::NamedTempFile;
use turnstile_devices::power::PowerRegister;
use turnstile_devices::rate_limit::Limits;
use turnstile_devices::serial::{FlowControl, Serial};
use turnstile_devices::virtio::balloon::{Balloon, Granule};
use turnstile_devices::virtio::block::{Block, BlockOptions, Cache, Engine, Image, OpenOptions};
use turnstile_devices::virtio::net::{Net, NetOptions, Pairs, Tap};
use turnstile_devices::virtio::pmem::Pmem;
use turnstile_devices::virtio::rng::Rng;
use turnstile_devices::virtio::vsock::{Vsock, VsockOptions};
use turnstile_devices::window::Window;
use turnstile_mmds::Store;
use turnstile_mmds::testing::SETTINGS;
use turnstile_sys::Event;
use turnstile_sys::threads::Threads;

use crate::Input;
use crate::driver::{access, drive};

const IMAGE_BYTES: u64 = 1 << 20;
const GUEST_CID: u32 = 3;

/// Every device that takes no privilege: queues, registers and PCI configuration space.
pub fn devices(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    input
        .one_of::<fn(&mut Input<'_>)>(&[block, block, vsock, vsock, pmem, entropy, balloon, ports])(
        input,
    );
}

/// The network device. It needs root, for a namespace with nothing but its tap.
pub fn network(bytes: &[u8]) {
    static NAMESPACE: Once = Once::new();
    NAMESPACE.call_once(|| {
        // SAFETY: only unsharing the descriptor table is unsafe, and this does not.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("this target needs root");
        // The host's own stack answers what it can, so that there are frames to receive too.
        for words in ["tuntap add tap0 mode tap multi_queue", "link set tap0 up"] {
            assert!(Command::new("ip").args(words.split(' ')).status().unwrap().success());
        }
    });
    let receive_limits = Limits::default();
    let transmit_limits = Limits::default();
    let options = NetOptions { name: "net".into(), mac: [2; 6], receive_limits, transmit_limits };
    let mut net =
        Net::new(Tap::open("tap0", Pairs::Exactly(2)).unwrap(), options, Threads::default());
    let mut input = Input::new(bytes);
    if input.any() {
        net.serve_metadata(Store::new(0), SETTINGS).unwrap();
    }
    drive::<5>(net, &mut input, |input| match input.any() {
        true => vec![input.below(6), input.below(2), input.below(4), 0],
        false => input.record(12),
    });
}

fn with_image(input: &mut Input<'_>, work: impl FnOnce(Image, &mut Input<'_>)) {
    let file = NamedTempFile::new().unwrap();
    file.as_file().set_len(IMAGE_BYTES).unwrap();
    let options = OpenOptions { read_only: input.below(8) == 1, ..OpenOptions::default() };
    work(Image::open(file.path(), options).unwrap(), input);
    assert_eq!(file.as_file().metadata().unwrap().len(), IMAGE_BYTES);
}

fn block(input: &mut Input<'_>) {
    with_image(input, |image, input| {
        let engine = input.one_of(&[Engine::Threads, Engine::Auto, Engine::Mmap]);
        let options = BlockOptions { engine, cache: Cache::Unsafe, ..BlockOptions::new("disk") };
        drive::<1>(Block::new(image, options, Threads::default()), input, |input| {
            [input.one_of(&[0, 1, 4, 8, 11, 13, 99]), input.number()].map(u64::to_le_bytes).concat()
        });
    });
}

fn pmem(input: &mut Input<'_>) {
    with_image(input, |image, input| {
        let window = Arc::new(Window::new(1 << 33..(1 << 33) + Pmem::ALIGNMENT).unwrap());
        let pmem = Pmem::new("pmem".into(), image, &window, None, Threads::default()).unwrap();
        drive::<1>(pmem, input, |input| input.record(3));
    });
}

fn entropy(input: &mut Input<'_>) {
    drive::<1>(Rng::new("rng".into(), Threads::default()), input, |input| input.record(2));
}

fn balloon(input: &mut Input<'_>) {
    let granule = input.one_of(&[Granule::Page, Granule::HugePage]);
    let balloon = Balloon::new("balloon".into(), granule, Threads::default());
    drive::<4>(balloon, input, |input| input.record(5));
}

fn vsock(input: &mut Input<'_>) {
    let dir = tempfile::tempdir().unwrap();
    let [own, _callee] =
        ["v", "v_1"].map(|name| UnixListener::bind(dir.path().join(name)).unwrap());
    let socket = Some((own, dir.path().join("v")));
    let options = VsockOptions { name: "vsock".into(), guest_cid: GUEST_CID, socket };
    drive::<3>(Vsock::new(options, &Threads::default()).unwrap(), input, |input| {
        let mut usual = |value| if input.below(16) == 1 { input.word() } else { value };
        let route = [usual(GUEST_CID), 0, usual(2), 0, usual(1), usual(1)];
        let kind_and_operation = usual(1) | u32::from(input.below(9)) << 16;
        let rest = [input.word(), kind_and_operation, input.word(), input.word(), input.word()];
        route.into_iter().chain(rest).flat_map(u32::to_le_bytes).collect()
    });
}

fn ports(input: &mut Input<'_>) {
    let serial = Serial::new(Event::new().unwrap(), FlowControl::Rts, drop).unwrap();
    let power = [PowerRegister::i8042, PowerRegister::acpi_sleep, PowerRegister::pvpanic];
    let power = power.map(|new| new(Arc::new(drop)));
    while !input.is_spent() {
        match usize::from(input.below(12)) {
            index @ 0..3 => access(&power[index], input.below(8).into(), input),
            3 => _ = serial.receive(&input.record(32)),
            _ => access(&serial, input.below(8).into(), input),
        }
    }
}
