//! The event that tells a restored guest that its connections are gone (5.10.6.7).
//!
//! Linux handles the event in a work item of its own, and resets every socket that is connected by
//! then, without a word to the device. So the guest gets no packet, and with that no new
//! connection, until it has handled the event. It shows that by offering another event buffer.

use serde::{Deserialize, Serialize};

use crate::virtio::{BrokenRing, Ring};

const VIRTIO_VSOCK_EVENT_TRANSPORT_RESET: u32 = 0;

/// How far the event has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum TransportReset {
    Due,
    /// The guest has the event, which left this many buffers on the ring.
    Sent {
        spare_buffers: u16,
    },
    Done,
}

impl TransportReset {
    /// Where a restored device goes on. An event that the guest has yet to handle serves again,
    /// since no connection has been made after it.
    pub(super) fn after_restore(self) -> Self {
        if self == Self::Done { Self::Due } else { self }
    }

    /// Sends the event, or looks for the guest's answer. Until that has come, the doorbell of
    /// `ring`, the event queue, is armed.
    pub(super) fn advance(&mut self, ring: Option<&mut Ring>) -> Result<(), BrokenRing> {
        let Some(ring) = ring else {
            *self = Self::Done;
            return Ok(());
        };
        if *self == Self::Due {
            *self = send(ring)?;
        }
        if let Self::Sent { spare_buffers } = *self {
            ring.arm_doorbell_after(spare_buffers.saturating_add(1));
            if ring.available() > spare_buffers {
                *self = Self::Done;
            }
        }
        Ok(())
    }
}

fn send(ring: &mut Ring) -> Result<TransportReset, BrokenRing> {
    let mut chain = ring.new_chain();
    // The driver is only starting, or takes no events. A later event would end new connections,
    // and each old one gets a reset packet in any case.
    if !ring.pop(&mut chain)? {
        return Ok(TransportReset::Done);
    }
    let spare_buffers = ring.available();
    let written = chain.writable.write_at(0, &VIRTIO_VSOCK_EVENT_TRANSPORT_RESET.to_le_bytes());
    ring.counters().requests.add(1);
    ring.push(&chain, written.try_into().unwrap_or(0))?;
    ring.announce();
    Ok(TransportReset::Sent { spare_buffers })
}
