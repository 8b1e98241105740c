//! Joins the serial port to the embedder's descriptors, whose flags it never changes.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ReadWriteFlags, preadv2, read, write};
use turnstile_devices::serial::Serial;
use turnstile_sys as sys;

use crate::agent::printable;
use crate::end::EndLatch;

/// The end of the guest's output.
#[derive(Default)]
pub(crate) struct Tail(Mutex<VecDeque<u8>>);

impl Tail {
    const LEN: usize = 4096;

    pub(crate) fn push(&self, byte: u8) {
        let mut bytes = sys::lock(&self.0);
        if bytes.len() == Self::LEN {
            bytes.pop_front();
        }
        bytes.push_back(byte);
    }

    pub(crate) fn text(&self) -> String {
        let mut bytes = sys::lock(&self.0);
        let is_cut = bytes.len() == Self::LEN;
        let text = printable(&String::from_utf8_lossy(bytes.make_contiguous()));
        text.split_once('\n')
            .filter(|_| is_cut)
            .map_or(&*text, |(_, whole_lines)| whole_lines)
            .into()
    }
}

/// Takes the guest's output, on the thread of the vCPU that sends it.
pub(crate) struct Output {
    sink: Mutex<Sink>,
    latch: Arc<EndLatch>,
    pausing: Arc<sys::Event>,
    is_lossy: bool,
}

struct Sink {
    /// `None` once the reader is gone.
    fd: Option<OwnedFd>,
    /// The bytes that had no room when the VM was paused: those of one exit for each vCPU at most.
    backlog: VecDeque<u8>,
}

impl Output {
    pub(crate) fn new(
        fd: Option<OwnedFd>,
        is_lossy: bool,
        latch: Arc<EndLatch>,
        pausing: Arc<sys::Event>,
    ) -> Self {
        Self { sink: Mutex::new(Sink { fd, backlog: VecDeque::new() }), latch, pausing, is_lossy }
    }

    pub(crate) fn send(&self, byte: u8) {
        sys::lock(&self.sink).backlog.push_back(byte);
        self.flush();
    }

    /// Waits for room, or for a pause or the VM's end: a reader that never reads must not hold those up.
    pub(crate) fn flush(&self) {
        let Sink { fd: sink, backlog } = &mut *sys::lock(&self.sink);
        let timeout = if self.is_lossy { Some(Timespec::default()) } else { None };
        while let Some(fd) = sink.as_ref()
            && let Some(&byte) = backlog.front()
        {
            let mut sources = [
                PollFd::new(fd, PollFlags::OUT),
                PollFd::from_borrowed_fd(self.latch.fd(), PollFlags::IN),
                PollFd::from_borrowed_fd(self.pausing.fd(), PollFlags::IN),
            ];
            let written = match poll(&mut sources, timeout.as_ref()) {
                Ok(_) if sources[0].revents().is_empty() && self.is_lossy => break,
                Ok(_) if sources[0].revents().is_empty() => return,
                polled => polled.and_then(|_| write(fd, &[byte])),
            };
            match written {
                Ok(_) => _ = backlog.pop_front(),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(_) => *sink = None,
            }
        }
        backlog.clear();
    }
}

/// Feeds the guest, on the control thread. It reads no more while the port is full.
pub(crate) struct Input {
    source: OwnedFd,
    serial: Arc<Serial>,
    pending: Vec<u8>,
    /// Whether the source is in the epoll set. Files cannot be, and are always ready.
    watched: bool,
    at_end: bool,
}

impl Input {
    pub(crate) fn new(source: OwnedFd, serial: Arc<Serial>) -> Self {
        Self { source, serial, pending: Vec::new(), watched: false, at_end: false }
    }

    fn readable(&self) -> Events {
        Events::new(&self.source, EventSet::IN)
    }

    /// Moves input until the port is full, or the source has none.
    fn pump(&mut self, ops: &mut EventOps) {
        loop {
            if !self.pending.is_empty() {
                self.pending.drain(..self.serial.receive(&self.pending));
            }
            if !self.pending.is_empty() || self.at_end {
                return;
            }
            self.watched = ops.add(self.readable()).is_ok();
            if self.watched {
                return;
            }
            self.fill(ReadWriteFlags::empty());
        }
    }

    fn fill(&mut self, flags: ReadWriteFlags) {
        const CURRENT_POSITION: u64 = u64::MAX;
        let mut bytes = [0; 256];
        let result = match preadv2(
            &self.source,
            &mut [IoSliceMut::new(&mut bytes)],
            CURRENT_POSITION,
            flags,
        ) {
            Err(Errno::OPNOTSUPP) => read(&self.source, &mut bytes),
            result => result,
        };
        match result {
            Ok(len @ 1..) => self.pending.extend(&bytes[..len]),
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => self.at_end = true,
        }
    }
}

impl MutEventSubscriber for Input {
    fn init(&mut self, ops: &mut EventOps) {
        self.at_end = ops.add(Events::new(self.serial.has_room().eventfd(), EventSet::IN)).is_err();
        self.pump(ops);
    }

    fn process(&mut self, events: Events, ops: &mut EventOps) {
        if events.fd() != self.readable().fd() {
            self.serial.has_room().take();
        } else if ops.remove(self.readable()).is_ok() {
            self.watched = false;
            // Another reader of a shared pipe may have been quicker.
            self.fill(ReadWriteFlags::NOWAIT);
        }
        if !self.watched {
            self.pump(ops);
        }
    }
}
