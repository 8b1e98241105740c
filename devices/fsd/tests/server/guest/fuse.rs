//! FUSE requests, as Linux makes them.

pub use fuse_backend_rs::abi::fuse_abi::*;
use fuse_backend_rs::abi::virtio_fs::{RemovemappingOne, SetupmappingIn};
pub use fuse_memory::ByteValued;
use rustix::io::{Errno, Result};

use super::Buffer::{Readable, Writable};
use super::{Guest, REPLY, REQUEST};

pub const ROOT: u64 = ROOT_ID;
pub const READ_ONLY: u32 = libc::O_RDONLY as u32;
pub const READ_WRITE: u32 = libc::O_RDWR as u32;

const ROOM: usize = (1 << 20) + 16;

/// A name with its NUL.
pub fn c(name: impl AsRef<[u8]>) -> Vec<u8> {
    [name.as_ref(), &[0]].concat()
}

pub fn parse<T: ByteValued + Default>(bytes: &[u8]) -> T {
    let mut value = T::default();
    value.as_mut_slice().copy_from_slice(&bytes[..size_of::<T>()]);
    value
}

impl Guest {
    pub fn message(&self, opcode: u32, nodeid: u64, body: &[&[u8]]) -> Vec<u8> {
        let body = body.concat();
        let (uid, gid) = self.user;
        let len = (size_of::<InHeader>() + body.len()) as u32;
        let header = InHeader { len, opcode, unique: 7, nodeid, uid, gid, ..Default::default() };
        [header.as_slice(), &body].concat()
    }

    /// The body of the reply at [`REPLY`].
    pub fn reply(&self, written: u32) -> Result<Vec<u8>> {
        let mut reply = self.load(REPLY, written as usize);
        let header: OutHeader = parse(&reply);
        assert_eq!((header.len, header.unique), (written, 7));
        match header.error {
            0 => Ok(reply.split_off(size_of::<OutHeader>())),
            error => Err(Errno::from_raw_os_error(-error)),
        }
    }

    pub fn send(&mut self, message: &[u8]) -> u32 {
        self.store(REQUEST, message);
        self.exchange(&[Readable(REQUEST, message.len()), Writable(REPLY, ROOM)])
    }

    pub fn call(&mut self, opcode: Opcode, node: u64, body: &[&[u8]]) -> Result<Vec<u8>> {
        let written = self.send(&self.message(opcode as u32, node, body));
        self.reply(written)
    }

    /// Offers every feature.
    pub fn mount(&mut self) -> InitOut {
        let offer = InitIn { major: 7, minor: 40, max_readahead: 1 << 17, flags: u32::MAX };
        parse(&self.call(Opcode::Init, 0, &[offer.as_slice(), &[0xff; 48]]).unwrap())
    }

    pub fn lookup(&mut self, dir: u64, name: impl AsRef<[u8]>) -> Result<EntryOut> {
        Ok(parse(&self.call(Opcode::Lookup, dir, &[&c(name)])?))
    }

    pub fn node(&mut self, path: &str) -> u64 {
        path.split('/').fold(ROOT, |dir, name| self.lookup(dir, name).unwrap().nodeid)
    }

    pub fn forget(&mut self, node: u64, nlookup: u64) {
        let message = self.message(Opcode::Forget as u32, node, &[nlookup.as_slice()]);
        self.store(REQUEST, &message);
        self.rings[0].offer(0, &[Readable(REQUEST, message.len())]);
        assert_eq!(self.rings[0].next_used(), (0, 0));
    }

    pub fn getattr(&mut self, node: u64) -> Result<Attr> {
        let reply = self.call(Opcode::Getattr, node, &[GetattrIn::default().as_slice()])?;
        Ok(parse::<AttrOut>(&reply).attr)
    }

    pub fn setattr(&mut self, node: u64, valid: SetattrValid, new: SetattrIn) -> Result<Attr> {
        let request = SetattrIn { valid: valid.bits(), ..new };
        Ok(parse::<AttrOut>(&self.call(Opcode::Setattr, node, &[request.as_slice()])?).attr)
    }

    pub fn chmod(&mut self, node: u64, mode: u32) -> Result<Attr> {
        self.setattr(node, SetattrValid::MODE, SetattrIn { mode, ..Default::default() })
    }

    pub fn chown(&mut self, node: u64, uid: u32, gid: u32) -> Result<Attr> {
        let valid = SetattrValid::UID | SetattrValid::GID;
        self.setattr(node, valid, SetattrIn { uid, gid, ..Default::default() })
    }

    pub fn attr(&mut self, path: &str) -> Attr {
        let node = self.node(path);
        self.getattr(node).unwrap()
    }

    pub fn open(&mut self, node: u64, flags: u32) -> Result<u64> {
        let request = OpenIn { flags, fuse_flags: 0 };
        Ok(parse::<OpenOut>(&self.call(Opcode::Open, node, &[request.as_slice()])?).fh)
    }

    pub fn open_path(&mut self, path: &str, flags: u32) -> u64 {
        let node = self.node(path);
        self.open(node, flags).unwrap()
    }

    pub fn release(&mut self, fh: u64) {
        let request = ReleaseIn { fh, ..Default::default() };
        self.call(Opcode::Release, 0, &[request.as_slice()]).unwrap();
    }

    /// Returns the node and a handle. Like `open` with `O_CREAT | O_TRUNC`.
    pub fn create(&mut self, dir: u64, name: impl AsRef<[u8]>) -> Result<(u64, u64)> {
        let flags = READ_WRITE | (libc::O_CREAT | libc::O_TRUNC) as u32;
        let request = CreateIn { flags, mode: 0o100666, umask: 0o022, fuse_flags: 0 };
        let reply = self.call(Opcode::Create, dir, &[request.as_slice(), &c(name)])?;
        Ok((parse::<EntryOut>(&reply).nodeid, parse::<OpenOut>(&reply[size_of::<EntryOut>()..]).fh))
    }

