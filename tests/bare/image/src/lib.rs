//! A freestanding x86-64 guest that runs the script on its kernel command line.
//!
//! The guest has one thread, runs in ring 3 with interrupts off, and maps every address to itself.

#![cfg(not(test))]
#![no_std]
#![no_main]

mod block;
mod boot;
mod console;
mod cpu;
mod fs;
mod havoc;
mod load;
mod memory;
mod net;
mod pmem;
mod provoke;
mod region;
mod register;
mod snapshot;
mod stream;
mod survey;
mod virtio;
mod vsock;

use core::arch::global_asm;
use core::panic::PanicInfo;

use turnstile_bare_common::FIRST_BYTE;
use turnstile_bare_common::line::Line;
use turnstile_bare_common::step::{Ending, Link, Mount, Open, SCRIPT_PREFIX, STEP_SEPARATOR, Step};

use crate::block::Disk;
use crate::boot::BootInfo;
use crate::fs::Share;
use crate::memory::Heap;
use crate::net::Tcp;
use crate::pmem::Pmem;
use crate::stream::{Connection, Stream};
use crate::vsock::Vsock;

global_asm!(
    include_str!("entry.s"),
    main = sym main,
    COM1 = const console::COM1,
    FIRST_BYTE = const FIRST_BYTE,
    TABLE_FLAGS = const memory::TABLE_FLAGS,
    PAGE_FLAGS = const memory::PAGE_FLAGS,
    options(att_syntax),
);
global_asm!(include_str!("runtime.s"), options(att_syntax));

extern "C" fn main(is_pvh: bool, boot_info: u64) -> ! {
    console::finish_first_line();
    // SAFETY: `entry.s` passes on the address that the VMM gave to that entry point.
    let boot = unsafe {
        if is_pvh { BootInfo::from_pvh(boot_info) } else { BootInfo::from_linux(boot_info) }
    };
    let mut guest = Guest {
        boot: &boot,
        heap: Heap::new(&boot),
        disk: None,
        share: None,
        pmem: None,
        socket: None,
    };
    let script = boot.arguments(SCRIPT_PREFIX).next().unwrap_or("hello");
    for text in script.split_terminator(STEP_SEPARATOR) {
        guest.run(Step::parse(text).unwrap_or_else(|error| panic!("step `{text}`: {error}")));
    }
    cpu::end(Ending::Reset)
}

struct Guest<'a> {
    boot: &'a BootInfo,
    heap: Heap,
    disk: Option<Disk>,
    share: Option<Share>,
    pmem: Option<Pmem>,
    socket: Option<Socket>,
}

enum Socket {
    Tcp(Tcp),
    Vsock(Vsock),
}

impl Guest<'_> {
    fn run(&mut self, step: Step) {
        match step {
            Step::Hello => survey::hello(self.boot, &mut self.heap),
            Step::Touch => survey::touch_memory(self.boot, &mut self.heap),
            Step::Open(open) => self.disk = Some(Disk::open(open, self.boot, &mut self.heap)),
            Step::Request(request) => self.with_disk(block::single::request, request),
            Step::Identify => {
                self.with_disk(|disk, heap, ()| block::single::identify(disk, heap), ())
            }
            Step::BreakRing(how) => self.with_disk(block::single::break_ring, how.by),
            Step::Load(load) => self.with_disk(block::load::run, load),
            Step::Journal(journal) => self.with_disk(block::journal::run, journal),
            Step::Mount(mount) => self.share = Some(Share::mount(mount, self.boot, &mut self.heap)),
            Step::Lookup(lookup) => self.with_share(fs::single::lookup, lookup),
            Step::Getattr => self.with_share(fs::single::getattr, ()),
            Step::OpenFile(open) => self.with_share(fs::single::open, open),
            Step::File(access) => self.with_share(fs::single::transfer, access),
            Step::Map(map) => self.with_share(fs::single::map, map),
            Step::Window(access) => self.with_share(fs::single::access_window, access),
            Step::FileLoad(load) => self.with_share(fs::load::transfers, load),
            Step::LookupLoad(load) => self.with_share(fs::load::lookups, load),
            Step::GetattrLoad(load) => self.with_share(fs::load::getattrs, load),
            Step::Scan(load) => self.with_share(fs::scan::through_ram, load),
            Step::WindowScan(load) => self.with_share(fs::scan::through_window, load),
            Step::Pmem(access) => self.with_pmem(Pmem::access, access),
            Step::FlushPmem => self.with_pmem(Pmem::flush, ()),
            Step::Connect(how) => {
                self.socket = Some(match how.over {
                    Link::Net => Socket::Tcp(net::connect(how, self.boot, &mut self.heap)),
                    Link::Vsock => Socket::Vsock(Vsock::connect(how, self.boot, &mut self.heap)),
                });
            }
            Step::Send(amount) => self.stream().send(amount),
            Step::Receive(amount) => self.stream().receive(amount),
            Step::StreamLoad(load) => self.stream().load(load),
            Step::Provoke(provoke) => provoke::run(provoke, &mut self.heap),
            Step::Havoc(havoc) => havoc::run(havoc, self.boot, &mut self.heap),
            Step::Dirty(dirty) => snapshot::dirty(dirty, &mut self.heap),
            Step::WatchClock => snapshot::watch_clock(),
            Step::Wait => console::wait(),
            Step::Echo => console::echo(),
            Step::Flood => console::flood(),
            Step::Idle => {
                console::print(Line::Idle);
                cpu::halt()
            }
            Step::End(end) => cpu::end(end.by),
        }
    }

    fn stream(&mut self) -> Stream<'_> {
        let connection: &mut dyn Connection = match &mut self.socket {
            Some(Socket::Tcp(tcp)) => tcp,
            Some(Socket::Vsock(vsock)) => vsock,
            None => panic!("there is no connection"),
        };
        Stream::new(connection, &mut self.heap)
    }

    fn with_disk<T>(&mut self, action: fn(&mut Disk, &mut Heap, T), argument: T) {
        let open_first = || Disk::open(Open::default(), self.boot, &mut self.heap);
        let disk = self.disk.get_or_insert_with(open_first);
        action(disk, &mut self.heap, argument);
    }

    fn with_share<T>(&mut self, action: fn(&mut Share, &mut Heap, T), argument: T) {
        let mount_first = || Share::mount(Mount::default(), self.boot, &mut self.heap);
        let share = self.share.get_or_insert_with(mount_first);
        action(share, &mut self.heap, argument);
    }

    fn with_pmem<T>(&mut self, action: fn(&mut Pmem, &mut Heap, T), argument: T) {
        let pmem = self.pmem.get_or_insert_with(|| Pmem::open(self.boot, &mut self.heap));
        action(pmem, &mut self.heap, argument);
    }
}

#[panic_handler]
fn panic(info: &PanicInfo<'_>) -> ! {
    console::print(format_args!("{}{}", Line::Failed(""), info.message()));
    cpu::end(Ending::TripleFault)
}
