//! The virtio-pmem driver (virtio 1.2, 5.19).

use turnstile_bare_common::line::{self, Line, Replied};
use turnstile_bare_common::step::Access;

use crate::boot::BootInfo;
use crate::console::print;
use crate::memory::Heap;
use crate::region::Region;
use crate::virtio::{Descriptor, Device, Queue};

const DEVICE_ID: u16 = 27;

// `virtio_pmem_config` (5.19.4).
const START: u32 = 0;
const SIZE: u32 = 8;

const REQ_TYPE_FLUSH: u32 = 0;
/// Neither success nor any failure that a device reports.
const UNANSWERED: u32 = 0x5555_5555;
const EIO: u32 = 5;

pub struct Pmem {
    queue: Queue,
    memory: Region,
}

impl Pmem {
    pub fn open(boot: &BootInfo, heap: &mut Heap) -> Self {
        let device = Device::find(DEVICE_ID, 0, 0, boot, heap).expect("there is no pmem device");
        let queue = device.initialise(0, 0, heap);
        let [start, bytes] = [START, SIZE].map(|field| device.config().at(field).read64());
        print(Line::Pmem(line::Pmem { transport: device.transport(), start, bytes }));
        Self { queue, memory: Region(start..start + bytes) }
    }

    pub fn access(&mut self, heap: &mut Heap, access: Access) {
        self.memory.access(access, heap);
    }

    pub fn flush(&mut self, heap: &mut Heap, (): ()) {
        let mut response = heap.allocate(8);
        let mut request = response.take(4);
        request.store(0, REQ_TYPE_FLUSH);
        response.store(0, UNANSWERED);
        self.queue.push(0, &[Descriptor::of(&request, false), Descriptor::of(&response, true)]);
        self.queue.complete(0);
        let error = match response.load(0) {
            0 => 0,
            UNANSWERED => panic!("the device did not answer the flush"),
            _ => EIO,
        };
        print(Line::Replied(Replied { error, ..Replied::default() }));
    }
}
