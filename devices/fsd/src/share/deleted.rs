//! Deleted files in a saved session. Only the server's descriptor keeps such a file, so its contents
//! are saved, and each restore makes a copy of its own.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{self, AtFlags, CWD, MemfdFlags, Mode, OFlags, SeekFrom, Statx};
use rustix::fs::{Timespec, Timestamps};
use rustix::io::Errno;

use super::Share;
use super::acl::AclKind;
use super::host::{self, HostFile, Owner};
use super::nodes::Inode;
use super::privileges::CAPABILITY;
use super::records::SET_ID;
use super::scope::Scope;
use crate::state::{DeletedFile, Path, Reader, Time, Writer, damaged};

const CHUNK_BYTES: usize = 256 << 10;

/// The limit for all xattrs of one file.
const MAX_XATTR_BYTES: usize = 4 << 20;

const ACCESS_ACL: &CStr = AclKind::Access.name();

impl Share {
    pub(super) fn describe_deleted(&self, inode: &Inode, stat: &Statx) -> io::Result<DeletedFile> {
        let mut dir = self.path_of_descriptor(inode).unwrap_or_default();
        dir.pop();
        Ok(DeletedFile {
            dir,
            size: stat.stx_size,
            mode: host::mode(stat).bits(),
            uid: stat.stx_uid,
            gid: stat.stx_gid,
            atime: (stat.stx_atime.tv_sec, stat.stx_atime.tv_nsec),
            mtime: (stat.stx_mtime.tv_sec, stat.stx_mtime.tv_nsec),
            xattrs: self.copied_xattrs(inode)?,
        })
    }

    /// Writes the first `size` bytes of a file, without its holes.
    pub(super) fn save_contents(
        &self,
        inode: &Inode,
        size: u64,
        state: &mut Writer<'_>,
    ) -> io::Result<()> {
        let file = File::from(self.reopen(inode, OFlags::RDONLY)?);
        let mut chunk = vec![0; CHUNK_BYTES];
        let mut offset = 0;
        while offset < size {
            offset = match fs::seek(&file, SeekFrom::Data(offset)) {
                Err(Errno::NXIO) => break,
                data => data?,
            };
            let end = fs::seek(&file, SeekFrom::Hole(offset))?.min(size);
            while offset < end {
                let len = usize::try_from(end - offset).unwrap_or(usize::MAX).min(CHUNK_BYTES);
                file.read_exact_at(&mut chunk[..len], offset)?;
                state.write_item(&offset)?;
                state.write_bytes(&chunk[..len])?;
                offset += len as u64;
            }
        }
        state.end_list()
    }

    /// Makes the file of the restored node `node` from the contents that come next in `state`.
    pub(super) fn restore_contents(
        &self,
        node: u64,
        saved: &DeletedFile,
        state: &mut Reader<'_>,
    ) -> io::Result<Inode> {
        let (file, scope) = self.create_nameless(&saved.dir)?;
        file.set_len(saved.size)?;
        while let Some(offset) = state.read_item::<u64>()? {
            let bytes = state.read_bytes()?;
            if offset.saturating_add(bytes.len() as u64) > saved.size {
                return Err(damaged("a deleted file has data past its end"));
            }
            file.write_all_at(&bytes, offset)?;
        }
        let copy = HostFile::behind(&file)?;
        Ok(self.nodes().adopt_copy(node, copy, scope))
    }

    /// Sets all that can be set, and returns the first error.
    pub(super) fn restore_attributes(&self, inode: &Inode, saved: &DeletedFile) -> io::Result<()> {
        let owner = self.restore_owner(inode, Owner { uid: saved.uid, gid: saved.gid });
        let xattrs = self.restore_xattrs(inode, &saved.xattrs);
        let mut mode = Mode::from_raw_mode(saved.mode);
        if !inode.privileged || owner.is_err() {
            mode -= SET_ID;
        }
        let mode = self.records.chmod(inode, mode);
        let times = Timestamps {
            last_access: timespec(saved.atime),
            last_modification: timespec(saved.mtime),
        };
        let times = fs::utimensat(CWD, host::path_of(inode), &times, AtFlags::empty());
        Ok(owner.and(xattrs).and(mode).and(times)?)
    }

    /// The file lies in `dir` if it can, since an `O_TMPFILE` can get a name only on its own mount.
    fn create_nameless(&self, dir: &Path) -> io::Result<(File, Scope)> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        for path in [dir, &Path::new()] {
            if !self.options.read_only
                && let Some(dir) = self.follow(path)?
                && let Ok(fd) = fs::openat(&dir.fd, c".", flags, Mode::RUSR | Mode::WUSR)
            {
                let is_privileged = self.nodes().scope_at(path) == Scope::Inside;
                return Ok((fd.into(), if is_privileged { Scope::Inside } else { Scope::Outside }));
            }
        }
        log::debug!("a deleted file is restored in memory, since the directory cannot take it");
        Ok((fs::memfd_create("fsd-deleted", MemfdFlags::CLOEXEC)?.into(), Scope::Outside))
    }

    /// An ordinary user's server keeps the owner in a record, which is among the xattrs.
    fn restore_owner(&self, inode: &Inode, owner: Owner) -> rustix::io::Result<()> {
        if self.owner_map.is_some() || owner == Owner::of(&host::stat(inode)?) {
            return Ok(());
        }
        if owner.uid == u32::MAX || owner.gid == u32::MAX {
            return Err(Errno::INVAL);
        }
        owner.assign_to(inode)
    }

    fn copied_xattrs(&self, inode: &Inode) -> io::Result<Vec<(CString, Vec<u8>)>> {
        let names = match host::xattr_names(inode) {
            Err(Errno::OPNOTSUPP) => return Ok(Vec::new()),
            names => names?,
        };
        let mut xattrs = Vec::new();
        let mut total_bytes = 0;
        for name in names.split_inclusive(|&byte| byte == 0) {
            if let Ok(name) = CStr::from_bytes_with_nul(name)
                && is_copied(inode, name)
                && let Some(value) = self.records.load(inode, name)
            {
                total_bytes += value.len();
                if total_bytes > MAX_XATTR_BYTES {
                    return Err(io::Error::other("a deleted file has over 4 MiB of xattrs"));
                }
                xattrs.push((name.to_owned(), value));
            }
        }
        Ok(xattrs)
    }

    fn restore_xattrs(
        &self,
        inode: &Inode,
        xattrs: &[(CString, Vec<u8>)],
    ) -> rustix::io::Result<()> {
        // The copy has inherited its directory's default ACL.
        self.records.remove(inode, ACCESS_ACL)?;
        for (name, value) in xattrs.iter().filter(|(name, _)| is_copied(inode, name)) {
            self.records.store(inode, name, value)?;
        }
        Ok(())
    }
}

/// The host's labels are the host's to give, and capabilities reach it only where the guest's would.
fn is_copied(inode: &Inode, xattr: &CStr) -> bool {
    xattr.to_bytes().starts_with(b"user.")
        || xattr == ACCESS_ACL
        || (xattr == CAPABILITY && inode.privileged)
}

fn timespec((tv_sec, nanoseconds): Time) -> Timespec {
    Timespec { tv_sec, tv_nsec: nanoseconds.into() }
}
