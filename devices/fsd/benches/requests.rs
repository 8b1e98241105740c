//! FUSE requests to a real server from a fake guest, and so without the cost of exits.
#![allow(clippy::unwrap_used, clippy::cast_possible_truncation)]

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/server/guest/mod.rs"]
mod guest;

use std::time::Duration;

use criterion::{Criterion, Throughput};
use guest::Buffer::{Readable, Writable};
use guest::{ByteValued, GetattrIn, Guest, Opcode, REPLY, REQUEST, ROOT, ReadIn, c};
use turnstile_fsd::{Options, Server};

const FILE_BYTES: u32 = 64 << 20;
const RANGE: u64 = 2 << 20;

fn main() {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::write(dir.path().join("file"), vec![1; FILE_BYTES as usize]).unwrap();
    let mut options = Options::new(dir.path());
    options.dax = true;
    let (_server, stream) = Server::spawn(&options).unwrap();
    let mut guest = Guest::new(stream);
    let mut criterion = Criterion::default().configure_from_args();
    mapping(&mut criterion, &mut guest);
    guest.rings[1].spin = Duration::from_millis(1);
    metadata(&mut criterion, &mut guest);
    data(&mut criterion, &mut guest);
    criterion.final_summary();
}

/// The server's share of a DAX mapping, with the round trip to a VMM that maps nothing.
fn mapping(criterion: &mut Criterion, guest: &mut Guest) {
    let node = guest.node("file");
    let mut offset = 0;
    criterion.bench_function("fuse/map and unmap 2M", |bencher| {
        bencher.iter(|| {
            offset = (offset + RANGE) % u64::from(FILE_BYTES);
            guest.map(node, (offset, 0), RANGE, false).unwrap();
            guest.unmap(0, RANGE).unwrap();
            guest.window.lock().unwrap().messages.clear();
        });
    });
}

fn metadata(criterion: &mut Criterion, guest: &mut Guest) {
    let node = guest.node("file");
    let which = GetattrIn::default();
    for (name, message) in [
        ("fuse/lookup", guest.message(Opcode::Lookup as u32, ROOT, &[&c("file")])),
        ("fuse/getattr", guest.message(Opcode::Getattr as u32, node, &[which.as_slice()])),
    ] {
        criterion.bench_function(name, |it| it.iter(|| assert!(guest.send(&message) > 16)));
    }
}

fn data(criterion: &mut Criterion, guest: &mut Guest) {
    let fh = guest.open_path("file", guest::READ_WRITE);
    let mut requests = 0u32;
    let mut group = criterion.benchmark_group("fuse");
    for (verb, opcode) in [("read", Opcode::Read), ("write", Opcode::Write)] {
        for (size, depth) in [(4096, 1), (4096, 32), (1 << 20, 1)] {
            let mut batch = || {
                for slot in 0..depth {
                    requests = requests.wrapping_add(1);
                    let block = requests.wrapping_mul(0x9e37_79b1) % (FILE_BYTES / size);
                    // A write's arguments have the same layout.
                    let at =
                        ReadIn { fh, offset: (block * size).into(), size, ..Default::default() };
                    offer(guest, slot, opcode, at);
                }
                for _ in 0..depth {
                    assert!(guest.rings[1].next_used().1 > 16);
                }
            };
            group.throughput(Throughput::Bytes(u64::from(size) * u64::from(depth)));
            let name = format!("{verb} {}K, depth {depth}", size >> 10);
            group.bench_function(name, |bencher| bencher.iter(&mut batch));
        }
    }
}

fn offer(guest: &mut Guest, slot: u16, opcode: Opcode, arguments: ReadIn) {
    let message = guest.message(opcode as u32, 0, &[arguments.as_slice()]);
    let place = u64::from(slot) * 4096;
    let size = arguments.size as usize;
    let request = REQUEST + place;
    let data = REPLY + place;
    guest.store(request, &message);
    let rest = match opcode {
        Opcode::Read => [Writable(request + 128, 16), Writable(data, size)],
        _ => [Readable(data, size), Writable(request + 128, 24)],
    };
    guest.rings[1].offer(3 * slot, &[Readable(request, message.len()), rest[0], rest[1]]);
}
