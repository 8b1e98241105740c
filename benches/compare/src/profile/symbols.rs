//! The names of functions, in the host's kernel and in its processes.

use std::fs;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use elf::ElfBytes;
use elf::abi::{PF_X, PT_LOAD, STT_FUNC};
use elf::endian::LittleEndian;
use procfs::process::{MMPermissions, MMapPath, Process};
use rustc_demangle::demangle;

/// Where an x86-64 kernel is linked for (Linux's Documentation/arch/x86/x86_64/mm.rst).
const LINKED_TEXT: Range<u64> = 0xffff_ffff_8100_0000..0xffff_ffff_a000_0000;

/// Each function's start and name, by address. A module's name follows those of its functions.
pub struct KernelSymbols {
    functions: Vec<(u64, String)>,
    text: u64,
}

/// The executable mappings of a process.
pub struct ProcessSymbols(Vec<Mapping>);

struct Mapping {
    addresses: Range<u64>,
    file_name: String,
    functions: Vec<(Range<u64>, String)>,
}

impl KernelSymbols {
    pub fn read() -> Result<Self> {
        Self::parse(&fs::read_to_string("/proc/kallsyms")?)
    }

    fn parse(text: &str) -> Result<Self> {
        let mut functions = Vec::new();
        for line in text.lines() {
            // A line is 16 digits, a letter for the type, and the name.
            if let Some((address, rest)) = line.split_at_checked(16)
                && let Some((" t " | " T " | " W ", name)) = rest.split_at_checked(3)
                && !name.starts_with("__pfx_")
            {
                functions.push((u64::from_str_radix(address, 16)?, name.replace('\t', " ")));
            }
        }
        functions.sort_by_key(|function| function.0);
        let text =
            functions.iter().find(|it| it.1 == "_text").context("the kernel hides its symbols")?.0;
        Ok(Self { functions, text })
    }

    pub fn find(&self, address: u64) -> Option<&str> {
        let after = self.functions.partition_point(|function| function.0 <= address);
        Some(&self.functions[after.checked_sub(1)?].1)
    }

    /// Finds an address of the same kernel where it runs without KASLR, but none of a module.
    pub fn find_linked(&self, address: u64) -> Option<&str> {
        if LINKED_TEXT.contains(&address) {
            self.find(address - LINKED_TEXT.start + self.text)
        } else {
            None
        }
    }
}

impl ProcessSymbols {
    /// A process that has ended has no symbols.
    pub fn read(pid: u32) -> Self {
        let mut mappings = Vec::new();
        let Ok(maps) = Process::new(pid.cast_signed()).and_then(|process| process.maps()) else {
            return Self(mappings);
        };
        for map in maps.into_iter().filter(|map| map.perms.contains(MMPermissions::EXECUTE)) {
            let (start, end) = map.address;
            let mut mapping =
                Mapping { addresses: start..end, file_name: "vDSO".into(), functions: Vec::new() };
            if let MMapPath::Path(path) = &map.pathname {
                mapping.file_name = path.file_name().unwrap_or_default().display().to_string();
                // A file that is out of reach or no ELF still has its own name.
                let base = start.wrapping_sub(map.offset);
                mapping.functions = functions(path, base).unwrap_or_default();
            }
            mappings.push(mapping);
        }
        Self(mappings)
    }

    /// The function's name, or else its file's.
    pub fn find(&self, address: u64) -> Option<String> {
        let mapping = self.0.iter().find(|it| it.addresses.contains(&address))?;
        let after = mapping.functions.partition_point(|function| function.0.start <= address);
        Some(match mapping.functions[..after].last() {
            Some((range, name)) if range.contains(&address) => format!("{:#}", demangle(name)),
            _ => mapping.file_name.clone(),
        })
    }
}

/// The functions of an ELF file whose code is mapped as if its first byte were at `base`.
fn functions(path: &Path, base: u64) -> Result<Vec<(Range<u64>, String)>> {
    let bytes = fs::read(path)?;
    let file = ElfBytes::<LittleEndian>::minimal_parse(&bytes)?;
    let mut segments = file.segments().into_iter().flatten();
    let code =
        segments.find(|it| it.p_type == PT_LOAD && it.p_flags & PF_X != 0).context("no code")?;
    let shift = base.wrapping_add(code.p_offset).wrapping_sub(code.p_vaddr);
    let mut functions = Vec::new();
    if let Some((symbols, names)) = file.symbol_table()?.or(file.dynamic_symbol_table()?) {
        for symbol in symbols.iter().filter(|it| it.st_symtype() == STT_FUNC) {
            let start = symbol.st_value.wrapping_add(shift);
            functions.push((
                start..start + symbol.st_size,
                names.get(symbol.st_name as usize)?.to_owned(),
            ));
        }
    }
    functions.sort_by_key(|function| function.0.start);
    Ok(functions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guests_address_is_found_in_a_host_kernel_that_has_moved() {
        let text = "ffffffff9a000000 T _text\nffffffff9a000100 t read\nffffffff9a000180 d data\n\
                    ffffffffc0001000 t run\t[kvm]\n";
        let symbols = KernelSymbols::parse(text).unwrap();
        assert_eq!(symbols.find(0xffff_ffff_c000_1004), Some("run [kvm]"));
        assert_eq!(symbols.find_linked(0xffff_ffff_8100_0190), Some("read"));
        assert_eq!(symbols.find_linked(0xffff_ffff_c000_1004), None);
    }

    #[test]
    fn a_function_of_this_program_is_named() {
        let symbols = ProcessSymbols::read(std::process::id());
        let name = symbols.find((functions as *const ()).addr() as u64 + 1).unwrap();
        assert_eq!(name, "turnstile_compare::profile::symbols::functions");
    }
}
