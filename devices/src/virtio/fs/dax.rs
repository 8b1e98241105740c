//! Fills and empties the DAX window as the server asks. The server is not trusted with addresses:
//! [`Window`] checks every range.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use turnstile_sys as sys;
use vhost::vhost_user::VhostUserFrontendReqHandler;
use vhost::vhost_user::message::{VhostUserMMap, VhostUserMMapFlags};

use super::write_ahead::{PIECE, WriteAhead};
use crate::window::{Access, Prefault, Window};

/// The one region that virtio-fs has (5.11.6.4).
const CACHE_REGION: u8 = 0;

/// Each piece of the window is a mapping of this process's, of which Linux allows 65,530.
const MAX_PIECES: usize = 16 << 10;

/// A DAX window, and how it is filled.
pub struct Dax {
    pub(super) window: Arc<Window>,
    prefault: Option<Prefault>,
    /// Set while the server makes the mappings of a snapshot again. The guest may never use those,
    /// so they are left to be faulted in.
    pub(super) is_restoring: AtomicBool,
    write_ahead: Mutex<WriteAhead>,
    /// The offsets at which one piece ends and another starts.
    cuts: Mutex<BTreeSet<u64>>,
}

impl Dax {
    /// The largest window, which Linux cuts into as many pieces as are allowed.
    pub const LARGEST_WINDOW: u64 = MAX_PIECES as u64 * PIECE;

    /// A new mapping is read in and mapped for the guest at once if there is a `prefault`. Otherwise
    /// the guest faults on each page.
    pub fn new(window: Arc<Window>, prefault: Option<Prefault>) -> Self {
        Self {
            window,
            prefault,
            is_restoring: AtomicBool::new(false),
            write_ahead: Mutex::default(),
            cuts: Mutex::default(),
        }
    }

    /// Makes `change` to the request's range, unless the window would have too many pieces.
    fn change(
        &self,
        request: &VhostUserMMap,
        change: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        if request.shmid != CACHE_REGION {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        let start = request.shm_offset;
        let end = request.shm_offset.saturating_add(request.len);
        let mut cuts = sys::lock(&self.cuts);
        if cuts.len() - cuts.range(start..=end).count() + 1 > MAX_PIECES {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        change()?;
        while let Some(&cut) = cuts.range(start..end).next() {
            cuts.remove(&cut);
        }
        cuts.extend([start, end]);
        Ok(())
    }
}

impl VhostUserFrontendReqHandler for Dax {
    fn shmem_map(&self, request: &VhostUserMMap, file: &dyn AsRawFd) -> io::Result<u64> {
        let VhostUserMMap { shm_offset, len, fd_offset, flags, .. } = *request;
        // A mapping larger than Linux makes is left to be faulted in: it may be far more than is used.
        let is_eager = len <= PIECE && !self.is_restoring.load(Relaxed);
        let prefault = if is_eager { self.prefault.as_ref() } else { None };
        let access = Access {
            writable: flags & VhostUserMMapFlags::WRITABLE.bits() != 0,
            populate: prefault.is_some(),
        };
        // SAFETY: the caller keeps the descriptor open for this call.
        let file = unsafe { BorrowedFd::borrow_raw(file.as_raw_fd()) };
        self.change(request, || self.window.map(shm_offset, len, file, fd_offset, access))?;
        if let Some(prefault) = prefault {
            if access.writable && len == PIECE {
                // This fails at the end of the file, or on a full disk. The guest takes its own faults.
                let _ =
                    sys::lock(&self.write_ahead).prepare(&self.window, shm_offset, file, fd_offset);
            }
            let start = self.window.guest_range().start + shm_offset;
            prefault(start..start + len);
        }
        Ok(0)
    }

    fn shmem_unmap(&self, request: &VhostUserMMap) -> io::Result<u64> {
        self.change(request, || self.window.unmap(request.shm_offset, request.len)).map(|()| 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_cannot_be_cut_into_pieces_without_end() {
        let dax = Dax::new(Arc::new(Window::new(0..1 << 30).unwrap()), None);
        let file = tempfile::tempfile().unwrap();
        let request = |page: u64, pages: u64| VhostUserMMap {
            shm_offset: page << 12,
            len: pages << 12,
            ..Default::default()
        };
        let mapped =
            (0..).take_while(|page| dax.shmem_map(&request(*page, 1), &file).is_ok()).count();
        assert_eq!(mapped, MAX_PIECES);
        dax.shmem_map(&request(7, 1), &file).unwrap();
        dax.shmem_unmap(&request(0, 512)).unwrap();
        dax.shmem_map(&request(1 << 17, 1), &file).unwrap();
    }
}
