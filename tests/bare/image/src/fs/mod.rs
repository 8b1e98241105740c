//! The virtio-fs driver (virtio 1.2, 5.11), and the steps that use it.

mod fuse;
pub mod load;
pub mod scan;
pub mod single;
mod slot;

use turnstile_bare_common::Name;
use turnstile_bare_common::line::{Found, Line, Mounted};
use turnstile_bare_common::step::Mount;

use self::fuse::{ROOT, Request};
use self::slot::Slot;
use crate::boot::BootInfo;
use crate::console::print;
use crate::memory::Heap;
use crate::region::Region;
use crate::virtio::{Device, F_EVENT_IDX, Queue};

const DEVICE_ID: u16 = 26;

// `virtio_fs_config` (5.11.4).
const TAG_BYTES: usize = 36;
const NUM_REQUEST_QUEUES: u32 = 36;

/// The high-priority queue comes first (5.11.2).
const FIRST_REQUEST_QUEUE: u16 = 1;
/// `VIRTIO_FS_SHMCAP_ID_CACHE` (5.11.6.4).
const WINDOW_ID: u8 = 0;

pub struct Share {
    queue: Queue,
    window: Option<Region>,
    request_bytes: u32,
    file: File,
}

/// What the last lookup found.
#[derive(Clone, Copy)]
struct File {
    parent: u64,
    name: Name,
    node: u64,
    attributes: Found,
    handle: Option<u64>,
}

impl File {
    fn handle(&self) -> u64 {
        self.handle.expect("no file is open")
    }
}

impl Share {
    pub fn mount(options: Mount, boot: &BootInfo, heap: &mut Heap) -> Self {
        let mut device = Device::find(DEVICE_ID, options.share, 0, boot, heap)
            .unwrap_or_else(|| panic!("there is no share {}", options.share));
        // Cloud Hypervisor gives a server no way to interrupt for a queue without a vector, and the
        // C virtiofsd dies of that. MSI-X itself stays off.
        if let Device::Pci(pci) = &mut device {
            pci.vector = Some(0);
        }
        let wanted = if options.event_idx { F_EVENT_IDX } else { 0 };
        let mut queue = device.initialise(wanted, FIRST_REQUEST_QUEUE + options.queue, heap);
        let window = device.shared_memory(WINDOW_ID).map(Region);
        let request_bytes = Slot::new(0, 0, heap)
            .execute(&mut queue, 0, Request::Init)
            .unwrap_or_else(|errno| panic!("FUSE_INIT failed with error {errno}"))
            .request_bytes();
        print(Line::Mounted(Mounted {
            transport: device.transport(),
            tag: tag(&device),
            queues: device.config().at(NUM_REQUEST_QUEUES).read32(),
            request_bytes,
            window_bytes: window.as_ref().map_or(0, Region::len),
        }));
        let attributes = Found::default();
        let file =
            File { parent: ROOT, name: Name::new("."), node: ROOT, attributes, handle: None };
        Self { queue, window, request_bytes, file }
    }
}

fn tag(device: &Device) -> Name {
    let mut tag = [0; TAG_BYTES];
    for (byte, at) in tag.iter_mut().zip(0..) {
        *byte = device.config().at(at).read8();
    }
    Name::new(&tag[..tag.iter().position(|&byte| byte == 0).unwrap_or(TAG_BYTES)])
}
