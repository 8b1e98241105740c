//! The bytes of a stored session: a magic number, a version, and records.
//!
//! A record is a [frame](turnstile_sys::frame), followed by the CRC-32 of all frames' contents so
//! far. So nothing is used before it has been checked, and no record can be left out or moved.

use std::fmt::Display;
use std::io::{self, BufReader, BufWriter, Read, Write};

use crc32fast::Hasher;
use serde::Serialize;
use serde::de::DeserializeOwned;
use turnstile_sys::frame;

const MAGIC: [u8; 8] = *b"TSTLFSD\n";
const VERSION: u32 = 1;

/// Enough for a file with a million handles, and with all the locks and mappings that a guest can have.
const MAX_RECORD_BYTES: usize = 32 << 20;

/// A pipe's capacity.
const BUFFER_BYTES: usize = 64 << 10;

/// The error for a state that no server has written so.
pub(crate) fn damaged(why: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the saved session is damaged: {why}"))
}

pub(crate) struct Writer<'a> {
    sink: BufWriter<&'a mut dyn Write>,
    checksum: Hasher,
}

impl<'a> Writer<'a> {
    pub fn new(sink: &'a mut dyn Write) -> io::Result<Self> {
        let mut sink = BufWriter::with_capacity(BUFFER_BYTES, sink);
        sink.write_all(&MAGIC)?;
        sink.write_all(&VERSION.to_le_bytes())?;
        Ok(Self { sink, checksum: Hasher::new() })
    }

    pub fn write(&mut self, record: &impl Serialize) -> io::Result<()> {
        self.write_bytes(&postcard::to_allocvec(record).map_err(io::Error::other)?)
    }

    pub fn write_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() > MAX_RECORD_BYTES {
            return Err(io::Error::other("the guest holds too much of one file"));
        }
        frame::send_bytes(&mut self.sink, &[bytes])?;
        self.checksum.update(bytes);
        self.sink.write_all(&self.checksum.clone().finalize().to_le_bytes())
    }

    /// Adds to a list, which [`Reader::read_item`] reads.
    pub fn write_item(&mut self, item: &impl Serialize) -> io::Result<()> {
        self.write(&Some(item))
    }

    pub fn end_list(&mut self) -> io::Result<()> {
        self.write(&None::<()>)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.sink.flush()
    }
}

pub(crate) struct Reader<'a> {
    source: BufReader<&'a mut dyn Read>,
    checksum: Hasher,
}

impl<'a> Reader<'a> {
    pub fn new(source: &'a mut dyn Read) -> io::Result<Self> {
        let source = BufReader::with_capacity(BUFFER_BYTES, source);
        let mut reader = Self { source, checksum: Hasher::new() };
        if reader.read_array()? != MAGIC {
            return Err(damaged("it is not one of Turnstile's file server"));
        }
        match u32::from_le_bytes(reader.read_array()?) {
            VERSION => Ok(reader),
            version => Err(io::Error::other(format!(
                "the saved session has version {version}, and this server reads version {VERSION}"
            ))),
        }
    }

    pub fn read<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        match postcard::take_from_bytes(&self.read_bytes()?).map_err(damaged)? {
            (record, []) => Ok(record),
            _ => Err(damaged("a record goes on after its end")),
        }
    }

    pub fn read_bytes(&mut self) -> io::Result<Vec<u8>> {
        let bytes = frame::receive_bytes(&mut self.source, MAX_RECORD_BYTES).map_err(explain)?;
        self.checksum.update(&bytes);
        if u32::from_le_bytes(self.read_array()?) != self.checksum.clone().finalize() {
            return Err(damaged("a checksum does not match"));
        }
        Ok(bytes)
    }

    /// Returns `None` at the end of a list.
    pub fn read_item<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        self.read()
    }

    pub fn finish(mut self) -> io::Result<()> {
        match self.source.read(&mut [0])? {
            0 => Ok(()),
            _ => Err(damaged("it goes on after its end")),
        }
    }

    fn read_array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.source.read_exact(&mut bytes).map_err(explain)?;
        Ok(bytes)
    }
}

fn explain(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => damaged("it ends too early"),
        io::ErrorKind::InvalidData => damaged("a record is too long"),
        _ => error,
    }
}
