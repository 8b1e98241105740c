//! What the guest can be told to do.
//!
//! A script is one word of the kernel command line, such as
//! `bare=hello/load,operation=write,depth=32/end,by=power-off`. After the last step the guest
//! resets the machine through the i8042.

use crate::Name;
use crate::syntax::{Style, keywords, messages, record};

/// Starts the word of the kernel command line that holds the script.
pub const SCRIPT_PREFIX: &str = "bare=";

/// Stands between two steps.
pub const STEP_SEPARATOR: &str = "/";

// Kernel command lines are short, so defaults are left out.
const STYLE: Style = Style { separator: ',', writes_defaults: false };

messages! {
    /// One step of a script. Steps that need a device open the first of its kind, unless another
    /// is open. "The file" is what the last successful [`Step::Lookup`] found.
    Step in STYLE {
        /// Resets and initialises a disk for the steps that follow, and prints `disk`.
        Open = "open" {
            /// Counts the block devices on the command line if there are any, else those on PCI bus 0.
            disk: usize = 0,
            /// The one queue that gets all requests.
            queue: u16 = 0,
            /// Whether to accept `VIRTIO_F_EVENT_IDX`.
            event_idx: bool = true,
            /// Where to put a PCI device's registers if nothing has placed them; 0 to fail instead.
            spare_bar: u32 = 0,
        }
        /// Sends one block request, valid or not, and prints `completed`.
        Request = "request" {
            /// The request's type: one of the constants of this struct, or anything else.
            kind: u32 = Request::READ,
            /// The first sector.
            sector: u64 = 0,
            /// How much to read, write, discard or zero.
            bytes: u32 = 0,
            /// The data buffer is filled with this beforehand.
            fill: u8 = 0,
            /// How far the data buffer lies from a page boundary.
            misalign: u32 = 0,
            /// How the request is spread over descriptors.
            framing: Framing = Framing::Usual,
        }
        /// Corrupts the ring and prints `device`, then resets the disk, reads its first block and
        /// prints `completed`.
        BreakRing = "break-ring" {
            /// What the device finds.
            by: Corruption = Corruption::IndexJump,
        }
        /// Prints `timing`, sends requests at random offsets, and prints `timed` and `measured`.
        /// The timed part ends at the first limit that it reaches.
        Load = "load" {
            /// Reads or writes.
            operation: Operation = Operation::Read,
            /// The size and alignment of each request.
            bytes: u32 = 4096,
            /// How many requests are kept in flight.
            depth: u16 = 1,
            /// The limit on requests; 0 for none.
            count: u64 = 0,
            /// The limit on time; 0 for none.
            millis: u64 = 0,
            /// Requests a second; 0 for as many as possible.
            per_second: u64 = 0,
            /// How long the same load runs before the timed part.
            warm_up_millis: u64 = 0,
            /// How long the guest spins, causing no exits, after `timing` and after `timed`. The host
            /// can read its counters meanwhile.
            settle_millis: u64 = 0,
            /// The rate of the time-stamp counter, which is the guest's only clock.
            tsc_khz: u64 = 2_500_000,
            /// Chooses the offsets, and is the tag of what is written.
            seed: u64 = 1,
            /// The load stays within this many sectors from the disk's start; 0 for the whole disk.
            sectors: u64 = 0,
            /// How much of a read is compared with [`crate::pattern`].
            check: Check = Check::Ends,
            /// What else the queue carries, on the part of the disk after `sectors`.
            beside: Beside = Beside::Nothing,
            /// The size of the requests beside the load.
            beside_bytes: u32 = 4096,
            /// How many requests beside the load are kept in flight.
            beside_depth: u16 = 1,
            /// Whether phase marks enclose the timed part.
            phase: bool = false,
        }
        /// Writes numbered blocks, flushes them and prints `flushed`, for ever.
        /// Block `n`, counted from 0, has the tag `n + 1` and goes to place `n` modulo the disk's size.
        Journal = "journal" {
            /// The writes between two flushes.
            batch: u32 = 8,
        }
        /// Resets and initialises a virtio-fs device, starts a FUSE session and prints `mounted`.
        Mount = "mount" {
            /// Counts as [`Open::disk`] does.
            share: usize = 0,
            /// The one request queue that is used. The high-priority queue is not counted.
            queue: u16 = 0,
            /// Whether to accept `VIRTIO_F_EVENT_IDX`.
            event_idx: bool = true,
        }
        /// Looks a name up and prints `found`.
        Lookup = "lookup" {
            /// The name, which is sent as it is, even if no kernel would send it.
            name: Name = Name::EMPTY,
            /// Whether to look in what the last lookup found, and not in the root.
            descend: bool = false,
        }
        /// Opens the file and prints `replied`.
        OpenFile = "open-file" {
            /// Whether the file is for writing as well as reading.
            writable: bool = false,
        }
        /// Maps a part of the open file into the DAX window, and prints `replied`. The
        /// `FUSE_SETUPMAPPING` need not be valid.
        Map = "map" {
            /// The first byte of the file.
            offset: u64 = 0,
            /// The length. The default is the one that Linux uses.
            bytes: u64 = 2 << 20,
            /// Where in the window the mapping goes.
            window_offset: u64 = 0,
            /// Whether the mapping is for writing as well as reading.
            writable: bool = false,
        }
        /// Initialises the first network or vsock device, connects to [`crate::stream::PORT`] on
        /// the host, and prints `connected`.
        Connect = "connect" {
            /// The device.
            over: Link = Link::Vsock,
            /// Whether network frames may be up to 64 KiB, and not only the MTU.
            tso: bool = true,
            /// Whether to accept `VIRTIO_NET_F_MRG_RXBUF`.
            mergeable: bool = true,
            /// Whether to accept `VIRTIO_F_EVENT_IDX`.
            event_idx: bool = true,
        }
        /// Causes a known number of exits between two phase marks.
        /// Between the marks the guest executes nothing but a loop around one instruction.
        Provoke = "provoke" {
            /// The instruction.
            by: Provocation = Provocation::PortWrite,
            /// How often the instruction is executed.
            count: u64 = 1000,
            /// Where MMIO reads go. The default is the place of a TPM.
            address: u64 = 0xfed4_0000,
        }
        /// Writes random values to every port, and then to registers and rings.
        Havoc = "havoc" {
            /// How long the guest goes on after it has been through the ports.
            millis: u64 = 1000,
            /// The rate of the time-stamp counter.
            tsc_khz: u64 = 2_500_000,
            /// Chooses the values.
            seed: u64 = 1,
        }
        /// Writes a word, which is never 0, to each of some pages that were never touched.
        Dirty = "dirty" {
            /// How many pages are written.
            pages: u64 = 1,
            /// The distance from each to the next, in pages.
            stride: u64 = 1,
        }
        /// Ends the run.
        /// Where the VMM takes no notice, the guest halts.
        End = "end" {
            /// The mechanism.
            by: Ending = Ending::Reset,
        }
    } {
        /// Reads or writes the open file with one FUSE request, and prints `replied`.
        File(Access) = "file",
        /// Reads or writes the DAX window and prints `accessed`.
        Window(Access) = "window",
        /// As `load`, on the open file, with nothing beside it. If the server takes only smaller
        /// requests, they are that much smaller and the depth is that much greater.
        FileLoad(Load) = "file-load",
        /// As `file-load`, but every request repeats the file's lookup.
        LookupLoad(Load) = "lookup-load",
        /// As `file-load`, but every request asks for the file's attributes.
        GetattrLoad(Load) = "getattr-load",
        /// Reads the open file once, in order, into RAM that was never touched, and prints as `load`.
        /// A request is a piece of `bytes`, read and copied. Limits, depth and warm-up do not apply.
        Scan(Load) = "scan",
        /// As `scan`, but each piece is mapped into the DAX window and copied from there.
        WindowScan(Load) = "window-scan",
        /// Reads or writes the first virtio-pmem device's memory, and prints `accessed`.
        Pmem(Access) = "pmem",
        /// Sends [`crate::stream::Pattern`] from its start, and prints `streamed`. The host must
        /// not send until then.
        Send(Amount) = "send",
        /// Receives and checks the same, and prints `streamed`.
        Receive(Amount) = "receive",
        /// Receives or sends bursts that it orders from the host, and prints as `load`. A request
        /// is `bytes` of the stream. The timed burst is sized to last `millis` at the rate of the
        /// warm-up. Depth and pace do not apply, and there are no latencies.
        StreamLoad(Load) = "stream-load",
    } {
        /// Prints `boot`, `cmdline`, a `memory` for each range, `initrd` and `cpu`.
        Hello = "hello",
        /// Asks the disk for its ID and prints `id`.
        Identify = "identify",
        /// Asks for the file's attributes and prints `found`.
        Getattr = "getattr",
        /// Flushes the first virtio-pmem device and prints `replied`.
        FlushPmem = "flush-pmem",
        /// Checks a word in each 2 MiB of RAM and at the ends of each range, and prints `touched`.
        /// This damages the initrd.
        Touch = "touch",
        /// Prints `waiting`, and waits for one console byte.
        Wait = "wait",
        /// Prints `waiting`, and copies console input to the output up to [`crate::END_OF_ECHO`].
        Echo = "echo",
        /// Prints `waiting`, reads the time-stamp counter until a console byte comes, and prints `stalled`.
        WatchClock = "watch-clock",
        /// Prints `flood` for ever.
        Flood = "flood",
        /// Prints `idle`, and halts for ever with interrupts off.
        Idle = "idle",
    }
}

