//! Puts Linux at a random place, as a `bzImage` does when it unpacks itself.
//!
//! A kernel that is built with `RANDOMIZE_BASE` has a table after the ELF in its `bzImage`, and so
//! in a `vmlinux` that was unpacked from one. It lists the places that hold the kernel's own
//! addresses (arch/x86/tools/relocs.c).

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, VolatileMemory};

/// The kernel maps itself with pages of this size.
const ALIGNMENT: u64 = 2 << 20;

/// `KERNEL_IMAGE_SIZE`: the virtual addresses that are set aside for the kernel. It also bounds the
/// physical ones, so that each further GiB of RAM can still be one huge page of the guest's.
const IMAGE_SPACE: u64 = 1 << 30;

/// The low half of `__START_KERNEL_map`, the virtual address of physical address 0.
const KERNEL_MAP: u32 = 0x8000_0000;

/// Debian's table has 1 MiB.
const MAX_TABLE_LEN: u64 = 64 << 20;

/// The places to adjust. The table is used as it was read, since it has a quarter of a million.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Relocations {
    /// The low halves of virtual addresses. The other fields say where each list is.
    table: Vec<[u8; 4]>,
    add_64: Range<usize>,
    /// Distances from code to per-CPU data, which does not move. Recent kernels have none.
    subtract_32: Range<usize>,
    add_32: Range<usize>,
}

/// How far the kernel lies above the addresses that it was linked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Slide {
    pub(super) physical: u64,
    pub(super) virtual_: u32,
}

impl Relocations {
    /// Reads the bytes `table` of `file`. Returns `None` unless they are a table for a kernel that
    /// takes the addresses `image`.
    pub(super) fn read(
        file: &File,
        table: Range<u64>,
        image: &Range<u64>,
    ) -> io::Result<Option<Self>> {
        let len = table.end.saturating_sub(table.start);
        if len > MAX_TABLE_LEN || !len.is_multiple_of(4) {
            return Ok(None);
        }
        let mut words = vec![[0; 4]; usize::try_from(len / 4).map_err(io::Error::other)?];
        file.read_exact_at(words.as_flattened_mut(), table.start)?;
        Ok(Self::parse(words, image))
    }

    /// Each list is a zero, and then places that lie in `image`.
    fn parse(table: Vec<[u8; 4]>, image: &Range<u64>) -> Option<Self> {
        let mut lists = Vec::new();
        let mut end = 0;
        while end < table.len() {
            if table[end] != [0; 4] || lists.len() == 3 {
                return None;
            }
            let width = if lists.is_empty() { 8 } else { 4 };
            // A zero is no place: it would be 2 GiB into the image.
            let places = image.start..=image.end.min(IMAGE_SPACE).checked_sub(width)?;
            let start = end + 1;
            let rest = &table[start..];
            let len = rest.iter().position(|&word| !places.contains(&place(word).into()));
            end = start + len.unwrap_or(rest.len());
            lists.push(start..end);
        }
        let add_32 = lists.pop()?;
        let mut lists = lists.into_iter();
        // Padding with zeroes is no table.
        let add_64 = lists.next().filter(|list| !list.is_empty())?;
        Some(Self { table, add_64, subtract_32: lists.next().unwrap_or_default(), add_32 })
    }

    /// Adjusts a kernel that has been loaded `slide.physical` bytes above its place, and that ends
    /// at `end` there.
    pub(super) fn apply(&self, slide: Slide, end: u64, memory: &GuestMemoryMmap) -> io::Result<()> {
        let len = usize::try_from(end - slide.physical).map_err(io::Error::other)?;
        let image =
            memory.get_slice(GuestAddress(slide.physical), len).map_err(io::Error::other)?;
        for &word in &self.table[self.add_64.clone()] {
            let value = image.get_ref::<u64>(place(word) as usize).map_err(io::Error::other)?;
            value.store(value.load().wrapping_add(slide.virtual_.into()));
        }
        let lists =
            [(&self.add_32, slide.virtual_), (&self.subtract_32, slide.virtual_.wrapping_neg())];
        for (list, addend) in lists {
            for &word in &self.table[list.clone()] {
                let value = image.get_ref::<u32>(place(word) as usize).map_err(io::Error::other)?;
                value.store(value.load().wrapping_add(addend));
            }
        }
        Ok(())
    }
}

