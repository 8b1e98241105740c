//! Random values in every port, register and ring, and resets in the midst of I/O.
//!
//! The step spares only the ports that end a run, and keeps the devices' writes away from its own code.

use turnstile_bare_common::random::Random;
use turnstile_bare_common::step::Havoc;

use crate::boot::BootInfo;
use crate::cpu::now;
use crate::memory::{Buffer, Heap, PAGE_BYTES};
use crate::register::Register;
use crate::virtio::{Device, Doorbell};

/// Network, block, entropy, vsock, file system and pmem.
const KINDS: [u16; 6] = [1, 2, 4, 19, 26, 27];
const ENDING_PORTS: [u16; 3] = [0x64, 0x505, 0x600];

const BARS: u64 = 0xc000_0000;
const ECAM: u64 = 0xe000_0000;
const MMIO_DEVICES: u64 = 0xe100_0000;
const SLOTS: usize = 8;
/// The command register, and the first BAR.
const DECODING: [u32; 3] = [0x10, 0x14, 0x04];

const QUEUES: usize = 3;
const QUEUE_SIZE: u16 = 64;
const DATA_BYTES: u32 = 4 << 20;

struct Fuzzer {
    random: Random,
    /// For each queue its table, and its available and used rings.
    rings: [[Buffer; 3]; QUEUES],
    data: Buffer,
}

pub fn run(havoc: Havoc, boot: &BootInfo, heap: &mut Heap) {
    let devices = KINDS.map(|kind| Device::find(kind, 0, 0, boot, heap));
    for start in [BARS, ECAM, MMIO_DEVICES] {
        heap.map(start..start + (2 << 20));
    }
    let rings = [(); QUEUES].map(|()| [(); 3].map(|()| heap.allocate(PAGE_BYTES)));
    // Last, so that a long buffer overruns nothing.
    let mut fuzzer =
        Fuzzer { random: Random::new(havoc.seed), rings, data: heap.allocate(DATA_BYTES) };
    let config = |slot: usize, at| Register::Memory(ECAM + ((slot as u64) << 15)).at(at);
    let original: [_; SLOTS] =
        core::array::from_fn(|slot| DECODING.map(|at| config(slot, at).read32()));

    for port in 0..=u16::MAX {
        fuzzer.access_randomly(Register::Port(port));
    }
    let deadline = now() + havoc.millis * havoc.tsc_khz;
    while now() < deadline {
        for device in devices.iter().flatten() {
            for (slot, values) in original.iter().enumerate() {
                for (at, &value) in DECODING.into_iter().zip(values) {
                    config(slot, at).write32(value);
                }
            }
            fuzzer.exercise(device);
        }
    }
}

impl Fuzzer {
    /// Starts the device and gives it work. The next start is the reset.
    fn exercise(&mut self, device: &Device) {
        device.negotiate(self.random.below(u64::MAX));
        let mut doorbells = [None; QUEUES];
        for ((index, rings), doorbell) in (0..).zip(&mut self.rings).zip(&mut doorbells) {
            let (max_size, bell) = device.select_queue(index);
            if max_size > 0 {
                rings[1].store(0, 0_u32);
                device.enable_queue(QUEUE_SIZE, rings.each_ref().map(Buffer::address));
                *doorbell = Some(bell);
            }
        }
        device.start();
        for (index, doorbell) in (0..).zip(doorbells) {
            if let Some(doorbell) = doorbell {
                self.fill_queue(index, doorbell);
            }
        }
        for _ in 0..self.random.below(24) {
            let register = self.register();
            self.access_randomly(register);
        }
    }

    /// Fills a queue with block requests, and then corrupts a few of their fields.
    fn fill_queue(&mut self, index: u16, doorbell: Doorbell) {
        let Self { random, rings, data } = self;
        let [table, available, _] = &mut rings[usize::from(index)];
        let count = QUEUE_SIZE / 3;
        for request in 0..count {
            let head = 3 * request;
            let header = 16 * u32::from(request);
            let kind = [0_u64, 1, 1, 4, 8, 11, 13, 99][pick(random, 8) as usize];
            data.store(header, kind);
            data.store(header + 8, random.below(9000));
            let buffer = PAGE_BYTES + pick(random, DATA_BYTES / 2);
            let bytes = 512_u32 << pick(random, 10);
            let parts = [
                (header, 16, 1),
                (buffer, bytes, if kind == 0 { 3 } else { 1 }),
                (PAGE_BYTES, 1, 2_u16),
            ];
            for (place, (offset, bytes, flags)) in (head..).zip(parts) {
                let at = 16 * u32::from(place);
                table.store(at, data.address() + u64::from(offset));
                table.store(at + 8, bytes);
                table.store(at + 12, flags);
                table.store(at + 14, place + 1);
            }
            available.store(4 + 2 * u32::from(request), head);
        }
        for _ in 0..random.below(4) {
            let at = 16 * pick(random, QUEUE_SIZE.into());
            match random.below(3) {
                0 => table.store(at, u64::from(value(random)) << 32 | 1 << 31),
                1 => table.store(at + 8 + 4 * pick(random, 2), value(random)),
                _ => available.store(4 * pick(random, 8), value(random)),
            }
        }
        available.store(2, if random.below(16) == 0 { u16::MAX / 2 } else { count });
        doorbell.ring(index);
    }

    fn register(&mut self) -> Register {
        let random = &mut self.random;
        let near = 4 * random.below(0x48);
        let far = random.below(0x1000);
        let offset = if random.below(8) == 0 { far } else { near };
        match random.below(5) {
            0 => Register::Port(pick(random, 0x1000).try_into().unwrap_or(0)),
            1 => Register::Port([0x3f8, 0xcf8][pick(random, 2) as usize]).at(pick(random, 8)),
            2 => Register::Memory(ECAM + (random.below(SLOTS as u64) << 15) + offset),
            3 => Register::Memory(BARS + (random.below(64) << 12) + offset),
            _ => Register::Memory(MMIO_DEVICES + (random.below(SLOTS as u64) << 12) + offset),
        }
    }

    fn access_randomly(&mut self, register: Register) {
        let value = value(&mut self.random);
        let way = self.random.below(8);
        let [low, high, ..] = value.to_le_bytes();
        match register {
            Register::Port(port) if ENDING_PORTS.contains(&port) => _ = register.read8(),
            _ if way == 0 => _ = register.read32(),
            _ if way == 1 => register.write8(low),
            _ if way < 4 => register.write16(u16::from_le_bytes([low, high])),
            _ => register.write32(value),
        }
    }
}

fn pick(random: &mut Random, limit: u32) -> u32 {
    random.below(limit.into()).try_into().unwrap_or(0)
}

/// A random value that is neither an address in this guest's code nor the message of an NMI, SMI
/// or INIT.
fn value(random: &mut Random) -> u32 {
    let any = if random.below(2) == 0 { u32::MAX } else { pick(random, u32::MAX) };
    if random.below(2) == 0 { pick(random, 16) } else { (any | 1 << 31) & !0x700 }
}
