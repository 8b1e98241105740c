//! The queries of one of the guest's UDP sockets. The guest knows one name server, so this does what
//! libc would: when one of the host's is silent, refuses or fails, it asks the next.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use smoltcp::wire::{DnsPacket, DnsRcode};

use crate::firewall::{Destination, FAILOVER_TIMEOUT};
use crate::flow::{BATCH, FlowKey, Io, Next};
use crate::packet::{self, Unreachable};
use crate::poller::Token;

/// How long an answer is awaited.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// The unanswered queries that are kept, to be put to the next server.
const MAX_QUERIES: usize = 32;

/// A longer query goes to the current server alone. One with a name of any length is shorter.
const MAX_KEPT_BYTES: usize = 512;

pub(super) struct Lookup {
    token: Token,
    untried: VecDeque<Destination>,
    /// The servers that were asked, the current one last. A slow one may still be first to answer.
    sockets: Vec<UdpSocket>,
    has_current_failed: bool,
    unanswered: Vec<Vec<u8>>,
    /// Whether an answer may come to a query that is not in `unanswered`.
    has_lost_count: bool,
    /// Since when the current server has owed an answer.
    waiting_since: Instant,
    last_query: Instant,
}

impl Lookup {
    pub fn new(token: Token, servers: Vec<Destination>, now: Instant) -> Self {
        Self {
            token,
            untried: servers.into(),
            sockets: Vec::new(),
            has_current_failed: false,
            unanswered: Vec::new(),
            has_lost_count: false,
            waiting_since: now,
            last_query: now,
        }
    }

    pub fn ask(&mut self, io: &Io, query: &[u8]) {
        self.last_query = io.now;
        if self.sockets.is_empty() {
            self.fail_over(io);
        }
        if self.unanswered.is_empty() {
            self.waiting_since = io.now;
        }
        if self.unanswered.len() == MAX_QUERIES || query.len() > MAX_KEPT_BYTES {
            self.has_lost_count = true;
        } else if !self.unanswered.iter().any(|kept| kept == query) {
            self.unanswered.push(query.to_vec());
        }
        self.has_current_failed |= !self.sockets.last().is_some_and(|socket| send(socket, query));
    }

    pub fn service(&mut self, io: &mut Io, key: &FlowKey, buffer: &mut [u8]) -> Next {
        let expiry = self.last_query + ANSWER_TIMEOUT;
        if io.now >= expiry {
            return Next::Done;
        }
        for index in 0..self.sockets.len() {
            if let Some(next) = self.pass_answers_on(index, io, key, buffer) {
                return next;
            }
        }
        if self.unanswered.is_empty() && !self.has_lost_count {
            return Next::Done;
        }
        let may_fail_over = !self.untried.is_empty() && !self.unanswered.is_empty();
        let failover = self.waiting_since + FAILOVER_TIMEOUT;
        if may_fail_over && (self.has_current_failed || io.now >= failover) {
            self.fail_over(io);
            return Next::Again;
        }
        if self.has_current_failed && self.sockets.len() <= 1 {
            log::debug!("none of the host's name servers can be reached");
            packet::send_unreachable(&mut io.link, key, Unreachable::Port, 0);
            return Next::Done;
        }
        Next::Wait(Some(if may_fail_over { failover } else { expiry }))
    }

    /// Returns `None` once the socket at `index` has nothing more.
    fn pass_answers_on(
        &mut self,
        index: usize,
        io: &mut Io,
        key: &FlowKey,
        buffer: &mut [u8],
    ) -> Option<Next> {
        let is_current = index + 1 == self.sockets.len();
        for _ in 0..BATCH {
            if io.link.is_blocked() {
                return Some(Next::WaitForLink(None));
            }
            let answer = match self.sockets[index].recv(buffer) {
                Ok(len) => &buffer[..len],
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(_) => {
                    self.has_current_failed |= is_current;
                    continue;
                }
            };
            let is_last_word =
                if is_current { self.untried.is_empty() } else { self.has_current_failed };
            if is_failure(answer) && !is_last_word {
                self.has_current_failed |= is_current;
            } else {
                // Both start with the query's ID.
                self.unanswered.retain(|query| query.get(..2) != answer.get(..2));
                packet::send_udp(&mut io.link, key, answer);
            }
        }
        Some(Next::Again)
    }

    /// Puts the unanswered queries to the next server that there is a route to.
    fn fail_over(&mut self, io: &Io) {
        while let Some(server) = self.untried.pop_front() {
            match server.connect(&io.poller, self.token) {
                Ok(socket) => {
                    if self.has_current_failed {
                        self.sockets.pop();
                    }
                    let socket = UdpSocket::from(socket);
                    self.has_current_failed = !self.unanswered.iter().all(|it| send(&socket, it));
                    self.sockets.push(socket);
                    self.waiting_since = io.now;
                    return;
                }
                Err(error) => log::debug!("cannot reach a name server: {error}"),
            }
        }
    }
}

/// Returns false if the server cannot be reached. If the buffer is full, the guest will ask again.
fn send(socket: &UdpSocket, query: &[u8]) -> bool {
    !socket.send(query).is_err_and(|error| error.kind() != ErrorKind::WouldBlock)
}

/// Whether another server might do better than `answer`.
fn is_failure(answer: &[u8]) -> bool {
    DnsPacket::new_checked(answer).is_ok_and(|packet| {
        matches!(packet.rcode(), DnsRcode::ServFail | DnsRcode::NotImp | DnsRcode::Refused)
    })
}
