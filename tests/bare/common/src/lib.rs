//! What the bare-metal guest and its host agree on: the script that goes in on the kernel command
//! line, the lines that come out on the console, and the data on the disk and in streams.

#![cfg_attr(not(test), no_std)]

pub mod histogram;
pub mod line;
mod name;
pub mod pattern;
pub mod random;
pub mod step;
pub mod stream;
mod syntax;

pub use name::Name;
pub use syntax::SyntaxError;

/// What the guest writes to COM1 before it does anything else.
pub const FIRST_BYTE: u8 = b'#';

/// Takes one byte: 1 starts a phase and 0 ends it.
pub const PHASE_PORT: u16 = 0x520;

/// The byte that ends [`step::Step::Echo`]: Ctrl-D.
pub const END_OF_ECHO: u8 = 0x04;

/// The port accesses that one console byte costs: a read of the line status, then the write.
pub const PORT_ACCESSES_PER_BYTE: u64 = 2;
