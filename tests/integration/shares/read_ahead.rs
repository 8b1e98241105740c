//! What a pmem device maps ahead of its reader. System calls stand in for the guest.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, mpsc};

use tempfile::NamedTempFile;
use turnstile_devices::fault;
use turnstile_devices::virtio::block::{Image, OpenOptions};
use turnstile_devices::virtio::pmem::Pmem;
use turnstile_devices::window::Window;

use crate::support::{Dir, MIB, allocated, pattern};

const PAGE: usize = 4096;
const PIECE: usize = 2 * MIB;

struct Rig {
    device: Option<Pmem>,
    window: Arc<Window>,
    prefaulted: mpsc::Receiver<Range<u64>>,
}

impl Rig {
    fn new(path: &Path) -> Self {
        let image = Image::open(path, OpenOptions::default()).unwrap();
        let window = Arc::new(Window::new(0..image.size()).unwrap());
        let (sender, prefaulted) = mpsc::channel();
        let prefault = Box::new(move |range| sender.send(range).unwrap());
        let device = Pmem::new("pmem".into(), image, &window, Some(prefault), <_>::default());
        Self { device: Some(device.unwrap()), window, prefaulted }
    }

    fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        let source = self.window.host_start().wrapping_add(offset);
        assert_eq!(fault::copy_from(source, &mut bytes), len);
        bytes
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the window is guest memory, to which no reference leads.
        let written = unsafe { fault::copy_to(self.window.host_start().add(offset), bytes) };
        assert_eq!(written, bytes.len());
    }

    /// How many bytes have been mapped for the guest since the last call.
    fn mapped_ahead(&self) -> usize {
        let bytes: u64 = self.prefaulted.try_iter().map(|range| range.end - range.start).sum();
        bytes.try_into().unwrap()
    }
}

fn sparse_on_tmpfs(pieces: usize) -> NamedTempFile {
    let image = NamedTempFile::new_in("/dev/shm").unwrap();
    image.as_file().set_len((pieces * PIECE) as u64).unwrap();
    image
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn only_a_sequential_read_is_mapped_ahead() {
    let dir = Dir::new();
    let contents = pattern(1, 16 * PIECE);
    dir.write("image", &contents);
    let rig = Rig::new(&dir.join("image"));
    for offset in [0, 10 * PIECE, 11 * PIECE + PAGE] {
        assert_eq!(rig.read(offset, PAGE), contents[offset..][..PAGE]);
    }
    rig.write(12 * PIECE, &contents[12 * PIECE..][..PAGE]);
    assert_eq!(rig.mapped_ahead(), 0);

    // The last range ends at a piece that is mapped already.
    for (first, pieces) in [(1, 1), (2, 2), (4, 4), (8, 2)] {
        rig.read(first * PIECE, 1);
        assert_eq!(rig.mapped_ahead(), pieces * PIECE);
    }
    assert!(rig.read(0, contents.len()) == contents);
}

#[test]
fn no_write_is_lost_once_the_device_has_stopped_watching() {
    /// More than the device maps one by one.
    const PIECES: usize = 4200;
    for is_dropped in [true, false] {
        let image = sparse_on_tmpfs(PIECES);
        let mut rig = Rig::new(image.path());
        rig.write(7 * PIECE, b"data");
        if is_dropped {
            rig.device = None;
        }
        for piece in 0..PIECES {
            rig.write(piece * PIECE, b"data");
        }
        assert_eq!(allocated(image.path()), PIECES * PAGE);
    }
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn holes_on_tmpfs_are_not_filled_ahead_of_a_reader() {
    let image = sparse_on_tmpfs(4);
    let rig = Rig::new(image.path());
    for piece in 0..4 {
        assert_eq!(rig.read(piece * PIECE, 1), [0]);
    }
    assert_eq!(allocated(image.path()), 4 * PAGE);
}
