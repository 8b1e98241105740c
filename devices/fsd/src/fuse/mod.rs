//! From a request's buffers to its reply.
//!
//! File data moves straight between the file and the guest's memory (`data`). Everything else is
//! copied out of the guest's reach, and decoded by fuse-backend-rs (`codec`) if that can serve it
//! and the request is not a `frequent` one.

mod codec;
mod data;
mod frequent;
mod locks;
mod message;
mod recent;
mod snapshot;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use fuse_backend_rs::abi::fuse_abi::{InHeader, InitIn, Opcode, OutHeader, ReadIn, WriteOut};
use fuse_backend_rs::api::server::Server;
use fuse_memory::ByteValued;
use rustix::io::Errno;
use turnstile_devices::virtio::Chain;
use turnstile_sys::Event;

use self::codec::Codec;
use self::data::DataPath;
use self::message::{OUT_HEADER, Outcome, arguments, read_value, reply, write_reply};
pub(crate) use self::snapshot::Restored;
use crate::share::{LockWait, Share};
use crate::statistics::Statistics;
use crate::window::Window;

const INIT: u32 = Opcode::Init as u32;
const DESTROY: u32 = Opcode::Destroy as u32;
const LOOKUP: u32 = Opcode::Lookup as u32;
const FORGET: u32 = Opcode::Forget as u32;
const GETATTR: u32 = Opcode::Getattr as u32;
const READ: u32 = Opcode::Read as u32;
const WRITE: u32 = Opcode::Write as u32;
const SETXATTR: u32 = Opcode::Setxattr as u32;
const GETLK: u32 = Opcode::Getlk as u32;
const SETLK: u32 = Opcode::Setlk as u32;
const SETLKW: u32 = Opcode::Setlkw as u32;
const INTERRUPT: u32 = Opcode::Interrupt as u32;
const COPY_FILE_RANGE: u32 = Opcode::CopyFileRange as u32;
// fuse-backend-rs has no names for these.
const SYNCFS: u32 = 50;
const TMPFILE: u32 = 51;
const STATX: u32 = 52;

/// The opcodes that a read-only share refuses. `Share` itself refuses to open or map for writing.
const CHANGING: u64 = {
    use Opcode::*;
    set(&[Setattr, Symlink, Mknod, Mkdir, Unlink, Rmdir, Rename, Rename2, Link, Write])
        | set(&[Setxattr, Removexattr, Create, Fallocate, CopyFileRange])
        | 1 << TMPFILE
};

/// The opcodes that always wait for the disk.
const SLOW: u64 = {
    use Opcode::*;
    set(&[Fsync, Fsyncdir, Fallocate, CopyFileRange]) | 1 << SYNCFS
};

const fn set(opcodes: &[Opcode]) -> u64 {
    match opcodes {
        [] => 0,
        [first, rest @ ..] => 1 << *first as u32 | set(rest),
    }
}

fn is_in(set: u64, opcode: u32) -> bool {
    set.checked_shr(opcode).is_some_and(|bits| bits & 1 == 1)
}

/// What has become of a request on its queue's own thread.
pub(crate) enum Attempt {
    /// The reply has this many bytes.
    Done(u32),
    /// The request would hold up its queue, and needs [`Handler::serve`].
    Slow,
    /// The request needs [`Handler::retry`] until it gets its lock.
    Blocked(BlockedRequest),
}

pub(crate) struct BlockedRequest {
    header: InHeader,
    since: Instant,
    wait: LockWait,
}

impl BlockedRequest {
    pub fn is_interrupted(&self) -> bool {
        self.wait.is_interrupted()
    }

    /// Has the next try answer `EINTR`.
    pub fn interrupt(&self) {
        self.wait.interrupt();
    }
}

/// The state that the threads of all queues share.
pub(crate) struct Dispatcher {
    share: Arc<Share>,
    server: Server<Arc<Share>>,
    window: Option<Window>,
    statistics: Statistics,
    read_only: bool,
    has_setxattr_ext: AtomicBool,
}

impl Dispatcher {
    pub fn new(
        share: Share,
        window: Option<Window>,
        statistics: Statistics,
        read_only: bool,
    ) -> Self {
        let share = Arc::new(share);
        Self {
            server: Server::new(share.clone()),
            share,
            window,
            statistics,
            read_only,
            has_setxattr_ext: AtomicBool::new(false),
        }
    }

    /// See [`Share::removal`].
    pub fn removal(&self) -> Arc<Event> {
        self.share.removal.clone()
    }

    /// Closes the guest's files and frees its locks. The next `FUSE_INIT` empties the DAX window.
    pub fn forget_all(&self) {
        self.share.forget_all();
    }
}

/// Serves requests on one thread.
pub(crate) struct Handler {
    dispatcher: Arc<Dispatcher>,
    codec: Codec,
    data: DataPath,
    queue: usize,
}

impl Handler {
    pub fn new(dispatcher: Arc<Dispatcher>, queue: usize) -> io::Result<Self> {
        let codec = Codec::new(dispatcher.window.clone())?;
        Ok(Self { dispatcher, codec, data: DataPath::default(), queue })
    }

    /// A handler for another thread of the same queue.
    pub fn try_clone(&self) -> io::Result<Self> {
        Self::new(self.dispatcher.clone(), self.queue)
    }

    /// Serves a request unless it would wait for the disk or for a lock. `clock` says when the request
    /// began, and is moved to its end.
    pub fn try_serve(&mut self, chain: &Chain, clock: &mut Instant) -> Attempt {
        self.answer(chain, clock, false)
    }

