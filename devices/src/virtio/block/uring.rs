//! io_uring, for cold reads and direct I/O.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use io_uring::register::Restriction;
use io_uring::squeue::Flags;
use io_uring::{IoUring, opcode, types};
use turnstile_sys as sys;

use super::layers::{Location, Stack};
use super::options::{BlockOptions, Engine};
use super::request::{Operation, Request};
use crate::virtio::MAX_QUEUE_SIZE;

/// IORING_REGISTER_FILES
const REGISTER_FILES: u8 = 2;
/// IORING_UNREGISTER_FILES
const UNREGISTER_FILES: u8 = 3;

/// How many requests are submitted together. Fewer cost more calls, and many more would make the
/// storage and the queue's thread work by turns.
const GROUP: usize = 4;

pub(super) struct Uring {
    ring: IoUring,
    has_image: bool,
    is_enabled: bool,
    /// The requests that the kernel holds, by the index that is their user data.
    slots: Vec<Option<Box<Request>>>,
    free_slots: Vec<usize>,
}

/// Where a queue's io_uring waits between workers, since a sandboxed thread can make no other.
/// Each worker has a clone, which takes the io_uring on first use and puts it back when dropped.
pub(super) struct UringSlot {
    idle: Arc<Mutex<Option<Uring>>>,
    pub(super) taken: Option<Uring>,
}

impl UringSlot {
    /// One slot for each queue, which is empty if the queue must use threads.
    pub(super) fn for_queues(options: &BlockOptions) -> Vec<Self> {
        let new_slot = |queue| {
            let name = &options.name;
            let uring = match options.engine {
                Engine::Threads => Err(io::Error::other("engine=threads forbids it")),
                Engine::Auto | Engine::Mmap => Uring::new(),
            };
            match &uring {
                Ok(_) => log::debug!("{name}-q{queue}: cold reads and direct I/O use io_uring"),
                Err(error) => log::debug!("{name}-q{queue}: uses threads, not io_uring: {error}"),
            }
            Self { idle: Arc::new(Mutex::new(uring.ok())), taken: None }
        };
        (0..options.queues).map(new_slot).collect()
    }

    /// Takes the io_uring, if there is one. One that cannot be enabled is closed.
    pub(super) fn take(&mut self, stack: &Stack) {
        let Some(mut uring) = sys::lock(&self.idle).take() else { return };
        match uring.enable(stack) {
            Ok(()) => self.taken = Some(uring),
            Err(error) => {
                log::debug!("a disk's queue uses threads, as io_uring refuses its image: {error}");
            }
        }
    }

    /// Readies the idle io_uring for another image, or closes one that does not let go of its own.
    pub(super) fn release_image(&self) {
        sys::lock(&self.idle).take_if(|uring| uring.unregister_image().is_err());
    }
}

impl Clone for UringSlot {
    fn clone(&self) -> Self {
        Self { idle: Arc::clone(&self.idle), taken: None }
    }
}

impl Drop for UringSlot {
    fn drop(&mut self) {
        if let Some(mut uring) = self.taken.take()
            && uring.drain()
        {
            *sys::lock(&self.idle) = Some(uring);
        }
    }
}

impl Uring {
    /// Makes a ring that can only ever read and write its registered files, since seccomp does not see its
    /// requests. Fails where the host forbids io_uring, as containers do by default.
    fn new() -> io::Result<Self> {
        // A virtqueue never has more in flight, so neither of the kernel's queues can overflow.
        let ring = IoUring::builder().dontfork().setup_r_disabled().build(MAX_QUEUE_SIZE.into())?;
        ring.submitter().register_restrictions(&mut [
            Restriction::sqe_op(opcode::Readv::CODE),
            Restriction::sqe_op(opcode::Writev::CODE),
            Restriction::sqe_flags_required(Flags::FIXED_FILE.bits()),
            Restriction::register_op(REGISTER_FILES),
            Restriction::register_op(UNREGISTER_FILES),
        ])?;
        Ok(Self {
            ring,
            has_image: false,
            is_enabled: false,
            slots: Vec::new(),
            free_slots: Vec::new(),
        })
    }

    /// Registers each layer's image under its index. That is left until they are needed, because the kernel is slow to release
    /// the registered file of a process that is killed.
    fn enable(&mut self, stack: &Stack) -> io::Result<()> {
        if !self.has_image {
            let files: Vec<_> =
                stack.layers().iter().map(|it| it.image().file().as_raw_fd()).collect();
            self.ring.submitter().register_files(&files)?;
            self.has_image = true;
        }
        if !self.is_enabled {
            self.ring.submitter().register_enable_rings()?;
            self.is_enabled = true;
        }
        Ok(())
    }

