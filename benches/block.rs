//! The queue and the block path, through a fake guest and so without the cost of exits.

use std::io::Write;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use tempfile::NamedTempFile;
use turnstile_devices::testing::{Buffer, DriverQueue, Guest, Via};
use turnstile_devices::virtio::block::{Block, BlockOptions, Image, OpenOptions};
use turnstile_sys::threads::Threads;
use vm_memory::{Bytes, GuestAddress};

const READ: u64 = 0;
const WRITE: u64 = 1;
const GET_ID: u64 = 8;
const IMAGE_BYTES: u32 = 64 << 20;

struct Disk {
    guest: Guest,
    queue: DriverQueue,
    requests: u32,
    _image: NamedTempFile,
}

impl Disk {
    fn new() -> std::io::Result<Self> {
        let mut file = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR"))?;
        for _ in 0..IMAGE_BYTES / 4096 {
            file.write_all(&[1; 4096])?;
        }
        let image =
            Image::open(file.path(), OpenOptions::default()).map_err(std::io::Error::other)?;
        let guest =
            Guest::new(Block::new(image, BlockOptions::new("disk"), Threads::default()), Via::Pci);
        let [queue] = guest.start();
        Ok(Self { guest, queue, requests: 0, _image: file })
    }

    /// Sends `depth` requests at scattered offsets, and waits for them all.
    fn batch(&mut self, kind: u64, len: u32, depth: u32) {
        for slot in 0..u64::from(depth) {
            self.requests = self.requests.wrapping_add(1);
            let block = self.requests.wrapping_mul(0x9e37_79b1) % (IMAGE_BYTES / len);
            let header = GuestAddress(0x10_0000 + 64 * slot);
            let status = GuestAddress(0x10_0010 + 64 * slot);
            let data = GuestAddress(0x20_0000 + slot * u64::from(len));
            self.guest
                .memory
                .write_obj([kind, u64::from(block * len / 512)], header)
                .expect("it is RAM");
            let data = Buffer { address: data, len, writable: kind != WRITE };
            self.queue.submit(&[Buffer::readable(header, 16), data, Buffer::writable(status, 1)]);
        }
        for _ in 0..depth {
            assert_eq!(self.queue.wait().len, if kind == WRITE { 1 } else { len + 1 });
        }
    }
}

fn requests(criterion: &mut Criterion) {
    let mut disk = Disk::new().expect("cannot make the image");
    for (group, name, kind, len, depth) in [
        // GET_ID makes no system call, so it times the queue alone.
        ("queue", "depth 1", GET_ID, 20, 1),
        ("queue", "depth 32", GET_ID, 20, 32),
        ("block", "4 KiB read, depth 1", READ, 4096, 1),
        ("block", "4 KiB read, depth 32", READ, 4096, 32),
        ("block", "4 KiB write, depth 1", WRITE, 4096, 1),
        ("block", "4 KiB write, depth 32", WRITE, 4096, 32),
        ("block", "1 MiB read, depth 4", READ, 1 << 20, 4),
        ("block", "1 MiB write, depth 4", WRITE, 1 << 20, 4),
    ] {
        let mut group = criterion.benchmark_group(group);
        group.throughput(Throughput::Elements(depth.into()));
        group.bench_function(name, |bencher| bencher.iter(|| disk.batch(kind, len, depth)));
    }
}

criterion_group!(benches, requests);
criterion_main!(benches);
