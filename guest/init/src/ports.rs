//! The I/O ports through which PID 1 reaches the monitor without vsock.

use std::ops::Range;

/// The host's real-time clock: the two 32-bit registers below.
pub const CLOCK: Range<u16> = 0x530..0x538;

/// The low half of the nanoseconds since 1970. Reading it latches the high half.
pub const CLOCK_LOW: u16 = CLOCK.start;

/// The high half, as of the last read of [`CLOCK_LOW`].
pub const CLOCK_HIGH: u16 = CLOCK.start + 4;

/// Takes the result of the guest's last sync a byte at a time: what failed, if anything, and a NUL.
pub const LAST_SYNC: u16 = 0x53c;
