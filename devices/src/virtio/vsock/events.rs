//! What the device's thread waits for.
//!
//! Everything is edge-triggered: a socket that has hung up, or has data for which the guest has no
//! room, is reported once. Its owner remembers.

use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use crate::virtio::timer::Timer;

const BATCH: usize = 64;
const INPUT: EventFlags = EventFlags::IN.union(EventFlags::RDHUP).union(EventFlags::ET);

/// Names a descriptor. Tokens grow and are never used twice, so a late event is never
/// taken for that of another descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Token(u64);

pub(super) struct Events {
    epoll: OwnedFd,
    timer: Timer,
    ready: VecDeque<(Token, EventFlags)>,
    tokens: u64,
}

impl Events {
    pub(super) fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = Timer::new()?;
        // The timer only has to end a sleep, so its token is one that `watch` never gives out.
        epoll::add(&epoll, &timer, EventData::new_u64(0), INPUT)?;
        Ok(Self { epoll, timer, ready: VecDeque::new(), tokens: 0 })
    }

    /// Makes sure of an event within `window`.
    pub(super) fn wake_within(&mut self, window: RangeInclusive<Instant>) -> io::Result<()> {
        self.timer.expire_within(window)
    }

    /// Reports input and hang-ups on `fd`, those that are there already included.
    pub(super) fn watch(&mut self, fd: impl AsFd) -> io::Result<Token> {
        self.tokens += 1;
        epoll::add(&self.epoll, fd, EventData::new_u64(self.tokens), INPUT)?;
        Ok(Token(self.tokens))
    }

    /// Undoes [`Self::watch`].
    pub(super) fn unwatch(&self, fd: impl AsFd) -> io::Result<()> {
        Ok(epoll::delete(&self.epoll, fd)?)
    }

    /// Reports room for output too, or stops. Left on, each read by the peer would be a wake-up.
    pub(super) fn watch_output(&self, fd: impl AsFd, token: Token, on: bool) -> io::Result<()> {
        let flags = if on { INPUT | EventFlags::OUT } else { INPUT };
        Ok(epoll::modify(&self.epoll, fd, EventData::new_u64(token.0), flags)?)
    }

    /// Returns whether [`Self::take`] has something, and waits for that up to `timeout`.
    pub(super) fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        if self.ready.is_empty() {
            let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
            let mut found = [MaybeUninit::uninit(); BATCH];
            match epoll::wait(&self.epoll, &mut found, timeout.as_ref()) {
                Ok((found, _)) => self
                    .ready
                    .extend(found.iter().map(|event| (Token(event.data.u64()), event.flags))),
                Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(!self.ready.is_empty())
    }

    /// The oldest event that [`Self::wait`] found.
    pub(super) fn take(&mut self) -> Option<(Token, EventFlags)> {
        self.ready.pop_front()
    }
}
