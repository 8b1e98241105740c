//! The control queue (5.1.6.5). Its one command sets how many pairs of queues are in use.

use std::io;
use std::sync::Arc;

use turnstile_sys::sandbox::DevicePolicy;
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET, VIRTIO_NET_ERR, VIRTIO_NET_OK,
};

use super::tap::Tap;
use crate::counters::QueueCounters;
use crate::virtio::{Chain, SimpleDevice};

const SET_PAIRS: [u32; 2] = [VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET];

pub(super) struct Control {
    pub(super) tap: Arc<Tap>,
    /// How many pairs of queues the driver has enabled.
    pub(super) pairs: u16,
}

impl SimpleDevice for Control {
    const ID: u32 = VIRTIO_ID_NET;
    const POLICY: &'static DevicePolicy = &super::POLICY;

    fn answer(&self, _queue: u16, chain: &mut Chain, counters: &QueueCounters) -> u32 {
        let outcome = self.execute(chain).inspect_err(|error| counters.record_error(error));
        let ack = if outcome.is_ok() { VIRTIO_NET_OK } else { VIRTIO_NET_ERR };
        chain.writable.write_at(0, &ack.to_le_bytes()[..1]).try_into().unwrap_or(0)
    }
}

impl Control {
    fn execute(&self, chain: &mut Chain) -> io::Result<()> {
        let command = chain.readable.take_front().map(|command: [u8; 2]| command.map(u32::from));
        if chain.has_stray_buffer() || command != Some(SET_PAIRS) {
            return Err(io::Error::other("the guest sent a command of an unknown kind"));
        }
        // 5.1.6.5.6.
        match chain.readable.take_front().map(u16::from_le_bytes) {
            Some(wanted) if (1..=self.pairs).contains(&wanted) => self.tap.steer_to(wanted),
            _ => Err(io::Error::other("the guest asked for queues that it does not have")),
        }
    }
}
