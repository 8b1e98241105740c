//! Device registers, in port space or in memory.

use core::arch::asm;

/// Where a register is.
#[derive(Clone, Copy)]
pub enum Register {
    Port(u16),
    /// A mapped address that is not RAM.
    Memory(u64),
}

// Accesses are plain `mov`s in assembly: the hypervisor has to decode them, and the compiler may
// fold a volatile access into any instruction.
macro_rules! accessors {
    ($read:ident, $write:ident, $type:ty, $accumulator:tt) => {
        pub fn $read(self) -> $type {
            let value;
            // SAFETY: ring 3 may use every port, and the address is no Rust object's.
            unsafe {
                match self {
                    Self::Port(port) => asm!(
                        concat!("in ", $accumulator, ", dx"),
                        in("dx") port, out($accumulator) value, options(nostack),
                    ),
                    Self::Memory(address) => asm!(
                        concat!("mov ", $accumulator, ", [rdx]"),
                        in("rdx") address, out($accumulator) value, options(nostack),
                    ),
                }
            }
            value
        }

        pub fn $write(self, value: $type) {
            // SAFETY: as for the read. Devices are given only memory that was set aside for them.
            unsafe {
                match self {
                    Self::Port(port) => asm!(
                        concat!("out dx, ", $accumulator),
                        in("dx") port, in($accumulator) value, options(nostack),
                    ),
                    Self::Memory(address) => asm!(
                        concat!("mov [rdx], ", $accumulator),
                        in("rdx") address, in($accumulator) value, options(nostack),
                    ),
                }
            }
        }
    };
}

impl Register {
    accessors!(read8, write8, u8, "al");
    accessors!(read16, write16, u16, "ax");
    accessors!(read32, write32, u32, "eax");

    /// Reads two 32-bit halves, the low one first.
    pub fn read64(self) -> u64 {
        u64::from(self.read32()) | u64::from(self.at(4).read32()) << 32
    }

    /// Writes two 32-bit halves, the low one first.
    pub fn write64(self, value: u64) {
        let [low, high] = halves(value);
        self.write32(low);
        self.at(4).write32(high);
    }

    /// The register `offset` bytes further on.
    pub fn at(self, offset: u32) -> Self {
        match self {
            Self::Port(port) => {
                Self::Port(u16::try_from(u32::from(port) + offset).expect("a port beyond 0xffff"))
            }
            Self::Memory(address) => Self::Memory(address + u64::from(offset)),
        }
    }
}

/// The low half and the high half.
#[expect(clippy::cast_possible_truncation, reason = "truncating is the point")]
pub fn halves(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}
