//! The virtio-net driver (virtio 1.2, 5.1), which lays out and refills its buffers as Linux's does.

mod segment;
mod tcp;

pub use tcp::Tcp;
use turnstile_bare_common::line::{Connected, Line};
use turnstile_bare_common::step::Connect;

use crate::boot::BootInfo;
use crate::console::print;
use crate::memory::{Heap, PAGE_BYTES};
use crate::stream::{Connection, Inbox, Layout, Outbox};
use crate::virtio::{Device, F_EVENT_IDX, F_INDIRECT_DESC};

const DEVICE_ID: u16 = 1;

// Features (5.1.3).
const F_CSUM: u64 = 1 << 0;
const F_GUEST_CSUM: u64 = 1 << 1;
const F_GUEST_TSO4: u64 = 1 << 7;
const F_HOST_TSO4: u64 = 1 << 11;
const F_MRG_RXBUF: u64 = 1 << 15;

/// Room for the header and a frame of the usual MTU.
const SMALL_BUFFER: u32 = 1536;
/// Linux's `MAX_SKB_FRAGS + 2`: a buffer that holds the largest frame by itself.
const BIG_BUFFER_PAGES: u16 = 19;
/// Half of NAPI's budget.
const REFILL_AT: u16 = 32;

pub fn connect(options: Connect, boot: &BootInfo, heap: &mut Heap) -> Tcp {
    let device = Device::find(DEVICE_ID, 0, 0, boot, heap).expect("there is no network device");
    let only_if = |wanted, features| if wanted { features } else { 0 };
    let needed = F_CSUM | F_GUEST_CSUM | only_if(options.tso, F_GUEST_TSO4 | F_HOST_TSO4);
    let features = device.negotiate(
        needed
            | F_INDIRECT_DESC
            | only_if(options.mergeable, F_MRG_RXBUF)
            | only_if(options.event_idx, F_EVENT_IDX),
    );
    assert!(features & needed == needed, "the device lacks offloads: {features:#x}");
    let [receive, transmit] = [0, 1].map(|index| device.enable(index, features, heap));
    device.start();

    let mergeable = features & F_MRG_RXBUF != 0;
    // Linux sizes mergeable buffers by the recent frames, up to a page.
    let (pieces, piece_bytes) = match (options.tso, mergeable) {
        (false, _) => (1, SMALL_BUFFER),
        (true, true) => (1, PAGE_BYTES),
        (true, false) => (BIG_BUFFER_PAGES, PAGE_BYTES),
    };
    let inbox = Inbox::new(receive, Layout { pieces, piece_bytes, refill_at: REFILL_AT }, heap);
    let tcp = Tcp::connect(inbox, Outbox::new(transmit, features, heap), options.tso, mergeable);
    print(Line::Connected(Connected { transport: device.transport(), features, peer: tcp.peer() }));
    tcp
}
