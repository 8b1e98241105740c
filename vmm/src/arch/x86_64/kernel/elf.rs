//! Reads the headers of an ELF kernel.

use std::fs::File;

use elf::abi::{
    EM_386, EM_AARCH64, EM_RISCV, EM_X86_64, ET_EXEC, PT_INTERP, PT_LOAD, PT_NOTE, SHT_NOBITS,
};
use elf::endian::AnyEndian;
use elf::file::Class;
use elf::note::{Note, NoteAny};
use elf::section::SectionHeader;
use elf::segment::ProgramHeader;
use elf::{ElfStream, ParseError};
use vm_memory::GuestAddress;

use super::kaslr::Relocations;
use super::{Entry, Headers, KaslrSupport, minimal_header};
use crate::arch::x86_64::layout::HIGH_MEMORY;
use crate::loader::{Segment, Unbootable, find_release, require_size};

const XEN_ELFNOTE_PHYS32_ENTRY: u64 = 18;
const MACHINE_OFFSET: usize = 18;

/// An ELF does not state its limit. This is Linux's on x86.
const CMDLINE_LIMIT: usize = 2047;

type Elf<'a> = ElfStream<AnyEndian, &'a File>;

pub(super) fn matches(head: &[u8]) -> bool {
    head.starts_with(b"\x7fELF")
}

pub(super) fn read(file: &File, head: &[u8], size: u64) -> Result<Headers, Unbootable> {
    check_machine(head)?;
    let mut elf = Elf::open_stream(file).map_err(damaged)?;
    let headers = elf.segments().clone();
    let of_kind = |kind| headers.iter().filter(move |header| header.p_type == kind);
    let loaded: Vec<_> = of_kind(PT_LOAD).filter(|header| header.p_memsz > 0).collect();
    for header in &loaded {
        require_size(size, header.p_offset.saturating_add(header.p_filesz))?;
    }

    let entry = match pvh_entry(&mut elf, of_kind(PT_NOTE))? {
        Some(address) => Entry::Pvh(address),
        None if elf.ehdr.e_type != ET_EXEC || of_kind(PT_INTERP).next().is_some() => {
            return refuse("is an ordinary program, library or module, not a kernel");
        }
        None if elf.ehdr.class == Class::ELF32 => {
            return refuse(
                "is a 32-bit ELF without a PVH note; it must have one, or be for x86-64",
            );
        }
        None => Entry::Linux(linux_entry(elf.ehdr.e_entry, &loaded)?, minimal_header()),
    };
    if loaded.is_empty() || loaded.iter().any(|header| header.p_paddr < HIGH_MEMORY) {
        return refuse("must load at 1 MiB or above: the boot tables lie below");
    }
    let end_of = |header: &&ProgramHeader| {
        header.p_paddr.saturating_add(header.p_memsz.max(header.p_filesz))
    };
    let constants = elf.section_header_by_name(".rodata").ok().flatten();
    let constants = constants.map_or(0..size, |it| it.sh_offset..end_of_section(it));
    let scratch = elf.section_header_by_name(".init.scratch").ok().flatten().copied();
    let segment = |header: &&ProgramHeader| Segment {
        offset: header.p_offset,
        len: match &scratch {
            Some(scratch) => len_without_scratch(header, scratch, elf.section_headers()),
            None => header.p_filesz,
        },
        address: GuestAddress(header.p_paddr),
    };
    let start = loaded.iter().map(|header| header.p_paddr).min().unwrap_or(0);
    let end = loaded.iter().map(end_of).max().unwrap_or(0);
    let kaslr_support = match Relocations::read(file, end_in_file(&elf)..size, &(start..end))? {
        Some(relocations) => {
            KaslrSupport::ByLoader { relocations, entry: linux_entry(elf.ehdr.e_entry, &loaded)? }
        }
        None => KaslrSupport::Fixed,
    };
    Ok(Headers {
        entry,
        end,
        kaslr_support,
        cmdline_limit: CMDLINE_LIMIT,
        release: find_release(file, constants.start..constants.end.min(size))?,
        segments: loaded.iter().map(segment).collect(),
    })
}

/// The bytes of `segment` that must be read. Linux may end its last one with a `scratch` section,
/// which puts that and all of `.bss` in the file: some 11 MiB of zeroes, which fresh memory has.
fn len_without_scratch(
    segment: &ProgramHeader,
    scratch: &SectionHeader,
    sections: &[SectionHeader],
) -> u64 {
    if end_of_section(scratch) != segment.p_offset.saturating_add(segment.p_filesz) {
        return segment.p_filesz;
    }
    let contents =
        sections.iter().filter(|it| it.sh_type != SHT_NOBITS && it.sh_offset < scratch.sh_offset);
    let end = contents.map(end_of_section).max().unwrap_or(0);
    end.saturating_sub(segment.p_offset).min(segment.p_filesz)
}

