//! Builds a layer's tar stream.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tar::{EntryType, Header};

/// The time of entries that are given none, in seconds since the epoch.
const DEFAULT_MTIME: u64 = 1_700_000_000;

/// The entries of a layer, in order. Paths are written as they are given, even if they are bad.
///
/// `mode`, `owner`, `mtime` and `xattr` change the entry that was added last:
/// `LayerBuilder::new().file("bin/su", "").mode(0o4755).dir("home/a").owner(1000, 1000)`.
#[derive(Clone, Default)]
pub struct LayerBuilder {
    entries: Vec<Entry>,
}

#[derive(Clone)]
struct Entry {
    path: Vec<u8>,
    kind: EntryType,
    link: Vec<u8>,
    data: Data,
    device: (u32, u32),
    mode: u32,
    owner: (u32, u32),
    mtime: u64,
    xattrs: Vec<(String, Vec<u8>)>,
}

#[derive(Clone)]
enum Data {
    Bytes(Vec<u8>),
    HostFile(PathBuf),
}

impl LayerBuilder {
    /// A layer without entries.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a regular file, of mode 0644.
    pub fn file(mut self, path: impl AsRef<[u8]>, content: impl Into<Vec<u8>>) -> Self {
        self.push(path.as_ref(), EntryType::Regular, 0o644).data = Data::Bytes(content.into());
        self
    }

    /// Adds a directory, of mode 0755.
    pub fn dir(mut self, path: impl AsRef<[u8]>) -> Self {
        self.push(path.as_ref(), EntryType::Directory, 0o755);
        self
    }

    /// Adds a symbolic link.
    pub fn symlink(mut self, path: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Self {
        self.push(path.as_ref(), EntryType::Symlink, 0o777).link = target.as_ref().into();
        self
    }

    /// Adds a hard link. It has the attributes of `target` if this layer has that.
    pub fn hard_link(mut self, path: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Self {
        let original = self.entries.iter().rfind(|entry| entry.path == target.as_ref()).cloned();
        let entry = self.push(path.as_ref(), EntryType::Link, 0o644);
        entry.link = target.as_ref().into();
        if let Some(Entry { mode, owner, mtime, xattrs, .. }) = original {
            *entry = Entry { mode, owner, mtime, xattrs, ..entry.clone() };
        }
        self
    }

    /// Adds a character device, of mode 0666.
    pub fn char_device(mut self, path: impl AsRef<[u8]>, major: u32, minor: u32) -> Self {
        self.push(path.as_ref(), EntryType::Char, 0o666).device = (major, minor);
        self
    }

    /// Adds a block device, of mode 0660.
    pub fn block_device(mut self, path: impl AsRef<[u8]>, major: u32, minor: u32) -> Self {
        self.push(path.as_ref(), EntryType::Block, 0o660).device = (major, minor);
        self
    }

    /// Adds a FIFO, of mode 0644.
    pub fn fifo(mut self, path: impl AsRef<[u8]>) -> Self {
        self.push(path.as_ref(), EntryType::Fifo, 0o644);
        self
    }

    /// Adds the host's file, link or whole directory `source` as `path`, which may be empty for
    /// the root. Modes are kept, and root is the owner. Files are read when the layer is written.
    pub fn host_path(mut self, path: impl AsRef<[u8]>, source: impl AsRef<Path>) -> Self {
        self.push_host(path.as_ref(), source.as_ref());
        self
    }

    /// Sets the last entry's permissions.
    pub fn mode(mut self, mode: u32) -> Self {
        self.last().mode = mode;
        self
    }

    /// Sets the last entry's owner and group.
    pub fn owner(mut self, uid: u32, gid: u32) -> Self {
        self.last().owner = (uid, gid);
        self
    }

    /// Sets the last entry's modification time, in seconds since the epoch.
    pub fn mtime(mut self, seconds: u64) -> Self {
        self.last().mtime = seconds;
        self
    }

    /// Gives the last entry an extended attribute.
    pub fn xattr(mut self, name: &str, value: impl Into<Vec<u8>>) -> Self {
        self.last().xattrs.push((format!("SCHILY.xattr.{name}"), value.into()));
        self
    }

    /// Writes the uncompressed tar stream.
    pub fn write_tar(&self, out: impl Write) {
        let mut builder = tar::Builder::new(out);
        for entry in &self.entries {
            entry.append_to(&mut builder).unwrap();
        }
        builder.finish().unwrap();
    }

    fn last(&mut self) -> &mut Entry {
        self.entries.last_mut().expect("the layer has no entry yet")
    }

    fn push(&mut self, path: &[u8], kind: EntryType, mode: u32) -> &mut Entry {
        self.entries.push(Entry {
            path: path.into(),
            kind,
            link: Vec::new(),
            data: Data::Bytes(Vec::new()),
            device: (0, 0),
            mode,
            owner: (0, 0),
            mtime: DEFAULT_MTIME,
            xattrs: Vec::new(),
        });
        self.last()
    }

    fn push_host(&mut self, path: &[u8], source: &Path) {
        let metadata = source.symlink_metadata();
        let metadata = metadata.unwrap_or_else(|error| panic!("{}: {error}", source.display()));
        let mode = metadata.mode() & 0o7777;
        if metadata.is_symlink() {
            let target = fs::read_link(source).unwrap().into_os_string().into_vec();
            self.push(path, EntryType::Symlink, mode).link = target;
        } else if metadata.is_file() {
            self.push(path, EntryType::Regular, mode).data = Data::HostFile(source.into());
        } else if metadata.is_dir() {
            let path = if path.is_empty() { b"." } else { path };
            self.push(path, EntryType::Directory, mode);
            let entries = fs::read_dir(source).unwrap();
            let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
            names.sort();
            for name in names {
                self.push_host(&[path, b"/", name.as_bytes()].concat(), &source.join(name));
            }
        }
    }
}

impl Entry {
    fn append_to(&self, builder: &mut tar::Builder<impl Write>) -> io::Result<()> {
        let mut records: Vec<_> =
            self.xattrs.iter().map(|(key, value)| (key.as_str(), &value[..])).collect();
        let mut header = Header::new_ustar();
        let tar::OldHeader { name, linkname, .. } = header.as_old_mut();
        for (key, field, value) in [("path", name, &self.path), ("linkpath", linkname, &self.link)]
        {
            match field.get_mut(..value.len()) {
                Some(start) => start.copy_from_slice(value),
                None => records.push((key, value)),
            }
        }
        builder.append_pax_extensions(records)?;

        let (len, data): (u64, Box<dyn io::Read>) = match &self.data {
            Data::Bytes(bytes) => (bytes.len() as u64, Box::new(&bytes[..])),
            Data::HostFile(path) => (path.metadata()?.len(), Box::new(File::open(path)?)),
        };
        header.set_entry_type(self.kind);
        header.set_size(len);
        header.set_mode(self.mode);
        header.set_uid(self.owner.0.into());
        header.set_gid(self.owner.1.into());
        header.set_mtime(self.mtime);
        header.set_device_major(self.device.0)?;
        header.set_device_minor(self.device.1)?;
        header.set_cksum();
        builder.append(&header, data)
    }
}
