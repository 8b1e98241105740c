//! What the guest prints, such as `completed status=0 written=513 checksum=42`.

use crate::Name;
use crate::syntax::{Style, keywords, messages};

const STYLE: Style = Style { separator: ' ', writes_defaults: true };

messages! {
    /// One line on the console.
    Line<'a> in STYLE {
        /// How the guest was entered.
        Boot = "boot" {
            /// The entry point that the VMM chose.
            protocol: Protocol = Protocol::Pvh,
            /// The address of ACPI's root pointer, or 0 if the VMM passed none.
            rsdp: u64 = 0,
        }
        /// An entry of the memory map.
        Memory = "memory" {
            /// The first guest address.
            start: u64 = 0,
            /// The length.
            bytes: u64 = 0,
            /// The E820 type.
            kind: u32 = 0,
        }
        /// The initrd, which is empty if there is none.
        Initrd = "initrd" {
            /// The length.
            bytes: u64 = 0,
            /// The [`crate::pattern::checksum`] of the contents.
            checksum: u64 = 0,
        }
        /// The boot CPU's view of the topology.
        /// A software hypervisor may let ring 3 see the host's CPUID.
        Cpu = "cpu" {
            /// The initial APIC ID, from leaf 1.
            apic_id: u32 = 0,
            /// The addressable logical processors in the package, from leaf 1.
            addressable: u32 = 0,
            /// Logical processors in a core, from leaf 0xB; 0 without that leaf.
            threads_per_core: u32 = 0,
            /// Logical processors in the package, from leaf 0xB; 0 without that leaf.
            threads_per_package: u32 = 0,
        }
        /// All RAM kept what was written to it.
        Touched = "touched" {
            /// The total size of the usable ranges.
            bytes: u64 = 0,
            /// The words that were checked.
            words: u64 = 0,
        }
        /// A disk was opened.
        Disk = "disk" {
            /// Where the disk was found.
            transport: Transport = Transport::Mmio,
            /// The capacity.
            sectors: u64 = 0,
            /// The logical block size.
            block_bytes: u32 = 0,
            /// The feature bits that the device offers.
            features: u64 = 0,
            /// The queues that the device offers.
            queues: u16 = 0,
        }
        /// A single request came back.
        Completed = "completed" {
            /// The status byte.
            status: u8 = 0,
            /// The length in the used ring.
            written: u32 = 0,
            /// The [`crate::pattern::checksum`] of the data buffer afterwards.
            checksum: u64 = 0,
        }
        /// The state of a device whose ring is broken.
        Device = "device" {
            /// The device status field (virtio 1.2, 2.1).
            status: u8 = 0,
        }
        /// A FUSE session has begun.
        Mounted = "mounted" {
            /// Where the device was found.
            transport: Transport = Transport::Mmio,
            /// The device's tag.
            tag: Name = Name::EMPTY,
            /// The request queues that the device offers.
            queues: u32 = 0,
            /// The largest read or write that the server agreed to.
            request_bytes: u32 = 0,
            /// The size of the DAX window; 0 if there is none.
            window_bytes: u64 = 0,
        }
        /// The reply to a lookup or a getattr.
        /// After an error the rest is 0.
        Found = "found" {
            /// An `errno`, or 0. A negative entry counts as `ENOENT`.
            error: u32 = 0,
            /// `st_ino`
            inode: u64 = 0,
            /// `st_size`
            bytes: u64 = 0,
            /// `st_mode`
            mode: u32 = 0,
        }
        /// The reply to any other FUSE request, or to a flush of persistent memory.
        Replied = "replied" {
            /// An `errno`, or 0.
            error: u32 = 0,
            /// How much was read or written.
            bytes: u32 = 0,
            /// The [`crate::pattern::checksum`] of what was read; 0 for other requests.
            checksum: u64 = 0,
        }
        /// A virtio-pmem device was opened.
        Pmem = "pmem" {
            /// Where the device was found.
            transport: Transport = Transport::Mmio,
            /// The first guest address of its memory.
            start: u64 = 0,
            /// The length.
            bytes: u64 = 0,
        }
        /// A device's memory was read or written.
        Accessed = "accessed" {
            /// The [`crate::pattern::checksum`] of what is there afterwards.
            checksum: u64 = 0,
        }
        /// The host has accepted or refused a connection.
        Connected = "connected" {
            /// Where the device was found.
            transport: Transport = Transport::Mmio,
            /// The feature bits that were agreed.
            features: u64 = 0,
            /// [`Peer::Gone`] if the host refused.
            peer: Peer = Peer::Open,
        }
        /// A stream was sent or received.
        Streamed = "streamed" {
            /// Less than was asked for, if the host ended the stream.
            bytes: u64 = 0,
            /// What the guest knew of the host by then.
            peer: Peer = Peer::Open,
        }
        /// The result of a load.
        /// Times are in cycles of the time-stamp counter.
        Measured = "measured" {
            /// The requests of the timed part.
            requests: u64 = 0,
            /// The length of the timed part.
            cycles: u64 = 0,
            /// `cycles` divided by `requests`.
            cycles_per_request: u64 = 0,
            /// The median latency.
            p50: u64 = 0,
            /// The 99th percentile.
            p99: u64 = 0,
            /// The 99.9th percentile.
            p999: u64 = 0,
            /// The longest latency.
            max: u64 = 0,
            /// The notifications that the driver sent.
            kicks: u64 = 0,
            /// The time that the notifications kept the CPU out of the guest.
            kick_cycles: u64 = 0,
            /// The requests that completed beside the load.
            beside_requests: u64 = 0,
        }
        /// A flush of the journal succeeded.
        Flushed = "flushed" {
            /// Every block with a lower number is on the disk.
            blocks: u64 = 0,
        }
        /// The longest time for which the guest did not run, while it watched its clock.
        Stalled = "stalled" {
            /// In cycles of the time-stamp counter.
            cycles: u64 = 0,
        }
        /// Output for its own sake.
        Flood = "flood" {
            /// Counts from 0, so that a gap shows.
            number: u64 = 0,
        }
    } {
        /// The kernel command line.
        CommandLine(&'a str) = "cmdline",
        /// The disk's ID.
        Id(&'a str) = "id",
        /// The guest cannot go on, and is about to triple-fault.
        Failed(&'a str) = "failed",
    } {
        /// The guest has reached ring 3. The line starts with [`crate::FIRST_BYTE`].
        Started = "#turnstile-bare",
        /// The timed part of a load follows.
        Timing = "timing",
        /// The timed part is over.
        Timed = "timed",
        /// The guest wants console input.
        Waiting = "waiting",
        /// The guest is about to halt.
        Idle = "idle",
    }
}

keywords! {
    /// A boot protocol.
    Protocol {
        /// Xen's, for a 32-bit entry point that an ELF note names.
        Pvh = "pvh",
        /// Linux's, for the 64-bit ELF entry point.
        Linux = "linux",
    }
}

impl Memory {
    /// The `kind` of usable memory.
    pub const RAM: u32 = 1;
}

keywords! {
    /// A virtio transport.
    Transport {
        /// virtio 1.2, 4.2.
        Mmio = "mmio",
        /// virtio 1.2, 4.1.
        Pci = "pci",
    }
}

/// The statuses of virtio 1.2, 5.2.6, and the lack of one.
impl Completed {
    /// `VIRTIO_BLK_S_OK`
    pub const OK: u8 = 0;
    /// `VIRTIO_BLK_S_IOERR`
    pub const IOERR: u8 = 1;
    /// `VIRTIO_BLK_S_UNSUPP`
    pub const UNSUPP: u8 = 2;
    /// The device left the status byte alone.
    pub const UNWRITTEN: u8 = 0xff;
}

impl Device {
    /// The bit of `status` that is `DEVICE_NEEDS_RESET`.
    pub const NEEDS_RESET: u8 = 64;
}

keywords! {
    /// The host's end of a connection.
    Peer {
        /// The host sends and receives.
        Open = "open",
        /// The host will send no more.
        Finished = "finished",
        /// The host will receive no more, but what it has sent may still come.
        Deaf = "deaf",
        /// The host will do neither.
        Gone = "gone",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_is_written() {
        let line = Line::Completed(Completed { status: 0, written: 513, checksum: 42 });
        assert_eq!(line.to_string(), "completed status=0 written=513 checksum=42");
        assert_eq!(Line::parse(&line.to_string()), Ok(line));
    }

    #[test]
    fn free_text_is_kept_whole() {
        for text in ["", " a  b=\"c d\" -- e,f "] {
            let line = Line::CommandLine(text);
            assert_eq!(Line::parse(&line.to_string()), Ok(line));
        }
    }

    #[test]
    fn the_first_line_starts_with_the_first_byte() {
        let text = Line::Started.to_string();
        assert_eq!(text.as_bytes()[0], crate::FIRST_BYTE);
        assert_eq!(Line::parse(&text), Ok(Line::Started));
    }
}
