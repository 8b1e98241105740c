//! The host's programs, from when they connect until they have said `CONNECT <port>`.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::events::{Events, Token};
use super::socket::Socket;

/// How long a caller has for its line, and then the guest for its answer.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

const MAX_LINE: usize = 32;

/// Nothing tells when the process has descriptors again.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct PendingHandshakes {
    /// Each caller with its deadline. The order of tokens is that of arrival.
    callers: BTreeMap<Token, (Socket, Instant)>,
    /// Whether the listener's queue may hold more.
    has_queue: bool,
    paused_until: Option<Instant>,
}

impl PendingHandshakes {
    pub(super) fn len(&self) -> usize {
        self.callers.len()
    }

    /// The listener has become readable.
    pub(super) fn on_readable(&mut self) {
        self.has_queue = true;
    }

    pub(super) fn wants_to_accept(&self) -> bool {
        self.has_queue && self.paused_until.is_none()
    }

    pub(super) fn accept(&mut self, listener: &UnixListener, events: &mut Events, now: Instant) {
        match listener.accept().and_then(|(stream, _)| Ok((events.watch(&stream)?, stream))) {
            Ok((token, stream)) => {
                self.callers.insert(token, (Socket::new(stream), now + HANDSHAKE_TIMEOUT));
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.has_queue = false,
            Err(_) => self.paused_until = Some(now + PAUSE_AFTER_FAILURE),
        }
    }

    /// Returns the caller and the guest's port once the line is whole. What follows the line stays
    /// in the socket. A caller that says anything else is dropped.
    pub(super) fn read_connect(
        &mut self,
        token: Token,
        flags: EventFlags,
    ) -> Option<(Socket, u32)> {
        let mut line = [0; MAX_LINE];
        let len = self.callers.get(&token)?.0.peek(&mut line).unwrap_or(0);
        let end = line[..len].iter().position(|byte| *byte == b'\n');
        if end.is_none() && len < MAX_LINE && !flags.contains(EventFlags::RDHUP) {
            return None;
        }
        let (socket, _) = self.callers.remove(&token)?;
        let len = socket.receive(&mut line[..=end?]).ok()?;
        Some((socket, parse(&line[..len])?))
    }

    /// When [`Self::expire`] next has something to do.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let oldest = self.callers.values().next().map(|(_, deadline)| *deadline);
        oldest.into_iter().chain(self.paused_until).min()
    }

    pub(super) fn restart_deadlines(&mut self, now: Instant) {
        for (_, deadline) in self.callers.values_mut() {
            *deadline = now + HANDSHAKE_TIMEOUT;
        }
    }

    pub(super) fn expire(&mut self, now: Instant) {
        self.paused_until.take_if(|until| *until <= now);
        while let Some(late) = self.callers.first_entry().filter(|oldest| oldest.get().1 <= now) {
            late.remove();
        }
    }
}

fn parse(line: &[u8]) -> Option<u32> {
    let (verb, port) = str::from_utf8(line).ok()?.split_once(' ')?;
    if verb.eq_ignore_ascii_case("CONNECT") { port.trim_ascii().parse().ok() } else { None }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_silent_caller_is_dropped_at_its_deadline_and_leaves_no_timer() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("v");
        let listener = UnixListener::bind(&path).unwrap();
        let mut caller = UnixStream::connect(&path).unwrap();
        let mut handshakes = PendingHandshakes::default();
        let now = Instant::now();
        handshakes.accept(&listener, &mut Events::new().unwrap(), now);

        handshakes.expire(now + HANDSHAKE_TIMEOUT / 2);
        assert_eq!(handshakes.deadline(), Some(now + HANDSHAKE_TIMEOUT));
        handshakes.expire(now + HANDSHAKE_TIMEOUT);
        assert_eq!((handshakes.deadline(), caller.read(&mut [0]).unwrap()), (None, 0));
    }

    #[test]
    fn a_failure_to_accept_is_followed_by_a_pause() {
        let not_listening = UnixListener::from(OwnedFd::from(UnixStream::pair().unwrap().0));
        let mut handshakes = PendingHandshakes::default();
        let now = Instant::now();
        handshakes.on_readable();
        handshakes.accept(&not_listening, &mut Events::new().unwrap(), now);
        assert!(!handshakes.wants_to_accept());
        handshakes.expire(handshakes.deadline().unwrap());
        assert!(handshakes.wants_to_accept());
    }
}