/// The request types of virtio 1.2, 5.2.6.
impl Request {
    /// `VIRTIO_BLK_T_IN`
    pub const READ: u32 = 0;
    /// `VIRTIO_BLK_T_OUT`
    pub const WRITE: u32 = 1;
    /// `VIRTIO_BLK_T_FLUSH`
    pub const FLUSH: u32 = 4;
    /// `VIRTIO_BLK_T_GET_ID`
    pub const GET_ID: u32 = 8;
    /// `VIRTIO_BLK_T_DISCARD`
    pub const DISCARD: u32 = 11;
    /// `VIRTIO_BLK_T_WRITE_ZEROES`
    pub const WRITE_ZEROES: u32 = 13;

    /// A read.
    pub fn read(sector: u64, bytes: u32) -> Self {
        Self { sector, bytes, ..Self::default() }
    }

    /// A write of `bytes` copies of `fill`.
    pub fn write(sector: u64, bytes: u32, fill: u8) -> Self {
        Self { kind: Self::WRITE, sector, bytes, fill, ..Self::default() }
    }

    /// A flush.
    pub fn flush() -> Self {
        Self { kind: Self::FLUSH, ..Self::default() }
    }
}

keywords! {
    /// A device must accept all of these (virtio 1.2, 2.7.4).
    Framing {
        /// One descriptor each for header, data and status.
        Usual = "usual",
        /// The header in two descriptors.
        SplitHeader = "split-header",
        /// The data shares a descriptor with the status of a read, or with the header of a write.
        Joined = "joined",
    }
}

