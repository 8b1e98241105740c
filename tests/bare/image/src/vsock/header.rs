//! `virtio_vsock_hdr` (5.10.6).

use core::mem::transmute;

pub const HEADER_BYTES: u32 = 44;

type Bytes = [u8; HEADER_BYTES as usize];

#[derive(Clone, Copy)]
#[repr(C, packed)]
pub struct Header {
    pub source_cid: u64,
    pub destination_cid: u64,
    pub source_port: u32,
    pub destination_port: u32,
    pub bytes: u32,
    pub kind: u16,
    pub operation: u16,
    pub flags: u32,
    pub window: u32,
    pub forwarded: u32,
}

impl Header {
    /// All zero but for `VIRTIO_VSOCK_TYPE_STREAM`.
    pub const STREAM: Self = Self { kind: 1, ..Self::from_bytes([0; _]) };

    /// A packet's header and payload.
    pub fn split(packet: &[u8]) -> (Self, &[u8]) {
        let (header, rest) = packet.split_first_chunk().expect("a packet without a header");
        let header = Self::from_bytes(*header);
        (header, rest.get(..header.bytes as usize).expect("a packet that is cut short"))
    }

    pub fn to_bytes(self) -> Bytes {
        // SAFETY: the struct has no padding.
        unsafe { transmute(self) }
    }

    const fn from_bytes(bytes: Bytes) -> Self {
        // SAFETY: any bits make integers.
        unsafe { transmute(bytes) }
    }
}
