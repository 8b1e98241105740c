//! The entropy device.

use std::collections::BTreeSet;

use turnstile_devices::testing::{Buffer, Guest, Via};
use turnstile_devices::virtio::VirtioDevice;
use turnstile_devices::virtio::rng::Rng;
use turnstile_sys::threads::Threads;
use vm_memory::{Address, Bytes, GuestAddress};

use crate::rig::DATA;

/// Stands in for the `getrandom` of glibc 2.41, which stores to the buffer from user space.
///
/// # Safety
///
/// `buffer` must have room for `len` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, len: usize, flags: libc::c_uint) -> isize {
    // SAFETY: the caller vouches for the buffer.
    unsafe {
        buffer.write_bytes(0xff, len);
        libc::syscall(libc::SYS_getrandom, buffer, len, flags).try_into().unwrap()
    }
}

#[test]
fn buffers_are_filled_in_turn_up_to_64_kib() {
    for via in [Via::Mmio, Via::Pci] {
        let threads = Threads::default();
        let guest = Guest::new(Rng::new("rng".into(), threads.clone()), via);
        let [mut queue] = guest.start();
        let rest = Buffer::writable(DATA.unchecked_add(1000), 1 << 20);
        queue.submit(&[Buffer::writable(DATA, 1000), rest]);
        assert_eq!(queue.wait().len, 1 << 16);

        let mut bytes = vec![0; 1 << 17];
        guest.memory.read_slice(&mut bytes, DATA).unwrap();
        let (filled, untouched) = bytes.split_at(1 << 16);
        assert_eq!(filled.chunks(16).collect::<BTreeSet<_>>().len(), 1 << 12);
        assert!(untouched.iter().all(|byte| *byte == 0));
        crate::support::assert_comes_to_rest(&threads);
    }
}

#[test]
fn a_buffer_that_cannot_be_written_comes_back_empty() {
    let rng = Rng::new("rng".into(), Threads::default());
    let counters = rng.queue_counters()[0].clone();
    let guest = Guest::new(rng, Via::Pci);
    let [mut queue] = guest.start();
    let requests = [
        (Buffer::readable(DATA, 16), 0),
        (Buffer::writable(GuestAddress(1 << 40), 16), 0),
        (Buffer::writable(GuestAddress(Guest::WINDOW), 16), 0),
        (Buffer::writable(DATA, 16), 16),
    ];
    for (buffer, len) in requests {
        queue.submit(&[buffer]);
        assert_eq!(queue.wait().len, len);
    }
    let counts = [&counters.requests, &counters.errors, &counters.bytes_read];
    assert_eq!(counts.map(|count| count.get()), [4, 3, 16]);
}
