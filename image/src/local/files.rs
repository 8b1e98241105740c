//! The files of a layout or an archive, by their names inside it.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use crate::blob::Blob;
use crate::compression::Compression;
use crate::error::{Error, InStore, Result};
use crate::manifest::MAX_DOCUMENT_LEN;
use crate::tarball::{self, BLOCK_LEN, Kind, Reader};

const MAX_MEMBERS: usize = 100_000;
/// Longer than any name in an image's archive.
const MAX_NAME_LEN: usize = 512;
const MAX_LINKS: usize = 8;
const COPY_LEN: usize = 256 << 10;

pub(super) enum Files {
    Directory(PathBuf),
    Archive(HashMap<Vec<u8>, Member>),
}

pub(super) enum Member {
    File(Blob),
    /// `docker save` before Docker 25 writes a link for a layer that it has written already.
    Link(Vec<u8>),
}

impl Files {
    /// A compressed archive is first unpacked to a file without a name in `scratch`.
    pub(super) fn open(path: &Path, scratch: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Directory(path.into()));
        }
        let mut archive = Blob::open(path).map_err(Error::origin)?;
        let compression = Compression::detect(&archive).map_err(Error::origin)?;
        if compression != Compression::None {
            let input = compression.decoder(BufReader::with_capacity(COPY_LEN, archive));
            archive = spool(input, scratch)?;
        }
        Ok(Self::Archive(list_members(&archive).map_err(Error::origin)?))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.blob(name).is_ok()
    }

    pub(super) fn blob(&self, name: &str) -> Result<Blob> {
        let members = match self {
            Self::Archive(members) => members,
            Self::Directory(directory) => {
                return Blob::open(&directory.join(name))
                    .map_err(|error| Error::origin(format_args!("cannot open {name}: {error}")));
            }
        };
        let mut key = &normalize(name.as_bytes());
        for _ in 0..MAX_LINKS {
            match members.get(key) {
                Some(Member::File(blob)) => return Ok(blob.clone()),
                Some(Member::Link(target)) => key = target,
                None => break,
            }
        }
        Err(Error::origin(format_args!("the archive has no file {name}")))
    }

    /// Reads a file that is small enough to be a manifest or a configuration.
    pub(super) fn read(&self, name: &str) -> Result<Vec<u8>> {
        let mut blob = self.blob(name)?;
        if blob.len() > MAX_DOCUMENT_LEN {
            return Err(Error::origin(format_args!("{name} is too large: {} bytes", blob.len())));
        }
        let mut content = Vec::new();
        blob.read_to_end(&mut content).map_err(|error| Error::origin(error).context(name))?;
        Ok(content)
    }
}

fn spool(mut input: impl Read, scratch: &Path) -> Result<Blob> {
    let mut file = tempfile::tempfile_in(scratch).in_store("create a file in", scratch)?;
    let mut buffer = vec![0; COPY_LEN];
    loop {
        let len = input.read(&mut buffer).map_err(Error::origin)?;
        if len == 0 {
            return Blob::whole(file).in_store("read a file in", scratch);
        }
        file.write_all(&buffer[..len]).in_store("decompress the archive into", scratch)?;
    }
}

fn normalize(name: &[u8]) -> Vec<u8> {
    tarball::clean(name).join(&b'/')
}

/// Reads the headers alone, and jumps over the data.
fn list_members(archive: &Blob) -> io::Result<HashMap<Vec<u8>, Member>> {
    let mut members = HashMap::new();
    let mut rest = archive.clone();
    loop {
        let mut reader = Reader::new(rest.clone());
        let Some(entry) = reader.next_entry()? else {
            return Ok(members);
        };
        let range = reader.data_range();
        if range.end > rest.len() {
            return Err(io::Error::other("the tar archive is cut short"));
        }
        let data = rest.slice(range.start, range.end - range.start);
        rest = rest.slice(range.end.next_multiple_of(BLOCK_LEN), u64::MAX);
        let member = match entry.kind {
            Kind::File { size, .. } if size == data.len() => Member::File(data),
            Kind::Symlink(target) | Kind::HardLink(target) if target.len() > MAX_NAME_LEN => {
                continue;
            }
            Kind::Symlink(target) => {
                Member::Link(normalize(&[&entry.path[..], b"/../", &target].concat()))
            }
            Kind::HardLink(target) => Member::Link(normalize(&target)),
            _ => continue,
        };
        if members.len() == MAX_MEMBERS {
            return Err(io::Error::other("it has too many files to be an image's archive"));
        }
        if entry.path.len() <= MAX_NAME_LEN {
            members.insert(normalize(&entry.path), member);
        }
    }
}
