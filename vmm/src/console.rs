//! Joins the serial port to the embedder's descriptors, whose flags it never changes.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Once};

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ReadWriteFlags, preadv2, read, write};
use turnstile_devices::rate_limit::Limiter;
use turnstile_devices::serial::Serial;
use turnstile_sys as sys;

use crate::agent::printable;
use crate::end::EndLatch;
use crate::meter::Timeline;

/// The end of the guest's output.
#[derive(Default)]
pub(crate) struct Tail(Mutex<VecDeque<u8>>);

impl Tail {
    const MAX_LEN: usize = 4096;

    fn push(&self, byte: u8) {
        let mut bytes = sys::lock(&self.0);
        if bytes.len() == Self::MAX_LEN {
            bytes.pop_front();
        }
        bytes.push_back(byte);
    }

    pub(crate) fn text(&self) -> String {
        let mut bytes = sys::lock(&self.0);
        let is_cut = bytes.len() == Self::MAX_LEN;
        let text = printable(&String::from_utf8_lossy(bytes.make_contiguous()));
        match text.split_once('\n') {
            Some((_, whole_lines)) if is_cut => whole_lines.into(),
            _ => text,
        }
    }
}

/// Takes the guest's output, on the thread of the vCPU that sends it.
pub(crate) struct Output {
    sink: Mutex<Sink>,
    pub(crate) tail: Arc<Tail>,
    /// Drops the bytes over its rate, which still reach the tail.
    pub(crate) limiter: Arc<Limiter>,
    /// Whether a byte that finds no room is dropped, and not waited for.
    is_lossy: bool,
    ending: Arc<EndLatch>,
    pausing: Arc<sys::Event>,
    first_byte: Once,
    timeline: Arc<Timeline>,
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
        ending: &Arc<EndLatch>,
        pausing: &Arc<sys::Event>,
        timeline: &Arc<Timeline>,
    ) -> Self {
        Self {
            sink: Mutex::new(Sink { fd, backlog: VecDeque::new() }),
            tail: Arc::default(),
            limiter: Arc::default(),
            is_lossy,
            ending: Arc::clone(ending),
            pausing: Arc::clone(pausing),
            first_byte: Once::new(),
            timeline: Arc::clone(timeline),
        }
    }

    pub(crate) fn send(&self, byte: u8) {
        self.first_byte.call_once(|| self.timeline.mark("first_output"));
        self.tail.push(byte);
        if self.limiter.admits(1) {
            sys::lock(&self.sink).backlog.push_back(byte);
            self.flush();
        }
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
                PollFd::from_borrowed_fd(self.ending.fd(), PollFlags::IN),
                PollFd::from_borrowed_fd(self.pausing.fd(), PollFlags::IN),
            ];
            let written = match poll(&mut sources, timeout.as_ref()) {
                Ok(_) if sources[0].revents().is_empty() && self.is_lossy => break,
                Ok(_) if sources[0].revents().is_empty() => return,
                polled => polled.and_then(|_| write(fd, &[byte])),
            };
            match written {
                Ok(_) => {
                    backlog.pop_front();
                }
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(error) => {
                    log::debug!("the console's output is dropped from now on: {error}");
                    *sink = None;
                }
            }
        }
        backlog.clear();
    }
}

/// Feeds the guest, on the control thread. The source is not read while the port is full.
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
            Ok(_) => self.at_end = true,
            Err(error) => {
                log::debug!("the console's input ends: {error}");
                self.at_end = true;
            }
        }
    }
}

impl MutEventSubscriber for Input {
    fn init(&mut self, ops: &mut EventOps) {
        if let Err(error) = ops.add(Events::new(self.serial.has_room().eventfd(), EventSet::IN)) {
            log::warn!("the console gets no input: {error}");
            self.at_end = true;
        }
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
