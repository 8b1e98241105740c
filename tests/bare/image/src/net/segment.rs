//! The headers of a TCP segment: virtio's (5.1.6), Ethernet's, IPv4's and TCP's (RFC 9293, 3.1).

use turnstile_bare_common::stream::{GUEST_IP, GUEST_MAC, HOST_IP, HOST_MAC, PORT};

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;

/// The payload of a frame of the usual MTU.
pub const MSS: u16 = 1460;
/// The guest's windows are in units of 2 to this power (RFC 7323).
pub const WINDOW_SCALE: u8 = 7;

const OWN_PORT: u16 = 49152;

const VIRTIO_BYTES: usize = 12;
const NUM_BUFFERS: usize = 10;
const NEEDS_CSUM: u8 = 1;
const GSO_TCPV4: u8 = 1;

const ETHERNET_BYTES: u16 = 14;
const IPV4: [u8; 2] = [0x08, 0x00];
const IP_BYTES: u16 = 20;
const PROTOCOL_TCP: u8 = 6;
const TCP_BYTES: u16 = 20;
const TCP_CHECKSUM: u16 = 16;

const OPTION_NOP: u8 = 1;
const OPTION_MSS: u8 = 2;
const OPTION_SCALE: u8 = 3;
const SYN_OPTIONS: [u8; 8] = {
    let [high, low] = MSS.to_be_bytes();
    [OPTION_MSS, 4, high, low, OPTION_NOP, OPTION_SCALE, 3, WINDOW_SCALE]
};

pub const MAX_HEADER_BYTES: usize =
    VIRTIO_BYTES + (ETHERNET_BYTES + IP_BYTES + TCP_BYTES) as usize + SYN_OPTIONS.len();

#[derive(Clone, Copy)]
pub struct Segment {
    pub sequence: u32,
    pub acknowledged: u32,
    pub flags: u8,
    pub window: u16,
}

/// A segment from the host.
pub struct Incoming<'a> {
    pub segment: Segment,
    pub options: &'a [u8],
    /// As much of the payload as the frame's first buffer holds.
    pub payload: &'a [u8],
}

impl Segment {
    /// Writes all that goes before `payload` bytes. The device is left to segment and to checksum.
    pub fn headers(self, payload: u16, buffer: &mut [u8; MAX_HEADER_BYTES]) -> &[u8] {
        let options: &[u8] = if self.flags & SYN == 0 { &[] } else { &SYN_OPTIONS };
        let tcp_bytes = TCP_BYTES + u16::try_from(options.len()).expect("they are few");
        let tcp_start = ETHERNET_BYTES + IP_BYTES;
        let (gso_type, gso_size) = if payload > MSS { (GSO_TCPV4, MSS) } else { (0, 0) };
        let source = GUEST_IP.to_bits();
        let destination = HOST_IP.to_bits();
        let addresses = [source >> 16, source & 0xffff, destination >> 16, destination & 0xffff];
        let sum = |words: &[u16]| {
            fold(addresses.into_iter().chain(words.iter().map(|&word| word.into())).sum())
        };
        // No options, "don't fragment", and 64 hops.
        let hops = u16::from_be_bytes([64, PROTOCOL_TCP]);
        let ip = [0x4500, IP_BYTES + tcp_bytes + payload, 0, 0x4000, hops];
        let pseudo_header = sum(&[PROTOCOL_TCP.into(), tcp_bytes + payload]);

        let mut end = 0;
        let mut put = |bytes: &[u8]| {
            buffer[end..][..bytes.len()].copy_from_slice(bytes);
            end += bytes.len();
        };
        put(&[NEEDS_CSUM, gso_type]);
        let virtio = [tcp_start + tcp_bytes, gso_size, tcp_start, TCP_CHECKSUM, 0];
        put(virtio.map(u16::to_le_bytes).as_flattened());
        put([HOST_MAC, GUEST_MAC].as_flattened());
        put(&IPV4);
        put(ip.map(u16::to_be_bytes).as_flattened());
        put(&(!sum(&ip)).to_be_bytes());
        put([source, destination].map(u32::to_be_bytes).as_flattened());
        put([OWN_PORT, PORT].map(u16::to_be_bytes).as_flattened());
        put([self.sequence, self.acknowledged].map(u32::to_be_bytes).as_flattened());
        let offset_and_flags = (tcp_bytes / 4) << 12 | u16::from(self.flags);
        put([offset_and_flags, self.window, pseudo_header, 0].map(u16::to_be_bytes).as_flattened());
        put(options);
        &buffer[..end]
    }
}

impl<'a> Incoming<'a> {
    /// `None` for anything but TCP over IPv4.
    pub fn parse(buffer: &'a [u8]) -> Option<Self> {
        let (ethernet, ip) = buffer[VIRTIO_BYTES..].split_at(ETHERNET_BYTES.into());
        if ethernet.last_chunk() != Some(&IPV4) || ip[9] != PROTOCOL_TCP {
            return None;
        }
        let tcp = &ip[IP_BYTES.into()..];
        let (header, payload) = tcp.split_at(usize::from(tcp[12] >> 4) * 4);
        let segment = Segment {
            sequence: u32::from_be_bytes(*header[4..].first_chunk()?),
            acknowledged: u32::from_be_bytes(*header[8..].first_chunk()?),
            flags: header[13],
            window: u16::from_be_bytes(*header[14..].first_chunk()?),
        };
        Some(Self { segment, options: &header[TCP_BYTES.into()..], payload })
    }

    /// The scale that a SYN announces. Linux puts that option last.
    pub fn window_scale(&self) -> u8 {
        if let [.., OPTION_SCALE, 3, scale] = *self.options { scale } else { 0 }
    }
}

/// How many mergeable buffers hold the frame that starts in this one.
pub fn buffer_count(buffer: &[u8]) -> u16 {
    u16::from_le_bytes([buffer[NUM_BUFFERS], buffer[NUM_BUFFERS + 1]])
}

/// The ones' complement sum of RFC 1071.
fn fold(sum: u32) -> u16 {
    sum.try_into().unwrap_or_else(|_| fold((sum >> 16) + (sum & 0xffff)))
}