keywords! {
    /// What no driver may do to a ring.
    Corruption {
        /// The available index advances by more than the queue's size.
        IndexJump = "index-jump",
        /// The head of a chain lies beyond the descriptor table.
        WildHead = "wild-head",
        /// A descriptor is its own successor.
        Loop = "loop",
    }
}

keywords! {
    /// The direction of a load or an access.
    Operation {
        /// From the device.
        Read = "read",
        /// To the device. A load keeps [`crate::pattern`] intact.
        Write = "write",
    }
}

keywords! {
    /// How much of a read is checked.
    Check {
        /// No sector, which suits a disk without the pattern.
        Nothing = "nothing",
        /// The first and the last sector.
        Ends = "ends",
        /// All sectors.
        All = "all",
    }
}

keywords! {
    /// Untimed requests that share the queue with a load. They visit each block once per pass.
    Beside {
        /// The load has the queue to itself.
        Nothing = "nothing",
        /// Reads.
        Reads = "reads",
        /// Writes.
        Writes = "writes",
        /// Writes, each followed by a flush.
        Flushes = "flushes",
    }
}

impl Journal {
    /// The size of a numbered block.
    pub const BLOCK_BYTES: u32 = 4096;
}

record! {
    /// A read or a write of a file, a DAX window or persistent memory.
    Access {
        /// Whether to read or to write.
        operation: Operation = Operation::Read,
        /// The first byte.
        offset: u64 = 0,
        /// The length.
        bytes: u32 = 4096,
        /// Every byte of a write.
        fill: u8 = 0,
    }
}

impl Access {
    /// A read.
    pub fn read(offset: u64, bytes: u32) -> Self {
        Self { offset, bytes, ..Self::default() }
    }

    /// A write of `bytes` copies of `fill`.
    pub fn write(offset: u64, bytes: u32, fill: u8) -> Self {
        Self { operation: Operation::Write, offset, bytes, fill }
    }
}

keywords! {
    /// What carries a stream.
    Link {
        /// TCP over virtio-net.
        Net = "net",
        /// virtio-vsock.
        Vsock = "vsock",
    }
}

record! {
    /// The length of a stream.
    Amount {
        /// The step ends sooner if the host ends the stream.
        bytes: u64 = 0,
    }
}

keywords! {
    /// Causes of exits.
    Provocation {
        /// A write to port 0x80.
        PortWrite = "port-write",
        /// A read of an unassigned address.
        MmioRead = "mmio-read",
        /// The write by which Firecracker's guests say that they have booted.
        BootTimer = "boot-timer",
        /// `cpuid`.
        Cpuid = "cpuid",
        /// A write to a fresh 4 KiB page. The pages are adjacent and start on a 2 MiB boundary.
        FirstTouch = "first-touch",
    }
}

keywords! {
    /// Ways for a guest to end.
    Ending {
        /// The i8042's reset line.
        Reset = "reset",
        /// ACPI's S5, through a sleep control register at port 0x600.
        PowerOff = "power-off",
        /// pvpanic, at port 0x505.
        Panic = "panic",
        /// An exception that cannot be delivered.
        TripleFault = "triple-fault",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SyntaxError;

    #[test]
    fn only_what_differs_from_the_defaults_is_written() {
        let step = Step::Load(Load { operation: Operation::Write, depth: 32, ..Load::default() });
        assert_eq!(step.to_string(), "load,operation=write,depth=32");
        assert_eq!(Step::parse("load,depth=32,operation=write"), Ok(step));
        assert_eq!(Step::parse("load"), Ok(Step::Load(Load::default())));
    }

    #[test]
    fn mistakes_are_refused() {
        for text in ["", "lode", "load,dept=1", "load,depth", "load,depth=65536", "hello,x=1"] {
            assert_eq!(Step::parse(text), Err(SyntaxError), "{text}");
        }
    }
}
