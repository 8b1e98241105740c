//! The memory and the descriptors of one FUSE request, which are used again and again.

use turnstile_bare_common::step::Operation;

use super::fuse::{IN_HEADER_BYTES, OUT_HEADER_BYTES, Request, Results};
use crate::memory::{Buffer, Heap};
use crate::virtio::{Descriptor, Queue};

/// How many descriptors a slot has to itself.
pub const DESCRIPTORS: u16 = 5;

/// The room for a header with its arguments or results: whole cache lines, so that each line has
/// one writer.
const MESSAGE_BYTES: u32 = 192;

pub struct Slot {
    head: u16,
    /// The request's ID, which no other request in flight has.
    unique: u64,
    in_header: Buffer,
    arguments: Buffer,
    out_header: Buffer,
    results: Buffer,
    pub data: Buffer,
}

impl Slot {
    /// The `index`th slot of a queue, with page-aligned data.
    pub fn new(index: u16, data_bytes: u32, heap: &mut Heap) -> Self {
        let mut results = heap.allocate(2 * MESSAGE_BYTES);
        let mut arguments = results.take(MESSAGE_BYTES);
        Self {
            head: index * DESCRIPTORS,
            unique: u64::from(index) << 48,
            in_header: arguments.take(IN_HEADER_BYTES),
            arguments,
            out_header: results.take(OUT_HEADER_BYTES),
            results,
            data: heap.allocate(data_bytes),
        }
    }

    /// Offers a request from root, without publishing it.
    ///
    /// Headers, arguments and data get a descriptor each, as they do from Linux. The C virtiofsd
    /// copies the data of a write that is framed in any other way.
    pub fn submit(&mut self, queue: &mut Queue, node: u64, request: Request<'_>) {
        let shape = request.encode(&mut self.arguments, self.data.len());
        let data_bytes = |direction| match request {
            Request::Transfer { operation, .. } if operation == direction => self.data.len(),
            _ => 0,
        };
        let sent = data_bytes(Operation::Write);
        let received = data_bytes(Operation::Read);
        // Odd numbers are for interrupts.
        self.unique += 2;
        self.in_header.store(0, IN_HEADER_BYTES + shape.argument_bytes + sent);
        self.in_header.store(4, shape.opcode);
        self.in_header.store(8, self.unique);
        self.in_header.store(16, node);

        let front = |buffer, bytes, writes| Descriptor { bytes, ..Descriptor::of(buffer, writes) };
        let header = Descriptor::of(&self.in_header, false);
        let arguments = front(&self.arguments, shape.argument_bytes, false);
        let reply = Descriptor::of(&self.out_header, true);
        let results = front(&self.results, shape.result_bytes, true);
        let data = Descriptor::of(&self.data, received != 0);
        let chain: &[Descriptor] = match (sent, received, shape.result_bytes) {
            (1.., ..) => &[header, arguments, data, reply, results],
            (_, 1.., _) => &[header, arguments, reply, data],
            (.., 1..) => &[header, arguments, reply, results],
            _ => &[header, arguments, reply],
        };
        queue.push(self.head, chain);
    }

    /// What came back, or the `errno`.
    pub fn reply(&self) -> Result<Results<'_>, u32> {
        assert!(self.out_header.load::<u64>(8) == self.unique, "a request came back unanswered");
        let bytes = self.out_header.load::<u32>(0).checked_sub(OUT_HEADER_BYTES);
        match self.out_header.load::<u32>(4).wrapping_neg() {
            0 => Ok(Results { fields: &self.results, bytes: bytes.expect("a reply is too short") }),
            errno => Err(errno),
        }
    }

    /// Sends a request through an otherwise empty queue, and waits for it.
    pub fn execute(
        &mut self,
        queue: &mut Queue,
        node: u64,
        request: Request<'_>,
    ) -> Result<Results<'_>, u32> {
        self.submit(queue, node, request);
        queue.complete(self.head);
        self.reply()
    }
}