    pub fn read(&mut self, fh: u64, offset: u64, size: u32) -> Result<Vec<u8>> {
        self.call(Opcode::Read, 0, &[ReadIn { fh, offset, size, ..Default::default() }.as_slice()])
    }

    pub fn write(&mut self, fh: u64, offset: u64, data: &[u8]) -> Result<u32> {
        self.write_with(WriteIn { fh, offset, ..Default::default() }, data)
    }

    pub fn write_with(&mut self, how: WriteIn, data: &[u8]) -> Result<u32> {
        let request = WriteIn { size: data.len() as u32, ..how };
        Ok(parse::<WriteOut>(&self.call(Opcode::Write, 0, &[request.as_slice(), data])?).size)
    }

    pub fn mkdir(&mut self, dir: u64, name: &str) -> Result<u64> {
        let request = MkdirIn { mode: 0o755, umask: 0 };
        self.make(Opcode::Mkdir, dir, &[request.as_slice(), &c(name)])
    }

    pub fn mkfifo(&mut self, dir: u64, name: &str) -> Result<u64> {
        self.mknod(dir, name, libc::S_IFIFO | 0o644, 0)
    }

    pub fn mknod(&mut self, dir: u64, name: &str, mode: u32, rdev: u32) -> Result<u64> {
        let request = MknodIn { mode, rdev, ..Default::default() };
        self.make(Opcode::Mknod, dir, &[request.as_slice(), &c(name)])
    }

    pub fn symlink(&mut self, dir: u64, name: &str, target: &str) -> Result<u64> {
        self.make(Opcode::Symlink, dir, &[&c(name), &c(target)])
    }

    pub fn link(&mut self, node: u64, dir: u64, name: &str) -> Result<u64> {
        self.make(Opcode::Link, dir, &[node.as_slice(), &c(name)])
    }

    pub fn unlink(&mut self, dir: u64, name: &str) -> Result<()> {
        self.call(Opcode::Unlink, dir, &[&c(name)]).map(drop)
    }

    pub fn rename(&mut self, from: (u64, &str), to: (u64, &str), flags: u32) -> Result<()> {
        let request = Rename2In { newdir: to.0, flags, padding: 0 };
        self.call(Opcode::Rename2, from.0, &[request.as_slice(), &c(from.1), &c(to.1)]).map(drop)
    }

    pub fn setxattr(&mut self, node: u64, name: &str, value: &[u8]) -> Result<()> {
        self.setxattr_with(node, name, value, 0)
    }

    /// `extra_flags` are those of `FUSE_SETXATTR_EXT`.
    pub fn setxattr_with(
        &mut self,
        node: u64,
        name: &str,
        value: &[u8],
        extra_flags: u64,
    ) -> Result<()> {
        let request = SetxattrIn { size: value.len() as u32, flags: 0 };
        let body = [request.as_slice(), extra_flags.as_slice(), &c(name), value];
        self.call(Opcode::Setxattr, node, &body).map(drop)
    }

    pub fn getxattr(&mut self, node: u64, name: &str, size: u32) -> Result<Vec<u8>> {
        self.call(Opcode::Getxattr, node, &[GetxattrIn { size, padding: 0 }.as_slice(), &c(name)])
    }

    pub fn opendir(&mut self, dir: u64) -> Result<Vec<u8>> {
        self.call(Opcode::Opendir, dir, &[OpenIn::default().as_slice()])
    }

    /// The names with their nodes and types, a page at a time.
    pub fn list(&mut self, dir: u64) -> Vec<(Vec<u8>, u64, u32)> {
        let opened = self.opendir(dir).unwrap();
        let mut request =
            ReadIn { fh: parse::<OpenOut>(&opened).fh, size: 4096, ..Default::default() };
        let mut entries = Vec::new();
        loop {
            let page = self.call(Opcode::Readdirplus, dir, &[request.as_slice()]).unwrap();
            if page.is_empty() {
                let release = ReleaseIn { fh: request.fh, ..Default::default() };
                self.call(Opcode::Releasedir, dir, &[release.as_slice()]).unwrap();
                return entries;
            }
            let mut rest = &page[..];
            while !rest.is_empty() {
                let Direntplus { entry_out, dirent } = parse(rest);
                let name = &rest[size_of::<Direntplus>()..];
                let len = dirent.namelen as usize;
                entries.push((name[..len].to_vec(), entry_out.nodeid, dirent.type_));
                (request.offset, rest) = (dirent.off, &name[len.next_multiple_of(8)..]);
            }
        }
    }

    /// `offsets` are in the file and in the window.
    pub fn map(&mut self, node: u64, offsets: (u64, u64), len: u64, write: bool) -> Result<()> {
        let (foffset, moffset) = offsets;
        let flags = 2 | u64::from(write);
        let request = SetupmappingIn { fh: u64::MAX, foffset, len, flags, moffset };
        self.call(Opcode::SetupMapping, node, &[request.as_slice()]).map(drop)
    }

    pub fn unmap(&mut self, moffset: u64, len: u64) -> Result<()> {
        let range = RemovemappingOne { moffset, len };
        self.call(Opcode::RemoveMapping, ROOT, &[1u32.as_slice(), range.as_slice()]).map(drop)
    }

    fn make(&mut self, opcode: Opcode, dir: u64, body: &[&[u8]]) -> Result<u64> {
        Ok(parse::<EntryOut>(&self.call(opcode, dir, body)?).nodeid)
    }
}