    /// Returns the length of the reply, however long the disk takes.
    pub fn serve(&mut self, chain: &Chain, mut since: Instant) -> u32 {
        match self.answer(chain, &mut since, true) {
            Attempt::Done(written) => written,
            // The guest has changed the request since it was found to be slow.
            Attempt::Blocked(request) => self.refuse(chain, request),
            Attempt::Slow => 0,
        }
    }

    /// Returns the length of the reply, or `None` if the request must go on waiting.
    pub fn retry(&self, chain: &Chain, request: &BlockedRequest) -> Option<u32> {
        let body = match self.dispatcher.share.retry_lock(&request.wait) {
            Ok(false) => return None,
            Ok(true) => Ok(Some(0)),
            Err(error) => Err(error),
        };
        Some(self.finish(chain, &request.header, &body, request.since.elapsed()))
    }

    /// Answers `ENOLCK`, and returns the length of that reply.
    pub fn refuse(&self, chain: &Chain, request: BlockedRequest) -> u32 {
        self.finish(chain, &request.header, &Err(Errno::NOLCK.into()), request.since.elapsed())
    }

    /// Changes whenever the guest may have freed a lock.
    pub fn lock_changes(&self) -> u64 {
        self.dispatcher.share.lock_changes()
    }

    fn answer(&mut self, chain: &Chain, clock: &mut Instant, may_block: bool) -> Attempt {
        let (header, outcome) = match read_value::<InHeader>(chain, 0) {
            Ok(header) => (header, self.perform(&header, chain, may_block)),
            Err(error) => (InHeader::default(), Err(error)),
        };
        let since = *clock;
        let body = match outcome {
            Ok(Outcome::Deferred) => return Attempt::Slow,
            Ok(Outcome::Blocked(wait)) => {
                return Attempt::Blocked(BlockedRequest { header, since, wait });
            }
            Ok(Outcome::Silent) => Ok(None),
            Ok(Outcome::Replied(len)) => Ok(Some(len)),
            Err(error) => Err(error),
        };
        *clock = Instant::now();
        Attempt::Done(self.finish(chain, &header, &body, *clock - since))
    }

    /// Counts a request, and puts a header before the `body` bytes of its reply, if it has one.
    /// Returns the length of the reply.
    fn finish(
        &self,
        chain: &Chain,
        header: &InHeader,
        body: &io::Result<Option<usize>>,
        took: Duration,
    ) -> u32 {
        self.dispatcher.statistics.record(self.queue, header.opcode, body.is_err(), took);
        let (body_len, error) = match body {
            Ok(None) => return 0,
            Ok(Some(len)) => (*len, 0),
            Err(error) => (0, -error.raw_os_error().unwrap_or(libc::EIO)),
        };
        let Ok(len) = u32::try_from(OUT_HEADER + body_len) else { return 0 };
        let out = OutHeader { len, error, unique: header.unique };
        if write_reply(chain, 0, out.as_slice()).is_ok() { len } else { 0 }
    }

    fn perform(
        &mut self,
        header: &InHeader,
        chain: &Chain,
        may_block: bool,
    ) -> io::Result<Outcome> {
        let Dispatcher { share, server, window, statistics, read_only, has_setxattr_ext } =
            &*self.dispatcher;
        if let Some(window) = window
            && matches!(header.opcode, INIT | DESTROY)
        {
            window.clear();
        }
        if header.opcode == INIT {
            let offered = arguments::<InitIn>(chain)?.flags;
            has_setxattr_ext.store(offered & recent::SETXATTR_EXT != 0, Relaxed);
        }
        match header.opcode {
            LOOKUP if header.len as usize <= frequent::MAX_LOOKUP_LEN => {
                frequent::lookup(share, header, chain)
            }
            GETATTR => frequent::getattr(share, header, chain),
            FORGET => frequent::forget(share, header, chain),
            READ => {
                let request: ReadIn = arguments(chain)?;
                let file = share.file(request.fh)?;
                let outcome = self.data.read(&file, &request, chain, may_block)?;
                if let Outcome::Replied(len) = outcome {
                    statistics.record_read(self.queue, file.inode_number, request.offset, len);
                }
                Ok(outcome)
            }
            opcode if *read_only && is_in(CHANGING, opcode) => Err(Errno::ROFS.into()),
            WRITE => {
                let Some(len) = self.data.write(share, header, chain, may_block)? else {
                    return Ok(Outcome::Deferred);
                };
                statistics.record_write(self.queue, len as usize);
                reply(chain, WriteOut { size: len, padding: 0 }.as_slice())
            }
            opcode if !may_block && is_in(SLOW, opcode) => Ok(Outcome::Deferred),
            GETLK => locks::getlk(share, chain),
            SETLK => locks::setlk(share, chain),
            SETLKW => locks::setlkw(share, header, chain),
            INTERRUPT => locks::interrupt(share, chain),
            SETXATTR => recent::setxattr(share, header, chain, has_setxattr_ext.load(Relaxed)),
            COPY_FILE_RANGE => recent::copy_file_range(share, chain),
            TMPFILE => recent::tmpfile(share, header, chain),
            STATX if share.tells_birth_times() => recent::statx(share, header, chain),
            SYNCFS => share.sync(header.nodeid).map(|()| Outcome::Replied(0)),
            _ => self.codec.serve(server, header, chain),
        }
    }
}
