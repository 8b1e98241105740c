//! Reads the header of a `bzImage` (Linux's Documentation/arch/x86/boot.rst).

use std::fs::File;

use linux_loader::bootparam::{XLF_KERNEL_64, setup_header};
use vm_memory::{ByteValued, GuestAddress};

use super::{Entry, Headers, KaslrSupport};
use crate::arch::x86_64::layout::HIGH_MEMORY;
use crate::loader::{Segment, Unbootable, parse_release, read_up_to, require_size};

const HEADER_OFFSET: usize = 0x1f1;
const MAGIC_OFFSET: usize = 0x202;
const SECTOR: u64 = 512;
const PARAGRAPH: u64 = 16;
/// The first protocol with `xloadflags`.
const OLDEST_PROTOCOL: u16 = 0x020c;
const LONG_MODE_ENTRY: u64 = 0x200;

pub(super) fn matches(head: &[u8]) -> bool {
    head.get(MAGIC_OFFSET..).is_some_and(|rest| rest.starts_with(b"HdrS"))
}

pub(super) fn read(file: &File, head: &[u8], size: u64) -> Result<Headers, Unbootable> {
    let header_end = HEADER_OFFSET + size_of::<setup_header>();
    require_size(head.len() as u64, header_end as u64)?;
    let mut header = setup_header::default();
    header.as_mut_slice().copy_from_slice(&head[HEADER_OFFSET..header_end]);
    if header.version < OLDEST_PROTOCOL || header.xloadflags & XLF_KERNEL_64 == 0 {
        let problem = "is a bzImage for 32-bit x86, or older than Linux 3.8; it must be for x86-64";
        return Err(Unbootable::Because(problem.into()));
    }

    let setup_sectors = if header.setup_sects == 0 { 4 } else { header.setup_sects.into() };
    let offset = (setup_sectors + 1) * SECTOR;
    // The size is rounded up to paragraphs, so the last one may be short.
    require_size(
        size,
        offset + (u64::from(header.syssize) * PARAGRAPH).saturating_sub(PARAGRAPH - 1),
    )?;
    // The kernel is loaded where it prefers to run, which spares it a move.
    let address = HIGH_MEMORY.max(header.pref_address);
    let len = size - offset;
    let version = read_up_to(file, SECTOR + u64::from(header.kernel_version), 128)?;
    Ok(Headers {
        entry: Entry::Linux(GuestAddress(address.saturating_add(LONG_MODE_ENTRY)), header),
        end: address.saturating_add(len.max(header.init_size.into())),
        cmdline_limit: header.cmdline_size as usize,
        release: parse_release(&version),
        kaslr_support: if header.relocatable_kernel == 0 {
            KaslrSupport::Fixed
        } else {
            KaslrSupport::ByItself
        },
        segments: vec![Segment { offset, len, address: GuestAddress(address) }],
    })
}
