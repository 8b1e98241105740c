//! What the service counts.

use serde::Serialize;

/// Totals over all interfaces since the store was made, named as in Firecracker's `mmds` metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counters {
    /// Frames that were kept from the tap.
    pub rx_accepted: u64,
    /// Malformed packets, and attempts to connect while all connections were busy.
    pub rx_accepted_err: u64,
    /// Frames for the service that were neither TCP nor an ARP request, or had a VLAN tag.
    pub rx_accepted_unusual: u64,
    /// Frames whose destination could not be told.
    pub rx_bad_eth: u64,
    /// `GET` requests with a token that was forged or had expired.
    pub rx_invalid_token: u64,
    /// `GET` requests without a token.
    pub rx_no_token: u64,
    /// TCP segments that reached the stack.
    pub rx_count: u64,
    /// The bytes of the frames for the guest.
    pub tx_bytes: u64,
    /// Frames that were queued for the guest.
    pub tx_count: u64,
    /// Frames that were dropped, since the guest had not taken those before them.
    pub tx_errors: u64,
    /// Frames that the device took for the guest.
    pub tx_frames: u64,
    /// TCP connections that were accepted.
    pub connections_created: u64,
    /// TCP connections that ended or were evicted.
    pub connections_destroyed: u64,
}
