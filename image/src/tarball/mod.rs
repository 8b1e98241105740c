//! Reads a tar stream as Go's `archive/tar` does, which is what images are tested against.
//!
//! The `tar` crate decodes the headers, but its iterator will not do for layers. It splits PAX
//! records at newlines, which file capabilities and ACLs may hold; it reads names of any length
//! into memory; and it knows no PAX sparse files.

mod pax;
mod sparse;

use std::io::{self, Read};

use tar::{EntryType, Header};

use pax::{Records, decimal};
pub(crate) use sparse::Extent;

pub(crate) const BLOCK_LEN: u64 = 512;
/// The most that a long name, or all PAX records of an entry, may take.
const MAX_EXTENSION_LEN: u64 = 1 << 20;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The stream holds the `extents` one after the other. The rest of the file is zeroes.
    File {
        size: u64,
        extents: Vec<Extent>,
    },
    Directory,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    CharDevice {
        major: u64,
        minor: u64,
    },
    BlockDevice {
        major: u64,
        minor: u64,
    },
    Fifo,
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub mode: u64,
    pub uid: u64,
    pub gid: u64,
    /// Seconds and nanoseconds since the epoch.
    pub mtime: (i64, u32),
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// Gives the entries of a stream in turn. Reading from it gives the current entry's data.
pub(crate) struct Reader<R> {
    input: R,
    position: u64,
    /// Where the current entry's data ends, before its padding.
    data_end: u64,
}

impl<R: Read> Reader<R> {
    pub(crate) fn new(input: R) -> Self {
        Self { input, position: 0, data_end: 0 }
    }

    /// Where in the stream the unread data of the current entry is.
    pub(crate) fn data_range(&self) -> std::ops::Range<u64> {
        self.position..self.data_end
    }

    pub(crate) fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let mut records = Records::default();
        let mut long_name = None;
        let mut long_link = None;
        while let Some(header) = self.next_header()? {
            match header.entry_type() {
                EntryType::XHeader => records = Records::parse(&self.extension(&header)?)?,
                EntryType::GNULongName => long_name = Some(until_nul(self.extension(&header)?)),
                EntryType::GNULongLink => long_link = Some(until_nul(self.extension(&header)?)),
                // Docker ignores global records.
                EntryType::XGlobalHeader => drop(self.extension(&header)?),
                _ => {
                    let path = records.get("GNU.sparse.name").or(records.get("path"));
                    let path = path.map(Vec::from).or(long_name);
                    let path = path.unwrap_or_else(|| header.path_bytes().into_owned());
                    let link = records.get("linkpath").map(Vec::from).or(long_link);
                    let link = link.or_else(|| header.link_name_bytes().map(Vec::from));
                    return self.entry(&header, &records, path, link.unwrap_or_default()).map(Some);
                }
            }
        }
        Ok(None)
    }

    fn entry(
        &mut self,
        header: &Header,
        records: &Records,
        path: Vec<u8>,
        link: Vec<u8>,
    ) -> io::Result<Entry> {
        let fields = header.as_old();
        let number = |key, field| records.get(key).map_or_else(|| numeric(field), decimal);
        // The old, ustar and GNU headers all have the device's numbers here.
        let major = || numeric(&header.as_bytes()[329..337]);
        let minor = || numeric(&header.as_bytes()[337..345]);
        let kind = match header.entry_type() {
            EntryType::Regular if fields.linkflag == [0] && path.ends_with(b"/") => Kind::Directory,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.file(header, records, number("size", &fields.size[..])?)?
            }
            EntryType::Directory => Kind::Directory,
            EntryType::Symlink => Kind::Symlink(link),
            EntryType::Link => Kind::HardLink(link),
            EntryType::Char => Kind::CharDevice { major: major()?, minor: minor()? },
            EntryType::Block => Kind::BlockDevice { major: major()?, minor: minor()? },
            EntryType::Fifo => Kind::Fifo,
            other => {
                let flag = char::from(other.as_byte());
                let path = path.escape_ascii();
                return Err(io::Error::other(format!("{path} has the unknown tar type {flag:?}")));
            }
        };
        let mtime = match records.get("mtime") {
            Some(text) => pax::time(text)?,
            None => (numeric(&fields.mtime)?.cast_signed(), 0),
        };
        Ok(Entry {
            path,
            kind,
            mode: numeric(&fields.mode)?,
            uid: number("uid", &fields.uid)?,
            gid: number("gid", &fields.gid)?,
            mtime,
            xattrs: records.xattrs(),
        })
    }

    fn file(&mut self, header: &Header, records: &Records, stored: u64) -> io::Result<Kind> {
        let mut map = None;
        if header.entry_type() == EntryType::GNUSparse {
            // The rest of this map lies between the header and the data, and is no part of either.
            self.data_end = u64::MAX;
            map = Some(sparse::read_gnu(header, self)?);
        }
        self.start_data(stored)?;
        if map.is_none() {
            map = sparse::read_pax(records, self)?;
        }
        let Some(map) = map else {
            let extents = vec![Extent { offset: 0, len: stored }];
            return Ok(Kind::File { size: stored, extents });
        };
        map.check(self.data_end - self.position)?;
        Ok(Kind::File { size: map.size, extents: map.extents })
    }

    fn start_data(&mut self, len: u64) -> io::Result<()> {
        match self.position.checked_add(len) {
            Some(end) if i64::try_from(end).is_ok() => self.data_end = end,
            _ => return Err(io::Error::other(format!("a tar entry claims {len} bytes"))),
        }
        Ok(())
    }

    fn extension(&mut self, header: &Header) -> io::Result<Vec<u8>> {
        let len = numeric(&header.as_old().size)?;
        if len > MAX_EXTENSION_LEN {
            return Err(io::Error::other(format!("a tar entry has a header of {len} bytes")));
        }
        self.start_data(len)?;
        let mut data = Vec::new();
        self.read_to_end(&mut data)?;
        Ok(data)
    }

    /// Returns `None` at a block of zeroes, or where the stream ends after an entry's data. Some
    /// builders write neither the last padding nor the end's marker.
    fn next_header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        let padding = self.position.next_multiple_of(BLOCK_LEN) - self.position;
        io::copy(&mut (&mut self.input).take(padding), &mut io::sink())?;
        let mut header = Header::new_old();
        let mut unfilled = &mut header.as_mut_bytes()[..];
        let len = io::copy(&mut (&mut self.input).take(BLOCK_LEN), &mut unfilled)?;
        self.position += padding + len;
        self.data_end = self.position;
        let bytes = header.as_bytes();
        if len == 0 || (len == BLOCK_LEN && bytes == &[0; 512]) {
            return Ok(None);
        }
        if len < BLOCK_LEN || !has_valid_checksum(&header) {
            return Err(io::Error::other("it is no tar archive, or is damaged: a header is bad"));
        }
        Ok(Some(header))
    }
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.data_end - self.position;
        if left == 0 || buffer.is_empty() {
            return Ok(0);
        }
        let len = (&mut self.input).take(left).read(buffer)?;
        if len == 0 {
            return Err(io::Error::other("the tar archive is cut short"));
        }
        self.position += len as u64;
        Ok(len)
    }
}

