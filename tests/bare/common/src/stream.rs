//! What goes over a connection between the guest and its host, by TCP or by vsock.

use core::net::Ipv4Addr;

use crate::random::Random;

/// Where the host listens.
pub const PORT: u16 = 5201;

/// The tap's address. Neither side speaks ARP.
pub const HOST_IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
/// The tap's hardware address.
pub const HOST_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
/// The guest's address.
pub const GUEST_IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
/// The guest's hardware address, whatever its device suggests.
pub const GUEST_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

/// The most that is read or written at once, as in iperf3.
pub const PIECE_BYTES: usize = 128 << 10;

/// A prime, so that a lost or repeated buffer of any usual size shows.
const PERIOD: usize = 65_521;

/// The data of every stream: noise that repeats.
pub struct Pattern<'a>(&'a [u8]);

impl<'a> Pattern<'a> {
    /// The size of the memory that [`Self::new`] takes.
    pub const BYTES: usize = PERIOD + PIECE_BYTES;

    /// Fills `memory`.
    pub fn new(memory: &'a mut [u8]) -> Self {
        let mut random = Random::new(1);
        memory[..PERIOD].fill_with(|| random.below(256).to_le_bytes()[0]);
        for index in PERIOD..Self::BYTES {
            memory[index] = memory[index - PERIOD];
        }
        Self(memory)
    }

    /// The stream from `offset` on, up to `end` or for [`PIECE_BYTES`].
    #[expect(clippy::cast_possible_truncation, reason = "both are bounded by a `usize`")]
    pub fn piece(&self, offset: u64, end: u64) -> &'a [u8] {
        &self.0[(offset % PERIOD as u64) as usize..]
            [..(end - offset).min(PIECE_BYTES as u64) as usize]
    }
}

/// What the guest sends before each burst of a load. The host takes so much of the pattern, and
/// then gives so much of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order {
    /// Bytes from the guest.
    pub take: u64,
    /// Bytes to the guest.
    pub give: u64,
}

impl Order {
    /// Ends the load.
    pub const LAST: Self = Self { take: 0, give: 0 };

    /// The bytes that are sent.
    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.take) << 64 | u128::from(self.give)).to_le_bytes()
    }

    /// The inverse of [`Self::to_bytes`].
    #[expect(clippy::cast_possible_truncation, reason = "each is one half")]
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        let both = u128::from_le_bytes(bytes);
        Self { take: (both >> 64) as u64, give: both as u64 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_agree_wherever_they_start() {
        let mut memory = vec![0; Pattern::BYTES];
        let pattern = Pattern::new(&mut memory);
        let whole = pattern.piece(60_000, u64::MAX);
        assert_eq!(whole.len(), PIECE_BYTES);
        assert_eq!(pattern.piece(160_000, 160_100), &whole[100_000..100_100]);
        assert_ne!(whole[..100], whole[1 << 16..][..100]);
    }

    #[test]
    fn an_order_survives_the_trip() {
        let order = Order { take: 5 << 32, give: 1 };
        assert_eq!(Order::from_bytes(order.to_bytes()), order);
    }
}
