//! The helper's one epoll instance.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;

/// What an event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    /// The parent has gone, or wants the helper to end.
    Control,
    /// The guest has sent a frame.
    LinkInput,
    /// The VMM has taken a frame.
    LinkOutput,
    /// The published port at this index has a client.
    Listener(usize),
    /// The flow at this index has news from the host.
    Flow(usize),
}

impl Token {
    const KIND_BITS: u32 = 3;

    fn encode(self) -> EventData {
        let (kind, index) = match self {
            Self::Control => (0, 0),
            Self::LinkInput => (1, 0),
            Self::LinkOutput => (2, 0),
            Self::Listener(index) => (3, index),
            Self::Flow(index) => (4, index),
        };
        EventData::new_u64((index as u64) << Self::KIND_BITS | kind)
    }

    pub fn of(event: &Event) -> Self {
        let data = event.data.u64();
        let index = usize::try_from(data >> Self::KIND_BITS).unwrap_or(usize::MAX);
        match data % (1 << Self::KIND_BITS) {
            0 => Self::Control,
            1 => Self::LinkInput,
            2 => Self::LinkOutput,
            3 => Self::Listener(index),
            _ => Self::Flow(index),
        }
    }
}

pub(crate) struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    /// A descriptor leaves the set by itself when its file is closed.
    pub fn add(&self, fd: impl AsFd, token: Token, flags: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.0, fd, token.encode(), flags)?)
    }

    pub fn remove(&self, fd: impl AsFd) -> io::Result<()> {
        Ok(epoll::delete(&self.0, fd)?)
    }

    /// Replaces `events` with as many as it has room for.
    pub fn wait(&self, events: &mut Vec<Event>, timeout: Option<Duration>) -> io::Result<()> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        events.clear();
        match epoll::wait(&self.0, spare_capacity(events), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}
