//! The file system without a process or a queue around it, for a fuzzer to see into.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use rustix::thread::{UnshareFlags, unshare_unsafe};
use turnstile_devices::virtio::Chain;
use vhost::vhost_user::message::VhostUserMemoryRegion;
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddress};

use crate::fuse::{Attempt, Dispatcher, Handler};
use crate::share::Share;
use crate::statistics::Statistics;
use crate::transport::Memory;
use crate::{Options, confine};

/// The most that a request or a reply may have.
const ROOM: u32 = 1 << 17;

/// Serves requests on the thread that made it.
pub struct Direct {
    dispatcher: Arc<Dispatcher>,
    handler: Handler,
    memory: Memory,
    chain: Chain,
}

impl Direct {
    /// Confines this thread to the directory permanently.
    pub fn confine_thread(options: &Options) -> io::Result<Self> {
        let statistics = Statistics::map(&Statistics::new_file(options.queues)?)?;
        let file = rustix::fs::memfd_create("ram", rustix::fs::MemfdFlags::CLOEXEC)?;
        rustix::fs::ftruncate(&file, (2 * ROOM).into())?;
        let table = [VhostUserMemoryRegion::new(0, (2 * ROOM).into(), 0, 0)];
        let memory = Memory::map(&table, vec![file.into()], Arc::default())?;
        // SAFETY: only unsharing the descriptor table is unsafe, and this does not.
        unsafe { unshare_unsafe(UnshareFlags::FS) }?;
        let share = Share::new(confine::enter_as_thread(options)?, options)?;
        let dispatcher = Arc::new(Dispatcher::new(share, None, statistics, options.read_only));
        let handler = Handler::new(dispatcher.clone(), 0)?;
        Ok(Self { dispatcher, handler, chain: Chain::new(&memory.ram), memory })
    }

    /// Returns the session, as a snapshot stores it.
    pub fn save(&self) -> io::Result<Vec<u8>> {
        let mut state = Vec::new();
        self.dispatcher.save(&[], &mut state)?;
        Ok(state)
    }

    /// Replaces the session with a stored one.
    pub fn restore(&self, mut state: &[u8]) -> io::Result<()> {
        self.dispatcher.restore(1, &mut state).map(drop)
    }

    /// Returns the reply, for which there are `room` bytes.
    pub fn ask(&mut self, request: &[u8], room: u16) -> io::Result<Vec<u8>> {
        let request = &request[..request.len().min(ROOM as usize)];
        let narrow = |flag: u32| flag.try_into().map_err(io::Error::other);
        let len = request.len().try_into().map_err(io::Error::other)?;
        let descriptors = [
            Descriptor::new(0, len, narrow(VRING_DESC_F_NEXT)?, 1),
            Descriptor::new(ROOM.into(), room.into(), narrow(VRING_DESC_F_WRITE)?, 0),
        ];
        self.memory.ram.write(request, GuestAddress(0)).map_err(io::Error::other)?;
        self.chain.fill(0, descriptors.into_iter())?;
        let len = match self.handler.try_serve(&self.chain, &mut Instant::now()) {
            Attempt::Done(len) => len,
            Attempt::Slow => self.handler.serve(&self.chain, Instant::now()),
            Attempt::Blocked(request) => match self.handler.retry(&self.chain, &request) {
                Some(len) => len,
                None => self.handler.refuse(&self.chain, request),
            },
        };
        let mut reply = vec![0; len as usize];
        self.chain.writable.read_at(0, &mut reply);
        Ok(reply)
    }
}
