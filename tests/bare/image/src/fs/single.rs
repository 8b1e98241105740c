//! FUSE requests one at a time, for tests.

use turnstile_bare_common::line::{Found, Line, Replied};
use turnstile_bare_common::pattern::checksum;
use turnstile_bare_common::step::{Access, Lookup, Map, OpenFile, Operation};

use super::fuse::{ROOT, Request, Results};
use super::slot::Slot;
use super::{File, Share};
use crate::console::print;
use crate::memory::Heap;

const ENOENT: u32 = 2;

pub fn lookup(share: &mut Share, heap: &mut Heap, Lookup { name, descend }: Lookup) {
    let parent = if descend { share.file.node } else { ROOT };
    let mut slot = Slot::new(0, 0, heap);
    let reply = slot.execute(&mut share.queue, parent, Request::Lookup(&name));
    print_found(reply.and_then(|results| match results.entry() {
        (0, _) => Err(ENOENT),
        (node, attributes) => {
            share.file = File { parent, name, node, attributes, handle: None };
            Ok(attributes)
        }
    }));
}

pub fn getattr(share: &mut Share, heap: &mut Heap, (): ()) {
    let mut slot = Slot::new(0, 0, heap);
    let reply = slot.execute(&mut share.queue, share.file.node, Request::Getattr);
    print_found(reply.map(Results::attributes));
}

pub fn open(share: &mut Share, heap: &mut Heap, OpenFile { writable }: OpenFile) {
    let mut slot = Slot::new(0, 0, heap);
    let reply = slot.execute(&mut share.queue, share.file.node, Request::Open { writable });
    share.file.handle = reply.map(Results::handle).ok().or(share.file.handle);
    print_replied(reply.map(|_| Replied::default()));
}

pub fn transfer(share: &mut Share, heap: &mut Heap, access: Access) {
    let Access { operation, offset, bytes, fill } = access;
    let mut slot = Slot::new(0, bytes, heap);
    slot.data.contents().fill(fill);
    let request = Request::Transfer { operation, handle: share.file.handle(), offset };
    let reply = slot.execute(&mut share.queue, share.file.node, request);
    print_replied(reply.map(|results| results.transferred(operation)).map(|bytes| {
        let data = &slot.data.contents()[..bytes as usize];
        let checksum = if operation == Operation::Read { checksum(data) } else { 0 };
        Replied { error: 0, bytes, checksum }
    }));
}

pub fn map(share: &mut Share, heap: &mut Heap, map: Map) {
    let request = Request::SetupMapping { handle: share.file.handle(), map };
    let mut slot = Slot::new(0, 0, heap);
    let reply = slot.execute(&mut share.queue, share.file.node, request);
    print_replied(reply.map(|_| Replied::default()));
}

pub fn access_window(share: &mut Share, heap: &mut Heap, access: Access) {
    share.window.as_mut().expect("the share has no window").access(access, heap);
}

fn print_found(reply: Result<Found, u32>) {
    print(Line::Found(reply.unwrap_or_else(|error| Found { error, ..Found::default() })));
}

fn print_replied(reply: Result<Replied, u32>) {
    print(Line::Replied(reply.unwrap_or_else(|error| Replied { error, ..Replied::default() })));
}
