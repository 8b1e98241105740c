//! The table by which a kernel without ACPI finds its processors and the I/O APIC (Intel's
//! MultiProcessor Specification 1.4, chapter 4).

use std::num::Wrapping;

use super::layout::{IO_APIC, IO_APIC_PINS, LOCAL_APIC, MP_TABLE};

const REVISION: u8 = 4;
const POINTER_LEN: u32 = 16;
const HEADER_LEN: usize = 44;

// Entry types.
const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC_ENTRY: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

const ENABLED: u8 = 1;
const BOOTSTRAP: u8 = 2;
const LOCAL_APIC_VERSION: u8 = 0x14;
const IO_APIC_VERSION: u8 = 0x11;
const NMI: u8 = 1;
const EVERY_PROCESSOR: u8 = 0xff;

/// The floating pointer, and the configuration table behind it.
pub(super) fn table(cpus: u8) -> Vec<u8> {
    let mut pointer =
        [b"_MP_".as_slice(), &(MP_TABLE + POINTER_LEN).to_le_bytes(), &[1, REVISION], &[0; 6]]
            .concat();
    pointer[10] = checksum(&pointer);

    let entries = entries(cpus);
    let as_word = |count: usize| u16::try_from(count).unwrap_or(u16::MAX).to_le_bytes();
    let mut table = [
        b"PCMP".as_slice(),
        &as_word(HEADER_LEN + entries.iter().map(Vec::len).sum::<usize>()),
        &[REVISION, 0],
        b"TURNSTILmicroVM     ",
        &[0; 6],
        &as_word(entries.len()),
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &entries.concat(),
    ]
    .concat();
    table[7] = checksum(&table);
    [pointer, table].concat()
}

fn entries(cpus: u8) -> Vec<Vec<u8>> {
    let io_apic_id = cpus;
    let processor = |id| {
        let flags = if id == 0 { ENABLED | BOOTSTRAP } else { ENABLED };
        [[PROCESSOR, id, LOCAL_APIC_VERSION, flags].as_slice(), &[0; 16]].concat()
    };
    let mut entries: Vec<_> = (0..cpus).map(processor).collect();
    entries.push([[BUS, 0].as_slice(), b"ISA   "].concat());
    entries.push(
        [[IO_APIC_ENTRY, io_apic_id, IO_APIC_VERSION, ENABLED], IO_APIC.to_le_bytes()].concat(),
    );
    entries
        .extend((0..IO_APIC_PINS).map(|pin| vec![IO_INTERRUPT, 0, 0, 0, 0, pin, io_apic_id, pin]));
    entries.push(vec![LOCAL_INTERRUPT, NMI, 0, 0, 0, 0, EVERY_PROCESSOR, 1]);
    entries
}

fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().copied().map(Wrapping).sum::<Wrapping<u8>>().0.wrapping_neg()
}
