//! Runs fuse-backend-rs on a private copy of a request.
//!
//! fuse-backend-rs takes only descriptor chains of an older vm-memory. So it gets one permanent chain,
//! in memory that the guest cannot change between a check and a use.

use std::io;
use std::sync::Arc;

use fuse_backend_rs::abi::fuse_abi::{FsOptions, InHeader, InitIn, InitOut, OutHeader};
use fuse_backend_rs::api::server::{MAX_BUFFER_SIZE, Server};
use fuse_backend_rs::transport::{FsCacheReqHandler, Reader, VirtioFsWriter};
use fuse_memory::{ByteValued, Bytes, GuestAddress, GuestMemory, GuestMemoryMmap};
use fuse_queue::desc::split::Descriptor;
use fuse_queue::{DescriptorChain, Queue, QueueT};
use rustix::io::Errno;
use turnstile_devices::virtio::Chain;
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};

use super::INIT;
use super::message::{IN_HEADER, OUT_HEADER, Outcome, arguments, read_request, read_value, reply};
use super::recent::SETXATTR_EXT;
use crate::share::Share;
use crate::window::Window;

/// The room for a request, and again for a reply. Only the pages that get used cost memory.
const ROOM: usize = MAX_BUFFER_SIZE as usize + 4096;

/// The descriptor table is at address 0.
const AVAILABLE_RING: u32 = 64;
const REQUEST: usize = 128;
const REPLY: usize = REQUEST + ROOM;

pub(super) struct Codec {
    memory: Arc<GuestMemoryMmap>,
    chain: DescriptorChain<Arc<GuestMemoryMmap>>,
    window: Option<Window>,
}

impl Codec {
    pub fn new(window: Option<Window>) -> io::Result<Self> {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), REPLY + ROOM)]);
        let memory = Arc::new(memory.map_err(io::Error::other)?);
        // No flags, and one request, whose head is descriptor 0.
        let ring = GuestAddress(AVAILABLE_RING.into());
        memory.write_obj([0, 1u16.to_le(), 0], ring).map_err(io::Error::other)?;
        let mut queue = Queue::new(2).map_err(io::Error::other)?;
        queue.set_avail_ring_address(Some(AVAILABLE_RING), None);
        queue.set_ready(true);
        let chain = queue.pop_descriptor_chain(memory.clone()).ok_or(Errno::NOBUFS)?;
        Ok(Self { memory, chain, window })
    }

    /// `header` is what the caller has checked, and counts for more than the guest's copy.
    pub fn serve(
        &mut self,
        server: &Server<Arc<Share>>,
        header: &InHeader,
        chain: &Chain,
    ) -> io::Result<Outcome> {
        self.load(header, chain)?;
        let reader = Reader::from_descriptor_chain(&*self.memory, self.chain.clone())
            .map_err(|_| Errno::IO)?;
        let writer =
            VirtioFsWriter::new(&*self.memory, self.chain.clone()).map_err(|_| Errno::IO)?;
        let window = self.window.as_mut().map(|window| window as &mut dyn FsCacheReqHandler);
        server.handle_message(reader, writer.into(), window, None).map_err(|_| Errno::INVAL)?;

        let mut out = OutHeader::default();
        out.as_mut_slice().copy_from_slice(&self.bytes()?[REPLY..][..OUT_HEADER]);
        let Some(len) = (out.len as usize).checked_sub(OUT_HEADER) else {
            return Ok(Outcome::Silent);
        };
        if out.error != 0 {
            return Err(io::Error::from_raw_os_error(-out.error));
        }
        let body = self.bytes()?[REPLY + OUT_HEADER..].get_mut(..len).ok_or(Errno::IO)?;
        if header.opcode == INIT
            && let Some(reply) = InitOut::from_mut_slice(body)
        {
            complete_init(reply, chain);
        }
        reply(chain, body)
    }

    #[expect(clippy::cast_possible_truncation, reason = "no length is over ROOM")]
    fn load(&mut self, header: &InHeader, chain: &Chain) -> io::Result<()> {
        let asked = chain.readable.len().min(ROOM);
        let room = chain.writable.len().min(ROOM);
        let table = [
            Descriptor::new(REQUEST as u64, asked as u32, VRING_DESC_F_NEXT as u16, 1),
            Descriptor::new(REPLY as u64, room as u32, VRING_DESC_F_WRITE as u16, 0),
        ];
        let bytes = self.bytes()?;
        for (slot, descriptor) in bytes.chunks_mut(size_of::<Descriptor>()).zip(table) {
            slot.copy_from_slice(descriptor.as_slice());
        }
        bytes[REPLY..][..OUT_HEADER].fill(0);
        let (head, body) = bytes[REQUEST..][..asked].split_at_mut(IN_HEADER);
        head.copy_from_slice(header.as_slice());
        read_request(chain, IN_HEADER, body)
    }

    fn bytes(&mut self) -> io::Result<&mut [u8]> {
        let start = self.memory.get_host_address(GuestAddress(0)).map_err(io::Error::other)?;
        // SAFETY: the memory is this long, and is reached only through `self`, which is borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, REPLY + ROOM) })
    }
}

/// Adds what fuse-backend-rs has no way to say.
fn complete_init(reply: &mut InitOut, chain: &Chain) {
    /// `FUSE_DIRECT_IO_ALLOW_MMAP`, without which an uncached file has no shared mappings.
    const ALLOW_MMAP: u32 = 1 << 4;
    const PAGE_SHIFT: u16 = 12;
    reply.map_alignment = PAGE_SHIFT;
    if let Ok(offered) = arguments::<InitIn>(chain) {
        reply.flags |= offered.flags & SETXATTR_EXT;
    }
    if u64::from(reply.flags) & FsOptions::INIT_EXT.bits() != 0 {
        let offered = read_value::<u32>(chain, IN_HEADER + size_of::<InitIn>());
        reply.flags2 |= offered.unwrap_or(0) & ALLOW_MMAP;
    }
}