impl Slide {
    /// A slide for a kernel that was linked to end at `end`, and may reach up to `limit` in RAM.
    pub(super) fn random(end: u64, limit: u64) -> io::Result<Self> {
        Ok(Self::choose(end, limit, [random_number()?, random_number()?]))
    }

    fn choose(end: u64, limit: u64, [first, second]: [u64; 2]) -> Self {
        let below = |limit: u64, random: u64| {
            let room = limit.saturating_sub(end.next_multiple_of(ALIGNMENT));
            random % (room / ALIGNMENT + 1) * ALIGNMENT
        };
        Self {
            physical: below(limit.min(IMAGE_SPACE), first),
            virtual_: below(IMAGE_SPACE, second).try_into().unwrap_or(0),
        }
    }
}

/// The physical address, as the kernel was linked, that a word of the table stands for.
fn place(word: [u8; 4]) -> u32 {
    u32::from_le_bytes(word).wrapping_sub(KERNEL_MAP)
}

fn random_number() -> io::Result<u64> {
    turnstile_sys::random_bytes().map(u64::from_ne_bytes)
}

#[cfg(test)]
mod tests {
    use vm_memory::Bytes;

    use super::*;

    const IMAGE: Range<u64> = 0x1000..0x1020;

    fn parse(words: &[u32]) -> Option<Relocations> {
        Relocations::parse(words.iter().map(|word| word.to_le_bytes()).collect(), &IMAGE)
    }

    #[test]
    fn each_kind_of_place_is_adjusted_with_or_without_the_middle_list() {
        let slide = Slide { physical: 0x2000, virtual_: 0x20_0000 };
        for (table, expected) in [
            (&[0, 0x8000_1001, 0, 0x8000_1010, 0, 0x8000_101c][..], 0xffe0_0000),
            (&[0, 0x8000_1001, 0, 0x8000_101c], 0),
        ] {
            let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 0x4000)]).unwrap();
            memory.write_obj(0xffff_ffff_u64, GuestAddress(0x3001)).unwrap();
            parse(table).unwrap().apply(slide, 0x3020, &memory).unwrap();
            assert_eq!(memory.read_obj::<u64>(GuestAddress(0x3001)).unwrap(), 0x1_001f_ffff);
            let read = |address| memory.read_obj::<u32>(GuestAddress(address)).unwrap();
            assert_eq!([0x3010, 0x301c].map(read), [expected, 0x20_0000]);
        }
    }

    #[test]
    fn other_bytes_after_the_elf_are_no_table() {
        let inside = 0x8000_1000;
        for words in [
            &[][..],
            &[0, 0, 0],
            &[0, inside],
            &[inside, 0, inside, 0],
            &[0, inside, 0, 0, 0, inside],
            &[0, 0x8000_101c, 0],
            &[0, inside, 0, 0x8000_0fff],
            &[0, inside, 0, 0x1000],
        ] {
            assert_eq!(parse(words), None, "{words:x?}");
        }
    }

    #[test]
    fn the_kernel_takes_every_aligned_place_that_it_fits_in() {
        const MIB: u64 = 1 << 20;
        let slides: Vec<_> = (0..1000).map(|n| Slide::choose(65 * MIB, 71 * MIB, [n; 2])).collect();
        assert!(slides.iter().map(|it| it.physical / MIB).take(4).eq([0, 2, 4, 0]));
        assert_eq!(slides.iter().map(|it| it.virtual_ >> 20).max(), Some(1024 - 66));
        assert_eq!(Slide::choose(65 * MIB, 65 * MIB, [7; 2]).physical, 0);
    }
}
