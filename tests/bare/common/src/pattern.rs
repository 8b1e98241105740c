//! The data on a test disk.
//!
//! Each sector starts with two little-endian words: a stamp that depends only on the sector's
//! number, and a tag that its writer chose. So reads can be checked whatever was written before.

/// The unit of a virtio-blk offset.
pub const SECTOR_BYTES: u32 = 512;

const SECTOR: usize = SECTOR_BYTES as usize;

fn stamp_of(sector: u64) -> [u8; 8] {
    (sector ^ u64::from_le_bytes(*b"\0\0\0\0bare")).to_le_bytes()
}

/// Stamps and tags each sector of `data`, which belongs at `first_sector`.
pub fn stamp(data: &mut [u8], first_sector: u64, tag: u64) {
    for (contents, sector) in data.chunks_exact_mut(SECTOR).zip(first_sector..) {
        contents[..8].copy_from_slice(&stamp_of(sector));
        contents[8..16].copy_from_slice(&tag.to_le_bytes());
    }
}

/// The tag of the sector that `data` starts with, if it has the stamp of `sector`.
pub fn tag(data: &[u8], sector: u64) -> Option<u64> {
    let tag = data.strip_prefix(&stamp_of(sector))?.first_chunk()?;
    Some(u64::from_le_bytes(*tag))
}

/// Whether every sector of `data` has its stamp.
pub fn all_match(data: &[u8], first_sector: u64) -> bool {
    data.chunks_exact(SECTOR).zip(first_sector..).all(|(data, sector)| tag(data, sector).is_some())
}

/// Whether the first and last sectors of `data` have their stamps.
pub fn ends_match(data: &[u8], first_sector: u64) -> bool {
    let last = (data.len() / SECTOR).saturating_sub(1);
    tag(data, first_sector).is_some()
        && tag(&data[last * SECTOR..], first_sector + last as u64).is_some()
}

/// The 64-bit FNV-1a hash.
pub fn checksum(data: &[u8]) -> u64 {
    data.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misplaced_and_blank_data_do_not_match() {
        let mut data = [0; 3 * SECTOR];
        assert!(!ends_match(&data, 0));
        stamp(&mut data, 7, 99);
        assert!(all_match(&data, 7) && ends_match(&data, 7));
        assert!(!all_match(&data, 8) && !ends_match(&data, 8));
        assert_eq!(tag(&data[SECTOR..], 8), Some(99));
    }

    #[test]
    fn only_the_full_check_sees_the_middle() {
        let mut data = [0; 3 * SECTOR];
        stamp(&mut data, 0, 0);
        data[SECTOR] ^= 1;
        assert!(ends_match(&data, 0) && !all_match(&data, 0));
        data[2 * SECTOR] ^= 1;
        assert!(!ends_match(&data, 0));
    }

    #[test]
    fn the_checksum_is_fnv_1a() {
        assert_eq!(checksum(b"foobar"), 0x8594_4171_f739_67e8);
    }
}