fn end_of_section(section: &SectionHeader) -> u64 {
    section.sh_offset.saturating_add(section.sh_size)
}

/// The offset past all that the ELF's headers describe.
fn end_in_file(elf: &Elf) -> u64 {
    let table_len = elf.section_headers().len() as u64 * u64::from(elf.ehdr.e_shentsize);
    let sections = elf.section_headers().iter().filter(|section| section.sh_type != SHT_NOBITS);
    let sections = sections.map(end_of_section);
    let segments = elf.segments().iter().map(|it| it.p_offset.saturating_add(it.p_filesz));
    sections.chain(segments).max().unwrap_or(0).max(elf.ehdr.e_shoff.saturating_add(table_len))
}

fn refuse<T>(problem: &str) -> Result<T, Unbootable> {
    Err(Unbootable::Because(problem.into()))
}

fn damaged(error: ParseError) -> Unbootable {
    Unbootable::Because(format!("is a truncated or damaged ELF file ({error})"))
}

/// This check comes before parsing, so that a kernel for another machine is called that even if it is cut short.
fn check_machine(head: &[u8]) -> Result<(), Unbootable> {
    let Some(&[low, high]) = head.get(MACHINE_OFFSET..MACHINE_OFFSET + 2) else {
        return require_size(head.len() as u64, elf::abi::EI_NIDENT as u64 * 4);
    };
    let machine = match u16::from_le_bytes([low, high]) {
        EM_X86_64 | EM_386 => return Ok(()),
        EM_AARCH64 => "arm64",
        EM_RISCV => "RISC-V",
        _ => "another architecture",
    };
    refuse(&format!("is an ELF file for {machine}; it must be for x86-64"))
}

fn pvh_entry<'a>(
    elf: &mut Elf,
    note_segments: impl Iterator<Item = &'a ProgramHeader>,
) -> Result<Option<GuestAddress>, Unbootable> {
    for segment in note_segments {
        for note in elf.segment_data_as_notes(segment).map_err(damaged)? {
            if let Note::Unknown(note @ NoteAny { n_type: XEN_ELFNOTE_PHYS32_ENTRY, .. }) = note
                && note.name_str().is_ok_and(|name| name == "Xen")
                && let Some(address) = note.desc.first_chunk()
            {
                return Ok(Some(GuestAddress(u32::from_le_bytes(*address).into())));
            }
        }
    }
    Ok(None)
}

/// Linux gives its entry as a physical address, and most other kernels as a virtual one.
fn linux_entry(entry: u64, loaded: &[&ProgramHeader]) -> Result<GuestAddress, Unbootable> {
    let within = |start_of: fn(&ProgramHeader) -> u64| {
        loaded.iter().find_map(|header| {
            let offset = entry.checked_sub(start_of(header)).filter(|at| *at < header.p_memsz)?;
            header.p_paddr.checked_add(offset).map(GuestAddress)
        })
    };
    within(|header| header.p_paddr)
        .or_else(|| within(|header| header.p_vaddr))
        .map_or_else(|| refuse("has its entry point outside what it loads"), Ok)
}

#[cfg(test)]
mod tests {
    use elf::abi::SHT_PROGBITS;

    use super::*;

    #[test]
    fn only_the_segment_that_ends_in_scratch_is_cut_and_only_after_its_contents() {
        let section = |sh_type, sh_offset, sh_size| SectionHeader {
            sh_name: 0,
            sh_type,
            sh_flags: 0,
            sh_addr: 0,
            sh_offset,
            sh_size,
            sh_link: 0,
            sh_info: 0,
            sh_addralign: 0,
            sh_entsize: 0,
        };
        let text = section(SHT_PROGBITS, 100, 50);
        let data = section(SHT_PROGBITS, 200, 30);
        let bss = section(SHT_NOBITS, 230, 60);
        let scratch = section(SHT_PROGBITS, 300, 100);
        let names = section(SHT_PROGBITS, 400, 10);
        let len = |p_offset, p_filesz| {
            let segment = ProgramHeader {
                p_type: PT_LOAD,
                p_offset,
                p_vaddr: 0,
                p_paddr: 0,
                p_filesz,
                p_memsz: p_filesz,
                p_flags: 0,
                p_align: 0,
            };
            len_without_scratch(&segment, &scratch, &[text, data, bss, scratch, names])
        };
        assert_eq!([len(100, 60), len(200, 200), len(200, 210), len(300, 100)], [60, 30, 210, 0]);
    }
}
