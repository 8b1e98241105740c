//! The DAX window. The window is the VMM's memory, so the server can only ask for files to be mapped.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Arc, Mutex};

use fuse_backend_rs::abi::virtio_fs::{RemovemappingOne, SetupmappingFlags};
use fuse_backend_rs::transport::FsCacheReqHandler;
use rustix::io::Errno;
use rustix::mm::ProtFlags;
use turnstile_sys::lock;
use vhost::vhost_user::message::{VhostUserMMap, VhostUserMMapFlags};
use vhost::vhost_user::{Backend, VhostUserFrontendReqHandler};

use crate::Options;
use crate::mapping::Mapping;
use crate::state;

const PAGE: u64 = 4096;

/// `VIRTIO_FS_SHMCAP_ID_CACHE`.
const REGION: u8 = 0;

#[derive(Clone)]
pub(crate) struct Window {
    size: u64,
    readahead: bool,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    vmm: Option<Backend>,
    in_use: bool,
}

impl Window {
    pub fn new(options: &Options) -> Self {
        Self { size: options.dax_window, readahead: options.dax_readahead, state: Arc::default() }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn connect(&self, vmm: Backend) {
        lock(&self.state).vmm = Some(vmm);
    }

    /// Takes back what an earlier mount left mapped.
    pub fn clear(&self) {
        if std::mem::take(&mut lock(&self.state).in_use)
            && let Ok(vmm) = self.vmm()
            && let Err(error) = self.range(0, self.size).and_then(|all| vmm.shmem_unmap(&all))
        {
            log::warn!("the VMM has not emptied the DAX window: {error}");
        }
    }

    /// Makes a saved mapping again. Nothing is read ahead, since the guest may never use it.
    pub fn restore(&self, mapping: &state::Mapping, file: BorrowedFd<'_>) -> io::Result<()> {
        self.send_map(&self.map_request(mapping)?, file)
    }

    fn map_request(&self, mapping: &state::Mapping) -> io::Result<VhostUserMMap> {
        let state::Mapping { window_offset, file_offset, len, is_writable } = *mapping;
        let mut request = self.range(window_offset, len)?;
        let end = file_offset.checked_add(len).and_then(|end| i64::try_from(end).ok());
        if end.is_none() || !file_offset.is_multiple_of(PAGE) {
            return Err(Errno::INVAL.into());
        }
        request.fd_offset = file_offset;
        if is_writable {
            request.flags = VhostUserMMapFlags::WRITABLE.bits();
        }
        Ok(request)
    }

    fn send_map(&self, request: &VhostUserMMap, file: BorrowedFd<'_>) -> io::Result<()> {
        lock(&self.state).in_use = true;
        self.vmm()?.shmem_map(request, &file).map(drop)
    }

    fn range(&self, shm_offset: u64, len: u64) -> io::Result<VhostUserMMap> {
        let inside = shm_offset.checked_add(len).is_some_and(|end| end <= self.size);
        if !inside || len == 0 || !(shm_offset | len).is_multiple_of(PAGE) {
            return Err(Errno::INVAL.into());
        }
        Ok(VhostUserMMap { shmid: REGION, shm_offset, len, ..Default::default() })
    }

    fn vmm(&self) -> io::Result<Backend> {
        Ok(lock(&self.state).vmm.clone().ok_or(Errno::NOSYS)?)
    }
}

impl FsCacheReqHandler for Window {
    fn map(&mut self, from: u64, to: u64, len: u64, flags: u64, fd: RawFd) -> io::Result<()> {
        let is_writable = flags & SetupmappingFlags::WRITE.bits() != 0;
        let mapping = state::Mapping { window_offset: to, file_offset: from, len, is_writable };
        let request = self.map_request(&mapping)?;
        // SAFETY: `Share::setupmapping` keeps the file open during this call.
        let file = unsafe { BorrowedFd::borrow_raw(fd) };
        if self.readahead {
            read_ahead(file, from);
        }
        self.send_map(&request, file)
    }

    fn unmap(&mut self, ranges: Vec<RemovemappingOne>) -> io::Result<()> {
        let requests = ranges.iter().map(|range| self.range(range.moffset, range.len));
        let vmm = self.vmm()?;
        for request in requests.collect::<io::Result<Vec<_>>>()? {
            vmm.shmem_unmap(&request)?;
        }
        Ok(())
    }
}

/// One fault in a mapping that wants huge pages reads 2 MiB into one folio, and starts on the next.
/// `fadvise` would read into small pages, which no huge mapping can use.
fn read_ahead(file: BorrowedFd<'_>, offset: u64) {
    if let Ok(mapping) = Mapping::new(file, offset, 1, ProtFlags::READ) {
        mapping.prefer_huge_pages();
        mapping.touch();
    }
}
