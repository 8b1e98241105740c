//! The memory balloon.

use std::io::Write;
use std::os::fd::AsFd;

use turnstile_devices::testing::{Buffer, Guest, Via};
use turnstile_devices::virtio::balloon::Balloon;
use turnstile_devices::window::Access;
use turnstile_sys::threads::Threads;
use vm_memory::{Address, Bytes, GuestAddress};

use crate::rig::DATA;

const PAGE: usize = 4096;

fn guest(via: Via) -> Guest {
    Guest::with_shared_memory(|ram, _| Balloon::new("balloon".into(), ram, Threads::default()), via)
}

#[test]
fn only_the_whole_pages_of_a_report_become_zeroes() {
    for via in [Via::Mmio, Via::Pci] {
        let guest = guest(via);
        let [mut inflate, _, mut reporting] = guest.start();
        let mut pages = [1; 4 * PAGE];
        guest.memory.write_slice(&pages, DATA).unwrap();

        inflate.submit(&[Buffer::writable(DATA, 4096)]);
        inflate.wait();
        reporting.submit(&[Buffer::writable(DATA.unchecked_add(100), 3 * 4096)]);
        reporting.wait();

        guest.memory.read_slice(&mut pages, DATA).unwrap();
        assert_eq!(pages[..], [[1; PAGE], [0; PAGE], [0; PAGE], [1; PAGE]].concat());
    }
}

#[test]
fn a_report_of_a_mapped_file_leaves_the_file_whole() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&[1; PAGE]).unwrap();
    let guest = guest(Via::Pci);
    let access = Access { writable: true, populate: false };
    guest.window.map(0, PAGE as u64, file.as_fd(), 0, access).unwrap();
    let [_, _, mut reporting] = guest.start();

    reporting.submit(&[Buffer::writable(GuestAddress(Guest::WINDOW), 4096)]);
    reporting.wait();

    assert_eq!(std::fs::read(file).unwrap(), [1; PAGE]);
}
