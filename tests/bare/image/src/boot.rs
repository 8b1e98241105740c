//! What the VMM tells a kernel, by either boot protocol.

use core::ops::Range;

use turnstile_bare_common::line::{Boot, Memory, Protocol};

const MAX_COMMAND_LINE: usize = 8192;
const MAX_RANGES: usize = 128;

/// `hvm_start_info`, from Xen's `arch-x86/hvm/start_info.h`.
mod pvh {
    pub const MAGIC: u32 = 0x336e_c578;
    pub const NR_MODULES: u64 = 12;
    pub const MODLIST_PADDR: u64 = 16;
    pub const CMDLINE_PADDR: u64 = 24;
    pub const RSDP_PADDR: u64 = 32;
    pub const MEMMAP_PADDR: u64 = 40;
    pub const MEMMAP_ENTRIES: u64 = 48;
    pub const MEMMAP_ENTRY_BYTES: u64 = 24;
}

/// `boot_params`, from Linux's `Documentation/arch/x86/zero-page.rst` and `boot.rst`.
mod linux {
    pub const ACPI_RSDP_ADDR: u64 = 0x070;
    pub const EXT_RAMDISK_IMAGE: u64 = 0x0c0;
    pub const EXT_RAMDISK_SIZE: u64 = 0x0c4;
    pub const EXT_CMD_LINE_PTR: u64 = 0x0c8;
    pub const E820_ENTRIES: u64 = 0x1e8;
    pub const RAMDISK_IMAGE: u64 = 0x218;
    pub const RAMDISK_SIZE: u64 = 0x21c;
    pub const CMD_LINE_PTR: u64 = 0x228;
    pub const E820_TABLE: u64 = 0x2d0;
    pub const E820_ENTRY_BYTES: u64 = 20;
}

/// A copy of what the VMM passed, because the originals lie in RAM that the guest may overwrite.
pub struct BootInfo {
    pub entry: Boot,
    pub initrd: Range<u64>,
    command_line: [u8; MAX_COMMAND_LINE],
    memory_map: [Option<Memory>; MAX_RANGES],
}

impl BootInfo {
    /// # Safety
    ///
    /// `info` must be the address of a valid `hvm_start_info`.
    pub unsafe fn from_pvh(info: u64) -> Self {
        // SAFETY: these are fields of the structure, and what they point to.
        unsafe {
            assert!(peek::<u32>(info) == pvh::MAGIC, "hvm_start_info has the wrong magic");
            let [start, bytes] = match peek::<u32>(info + pvh::NR_MODULES) {
                0 => [0, 0],
                _ => peek::<[u64; 2]>(peek(info + pvh::MODLIST_PADDR)),
            };
            Self {
                entry: Boot { protocol: Protocol::Pvh, rsdp: peek(info + pvh::RSDP_PADDR) },
                initrd: start..start + bytes,
                command_line: copy_string(peek(info + pvh::CMDLINE_PADDR)),
                memory_map: copy_memory_map(
                    peek(info + pvh::MEMMAP_PADDR),
                    peek(info + pvh::MEMMAP_ENTRIES),
                    pvh::MEMMAP_ENTRY_BYTES,
                ),
            }
        }
    }

    /// # Safety
    ///
    /// `params` must be the address of a valid `boot_params`.
    pub unsafe fn from_linux(params: u64) -> Self {
        // SAFETY: these are fields of the structure, and what they point to.
        unsafe {
            let half = |field| u64::from(peek::<u32>(params + field));
            let joined = |low, high| half(low) | half(high) << 32;
            let start = joined(linux::RAMDISK_IMAGE, linux::EXT_RAMDISK_IMAGE);
            let rsdp = peek(params + linux::ACPI_RSDP_ADDR);
            Self {
                entry: Boot { protocol: Protocol::Linux, rsdp },
                initrd: start..start + joined(linux::RAMDISK_SIZE, linux::EXT_RAMDISK_SIZE),
                command_line: copy_string(joined(linux::CMD_LINE_PTR, linux::EXT_CMD_LINE_PTR)),
                memory_map: copy_memory_map(
                    params + linux::E820_TABLE,
                    peek::<u8>(params + linux::E820_ENTRIES).into(),
                    linux::E820_ENTRY_BYTES,
                ),
            }
        }
    }

    pub fn command_line(&self) -> &str {
        let bytes = self.command_line.split(|&byte| byte == 0).next().unwrap_or_default();
        str::from_utf8(bytes).expect("the command line is not UTF-8")
    }

    /// The rest of each word of the command line that starts with `prefix`.
    pub fn arguments<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        self.command_line().split(' ').filter_map(move |word| word.strip_prefix(prefix))
    }

    pub fn memory_map(&self) -> impl Iterator<Item = Memory> {
        self.memory_map.iter().flatten().copied()
    }

    pub fn ram(&self) -> impl Iterator<Item = Range<u64>> {
        self.memory_map()
            .filter(|range| range.kind == Memory::RAM)
            .map(|range| range.start..range.start + range.bytes)
    }
}

/// Reads a `T` of any alignment.
///
/// # Safety
///
/// `address` must be mapped RAM that holds a `T`.
unsafe fn peek<T>(address: u64) -> T {
    // SAFETY: the caller's promise.
    unsafe { (address as *const T).read_unaligned() }
}

/// # Safety
///
/// `address` must be 0, or that of a string that ends in NUL.
unsafe fn copy_string(address: u64) -> [u8; MAX_COMMAND_LINE] {
    let mut copy = [0; MAX_COMMAND_LINE];
    if address != 0 {
        // SAFETY: reading stops at the NUL.
        let bytes = (address..).map(|at| unsafe { peek::<u8>(at) }).take_while(|&byte| byte != 0);
        for (place, byte) in copy.iter_mut().zip(bytes) {
            *place = byte;
        }
    }
    copy
}

/// # Safety
///
/// There must be `entries` E820 entries at `table`, `stride` bytes apart.
unsafe fn copy_memory_map(table: u64, entries: u32, stride: u64) -> [Option<Memory>; MAX_RANGES] {
    assert!(entries as usize <= MAX_RANGES, "the memory map has {entries} entries");
    let mut map = [None; MAX_RANGES];
    for (range, index) in map.iter_mut().zip(0..u64::from(entries)) {
        let entry = table + index * stride;
        // SAFETY: the entry is within the table.
        *range = Some(unsafe {
            Memory { start: peek(entry), bytes: peek(entry + 8), kind: peek(entry + 16) }
        });
    }
    map
}