fn has_valid_checksum(header: &Header) -> bool {
    let mut bytes = *header.as_bytes();
    bytes[148..156].fill(b' ');
    let sum: u32 = bytes.iter().map(|&byte| u32::from(byte)).sum();
    header.cksum().is_ok_and(|stated| stated == sum)
}

/// Decodes a header's field: octal, blank for zero, or GNU's base 256 in two's complement.
fn numeric(field: &[u8]) -> io::Result<u64> {
    if let [first @ 0x80..=0xff, rest @ ..] = field {
        let start = if first & 0x40 == 0 { u64::from(first & 0x3f) } else { u64::MAX };
        return Ok(rest.iter().fold(start, |value, &byte| value << 8 | u64::from(byte)));
    }
    let text = String::from_utf8_lossy(field);
    match text.trim_matches([' ', '\0']).split('\0').next().unwrap_or_default() {
        "" => Ok(0),
        digits => u64::from_str_radix(digits, 8)
            .map_err(|_| io::Error::other(format!("a tar header has {digits:?} for a number"))),
    }
}

fn until_nul(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len()));
    bytes
}

/// The components of a path from the root. As in Docker, `..` is undone before any link is
/// followed, and stops at the root.
pub(crate) fn clean(path: &[u8]) -> Vec<&[u8]> {
    let mut components = Vec::new();
    for component in path.split(|&byte| byte == b'/') {
        match component {
            b"" | b"." => {}
            b".." => drop(components.pop()),
            name => components.push(name),
        }
    }
    components
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(kind: EntryType, size: u64) -> Vec<u8> {
        let mut header = Header::new_ustar();
        header.set_path("name").unwrap();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_cksum();
        header.as_bytes().to_vec()
    }

    #[test]
    fn numbers_are_octal_blank_or_base_256() {
        assert_eq!(numeric(b"0000644\0").unwrap(), 0o644);
        assert_eq!(numeric(b"   644 \0").unwrap(), 0o644);
        assert_eq!(numeric(&[0; 8]).unwrap(), 0);
        assert_eq!(numeric(&[0x80, 0, 0, 0, 1, 0, 0, 2]).unwrap(), 0x0100_0002);
        assert_eq!(numeric(&[0xff; 12]).unwrap().cast_signed(), -1);
        assert!(numeric(b"9").is_err());
    }

    #[test]
    fn a_stream_may_end_without_padding_but_not_inside_data() {
        let stream = [header(EntryType::Regular, 3), b"abc".to_vec()].concat();
        let mut reader = Reader::new(&stream[..]);
        assert_eq!(reader.next_entry().unwrap().unwrap().path, b"name");
        assert!(reader.next_entry().unwrap().is_none());

        let mut reader = Reader::new(&stream[..514]);
        reader.next_entry().unwrap();
        assert!(reader.next_entry().unwrap_err().to_string().contains("cut short"));
    }

    #[test]
    fn huge_sizes_are_refused_before_anything_is_read() {
        for (kind, size) in [(EntryType::GNULongName, 1 << 30), (EntryType::Regular, u64::MAX)] {
            let error = Reader::new(&header(kind, size)[..]).next_entry().unwrap_err();
            assert!(error.to_string().contains(&size.to_string()), "{error}");
        }
    }
}