    fn unregister_image(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.has_image) {
            self.ring.submitter().unregister_files()?;
        }
        Ok(())
    }

    /// Queues a read or write for the next [`Self::submit`], or gives the request back.
    pub(super) fn push(&mut self, request: Box<Request>, at: Location) -> Result<(), Box<Request>> {
        let count = |parts: &[libc::iovec]| u32::try_from(parts.len()).unwrap_or(u32::MAX);
        let file = types::Fixed(u32::try_from(at.layer).unwrap_or(u32::MAX));
        let entry = match request.operation {
            Operation::Read { .. } => {
                let parts = request.chain.writable.iovecs();
                opcode::Readv::new(file, parts.as_ptr(), count(parts)).offset(at.offset).build()
            }
            Operation::Write { .. } => {
                let parts = request.chain.readable.iovecs();
                opcode::Writev::new(file, parts.as_ptr(), count(parts)).offset(at.offset).build()
            }
            _ => return Err(request),
        };
        let slot = self.free_slots.last().copied().unwrap_or(self.slots.len());
        // SAFETY: the request owns the iovecs and the memory behind them, and stays untouched in
        // its slot until its completion is seen. `drain` waits for that.
        if unsafe { self.ring.submission().push(&entry.user_data(slot as u64)) }.is_err() {
            return Err(request);
        }
        match self.free_slots.pop() {
            Some(slot) => self.slots[slot] = Some(request),
            None => self.slots.push(Some(request)),
        }
        Ok(())
    }

    /// Hands what was pushed to the kernel, in one call.
    pub(super) fn submit(&mut self) -> io::Result<()> {
        if !self.has_unsubmitted() {
            return Ok(());
        }
        match self.ring.submit() {
            Err(error) if !is_transient(&error) => Err(error),
            _ => Ok(()),
        }
    }

    /// Submits a full group, so that the storage works while the rest of a burst is parsed.
    pub(super) fn submit_if_many(&mut self) -> io::Result<()> {
        if self.ring.submission().len() >= GROUP { self.submit() } else { Ok(()) }
    }

    /// Whether the kernel was short of memory, and [`Self::submit`] must be called again.
    pub(super) fn has_unsubmitted(&mut self) -> bool {
        !self.ring.submission().is_empty()
    }

    pub(super) fn has_finished(&mut self) -> bool {
        !self.ring.completion().is_empty()
    }

    /// A finished request, and how many bytes it moved.
    pub(super) fn take_finished(&mut self) -> Option<(Box<Request>, io::Result<usize>)> {
        let completion = self.ring.completion().next()?;
        let slot = usize::try_from(completion.user_data()).ok()?;
        let request = self.slots.get_mut(slot)?.take()?;
        self.free_slots.push(slot);
        let result = completion.result();
        Some((request, usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))))
    }

    /// Readable while [`Self::has_finished`].
    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }

    /// Waits for the kernel, which would otherwise write to the guest's memory after a reset.
    /// Returns whether the ring can be used again.
    fn drain(&mut self) -> bool {
        while self.free_slots.len() < self.slots.len() {
            if self.take_finished().is_none()
                && self.ring.submit_and_wait(1).is_err_and(|error| !is_transient(&error))
            {
                // Leaking the requests keeps their memory mapped for whatever is still running.
                std::mem::forget(std::mem::take(&mut self.slots));
                self.has_image = false;
                return false;
            }
        }
        true
    }
}

pub(super) fn is_transient(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::EBUSY))
}

impl Drop for Uring {
    /// Closing the ring would keep the image locked for some time yet.
    fn drop(&mut self) {
        // After a failure the kernel releases the image later.
        let _ = self.unregister_image();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::virtio::block::{Image, OpenOptions};

    const IMAGE: types::Fixed = types::Fixed(0);

    #[test]
    fn a_ring_serves_no_other_operation_and_no_other_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(512).unwrap();
        let mut uring = Uring::new().unwrap();
        uring.enable(&Image::open(file.path(), OpenOptions::default()).unwrap().into()).unwrap();
        let other = types::Fd(file.as_raw_fd());
        let entries = [
            opcode::Readv::new(IMAGE, std::ptr::null(), 0).build(),
            opcode::Readv::new(other, std::ptr::null(), 0).build(),
            opcode::Fsync::new(IMAGE).build(),
        ];
        let results = entries.map(|entry| {
            // SAFETY: the entry has no buffer.
            unsafe { uring.ring.submission().push(&entry) }.unwrap();
            uring.ring.submit_and_wait(1).unwrap();
            uring.ring.completion().next().unwrap().result()
        });
        assert_eq!(results, [0, -libc::EACCES, -libc::EACCES]);
        assert!(uring.ring.submitter().register_files_update(0, &[other.0]).is_err());
    }
}
