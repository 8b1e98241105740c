//! Mappings, and buffers that lie in the window.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::io::Errno;
use turnstile_fsd::{DeviceMemory, Server};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, VolatileSlice};

use crate::guest::Buffer::{Readable, Writable};
use crate::guest::*;
use crate::site::Site;

const RANGE: u64 = 2 << 20;
const WINDOW: u64 = 1 << 40;

fn serve(site: &Site) -> (Server, Guest) {
    site.serve_with(|options| (options.dax, options.dax_window) = (true, 4 * RANGE))
}

/// The only message since the last: its offsets in the file and the window, length and flags.
fn message(guest: &Guest) -> ([u64; 4], Option<File>) {
    let messages = std::mem::take(&mut guest.window.lock().unwrap().messages);
    let [(it, file)] = messages.try_into().unwrap();
    assert_eq!(it.shmid, 0);
    ([it.fd_offset, it.shm_offset, it.len, it.flags], file)
}

#[test]
fn the_vmm_gets_a_descriptor_that_allows_no_more_than_the_mapping() {
    let site = Site::new();
    let (_server, mut guest) = serve(&site);
    assert_eq!(guest.window_size, Some(4 * RANGE));
    let node = guest.node("file");
    for writable in [false, true] {
        guest.map(node, (RANGE, 3 * RANGE), RANGE, writable).unwrap();
        let (numbers, file) = message(&guest);
        assert_eq!(numbers, [RANGE, 3 * RANGE, RANGE, writable.into()]);
        assert_eq!(file.unwrap().write_at(b"C", 0).is_ok(), writable);
    }
    assert_eq!(site.text("file"), "Contents");
    guest.unmap(3 * RANGE, RANGE).unwrap();
    assert!(matches!(message(&guest), (numbers, None) if numbers == [0, 3 * RANGE, RANGE, 0]));
}

#[test]
fn ranges_outside_the_window_never_reach_the_vmm() {
    let site = Site::new();
    let (_server, mut guest) = serve(&site);
    let node = guest.node("file");
    let last = u64::MAX - 4095;
    for (offset, len) in [(4 * RANGE, 4096), (RANGE, 4 * RANGE), (last, 8192), (0, 0), (1, 4096)] {
        assert_eq!(guest.map(node, (0, offset), len, false), Err(Errno::INVAL));
        assert_eq!(guest.unmap(offset, len), Err(Errno::INVAL));
    }
    for offset in [1, last, 1 << 63] {
        assert_eq!(guest.map(node, (offset, 0), RANGE, false), Err(Errno::INVAL));
    }
    assert!(guest.window.lock().unwrap().messages.is_empty());
}

#[test]
fn a_refusal_fails_one_request_and_a_new_mount_clears_the_window() {
    let site = Site::new();
    let (_server, mut guest) = serve(&site);
    let node = guest.node("file");
    guest.window.lock().unwrap().refusing = true;
    assert_eq!(guest.map(node, (0, 0), RANGE, false), Err(Errno::IO));
    guest.window.lock().unwrap().refusing = false;
    guest.map(node, (0, 0), RANGE, false).unwrap();
    assert!(message(&guest).1.is_some());
    guest.mount();
    assert!(matches!(message(&guest), (numbers, None) if numbers == [0, 0, 4 * RANGE, 0]));
}

#[test]
fn without_dax_there_is_no_window() {
    let site = Site::new();
    let (_server, mut guest) = site.serve();
    let node = guest.node("file");
    assert_eq!(
        (guest.window_size, guest.map(node, (0, 0), RANGE, false)),
        (None, Err(Errno::INVAL))
    );
}

struct Windows(GuestMemoryMmap);

impl DeviceMemory for Windows {
    fn slice(&self, address: u64, len: usize) -> Option<VolatileSlice<'_>> {
        self.0.get_slice(GuestAddress(address), len).ok()
    }
}

/// Moves four bytes between the start of a file and `address`.
fn transfer(guest: &mut Guest, opcode: Opcode, fh: u64, address: u64) -> Result<(), Errno> {
    let request = ReadIn { fh, size: 4, ..Default::default() };
    let message = guest.message(opcode as u32, 0, &[request.as_slice()]);
    guest.store(REQUEST, &message);
    let rest = match opcode {
        Opcode::Read => [Writable(REPLY, 16), Writable(address, 4)],
        _ => [Readable(address, 4), Writable(REPLY, 24)],
    };
    let written = guest.exchange(&[Readable(REQUEST, message.len()), rest[0], rest[1]]);
    guest.reply(written).map(drop)
}

#[test]
fn buffers_in_the_window_work_once_the_parent_serves_it() {
    let site = Site::new();
    let (mut server, mut guest) = serve(&site);
    let handle = guest.open_path("file", READ_WRITE);
    assert_eq!(transfer(&mut guest, Opcode::Read, handle, WINDOW), Err(Errno::FAULT));
    assert_eq!(transfer(&mut guest, Opcode::Write, handle, WINDOW), Err(Errno::FAULT));

    let window = GuestMemoryMmap::from_ranges(&[(GuestAddress(WINDOW), 4096)]).unwrap();
    window.write_slice(b"....pate", GuestAddress(WINDOW)).unwrap();
    server.serve_device_memory(Windows(window.clone()), &Default::default()).unwrap();
    transfer(&mut guest, Opcode::Read, handle, WINDOW).unwrap();
    transfer(&mut guest, Opcode::Write, handle, WINDOW + 4).unwrap();
    assert_eq!(window.read_obj::<[u8; 8]>(GuestAddress(WINDOW)).unwrap(), *b"contpate");
    assert_eq!(site.text("file"), "pateents");
    assert_eq!(transfer(&mut guest, Opcode::Read, handle, WINDOW + 4094), Err(Errno::FAULT));
}
