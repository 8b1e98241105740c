//! The maps of sparse files, in the four forms of GNU tar's manual ("Sparse Formats").

use std::io::{self, Read};

use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::pax::{Records, decimal};

const MAX_EXTENTS: usize = 1 << 20;
/// The digits of `u64::MAX`.
const MAX_DIGITS: usize = 20;

/// A run of a file's bytes that the stream holds.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub offset: u64,
    pub len: u64,
}

pub(super) struct Map {
    /// The file's size with its holes.
    pub size: u64,
    pub extents: Vec<Extent>,
}

fn malformed() -> io::Error {
    io::Error::other("the map of a sparse file is malformed, or too long")
}

impl Map {
    fn push(&mut self, offset: u64, len: u64) -> io::Result<()> {
        if self.extents.len() == MAX_EXTENTS {
            return Err(malformed());
        }
        self.extents.push(Extent { offset, len });
        Ok(())
    }

    fn push_gnu(&mut self, slots: &[GnuSparseHeader]) -> io::Result<()> {
        for slot in slots.iter().take_while(|slot| !slot.is_empty()) {
            self.push(slot.offset()?, slot.length()?)?;
        }
        Ok(())
    }

    /// Checks that the extents rise, lie inside the file, and add up to the `stored` bytes.
    pub(super) fn check(&self, stored: u64) -> io::Result<()> {
        let mut end = 0;
        let mut total = 0;
        for extent in &self.extents {
            if extent.offset < end {
                return Err(malformed());
            }
            end = extent.offset.checked_add(extent.len).ok_or_else(malformed)?;
            total += extent.len;
        }
        if end > self.size || total != stored {
            return Err(malformed());
        }
        Ok(())
    }
}

/// Reads the old form, which starts in the header and goes on in blocks that follow it.
pub(super) fn read_gnu(header: &Header, input: &mut impl Read) -> io::Result<Map> {
    let header = header.as_gnu().ok_or_else(malformed)?;
    let mut map = Map { size: header.real_size()?, extents: Vec::new() };
    map.push_gnu(&header.sparse)?;
    let mut is_extended = header.is_extended();
    while is_extended {
        let mut block = GnuExtSparseHeader::new();
        input.read_exact(block.as_mut_bytes())?;
        map.push_gnu(block.sparse())?;
        is_extended = block.is_extended();
    }
    Ok(map)
}

/// Reads the map of PAX form 0.0 or 0.1 from `records`, or that of 1.0 from the start of `data`.
pub(super) fn read_pax(records: &Records, data: &mut impl Read) -> io::Result<Option<Map>> {
    let Some(size) = records.get("GNU.sparse.realsize").or(records.get("GNU.sparse.size")) else {
        return Ok(None);
    };
    let mut numbers = Vec::new();
    if records.get("GNU.sparse.major") == Some(b"1") {
        numbers = read_lines(data)?;
    } else if let Some(list) = records.get("GNU.sparse.map") {
        for number in list.split(|&byte| byte == b',') {
            numbers.push(decimal(number)?);
        }
    } else {
        for (key, value) in records.iter() {
            if matches!(key, b"GNU.sparse.offset" | b"GNU.sparse.numbytes") {
                numbers.push(decimal(value)?);
            }
        }
    }
    let mut map = Map { size: decimal(size)?, extents: Vec::new() };
    for &[offset, len] in numbers.as_chunks().0 {
        map.push(offset, len)?;
    }
    Ok(Some(map))
}

/// Reads a count and as many pairs of numbers, one number a line, padded to whole blocks.
fn read_lines(data: &mut impl Read) -> io::Result<Vec<u64>> {
    let mut numbers: Vec<u64> = Vec::new();
    let mut line = Vec::new();
    loop {
        let mut block = [0; 512];
        data.read_exact(&mut block).map_err(|_| malformed())?;
        for byte in block {
            if line.len() > MAX_DIGITS {
                return Err(malformed());
            }
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(decimal(&line)?);
            line.clear();
            let count = usize::try_from(numbers[0]).unwrap_or(usize::MAX);
            if count > MAX_EXTENTS {
                return Err(malformed());
            }
            if numbers.len() > 2 * count {
                return Ok(numbers.split_off(1));
            }
        }
    }
}
