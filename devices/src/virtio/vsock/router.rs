//! All the connections: which one a packet or an event is for, and whose turn it is to send.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;
use std::ops::Range;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};
use turnstile_sys::threads::Threads;

use super::connection::{Connection, Violation};
use super::events::{Events, Token};
use super::fault::Fault;
use super::handshakes::{HANDSHAKE_TIMEOUT, PendingHandshakes};
use super::linger::Linger;
use super::listeners::LocalListeners;
use super::packet::{Header, Op, Ports, Space};
use super::rx::Rx;
use super::transport_reset::TransportReset;
use super::tx::Packet;
use crate::counters::QueueCounters;

/// Connections that a local listener expects are exempt: the guest cannot make more of them.
const MAX_CONNECTIONS: usize = 1024;

/// The guest's packets wait while this many resets are unsent (5.10.6.1).
const MAX_RESETS: usize = 1024;

/// How long data may wait for credit before the guest is asked. Linux gives credit unasked as its
/// program reads, and a request before that only costs a doorbell and an answer of none.
const CREDIT_TIMEOUT: Duration = Duration::from_millis(10);

/// The host's ports for its calls to the guest.
const CALLER_PORTS: Range<u32> = 0x4000_0000..0x8000_0000;

/// What outlasts a reset of the device.
pub(super) struct Host {
    pub guest_cid: u32,
    pub socket: Option<(UnixListener, PathBuf)>,
    pub local_listeners: LocalListeners,
    pub linger: Arc<Linger>,
}

/// What a snapshot holds of a router. No connection outlives a restore.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SavedRouter {
    /// The connections that the guest may believe in, each of which gets a reset packet. The event
    /// alone would miss those that the guest was still making.
    connections: Vec<Ports>,
    /// Linux knows a socket by its ports until it is closed, so a new call must not repeat them.
    next_port: u32,
    transport_reset: TransportReset,
}

struct Slot {
    connection: Connection,
    awaits_turn: bool,
    awaits_room: bool,
}

pub(super) struct Router {
    pub events: Events,
    pub host: Arc<Host>,
    pub transport_reset: TransportReset,
    listener: Option<Token>,
    handshakes: PendingHandshakes,
    slots: HashMap<Token, Slot>,
    /// The connections that are not detached.
    routes: HashMap<Ports, Token>,
    /// Calls that the guest has yet to answer, with their deadlines.
    unanswered: BTreeMap<Token, Instant>,
    /// When to ask for credit on the connections that have none then.
    credit_deadline: Option<Instant>,
    /// The connections that owe the guest a packet.
    turns: VecDeque<Token>,
    resets: VecDeque<Ports>,
    next_port: u32,
}

impl Router {
    pub(super) fn new(host: Arc<Host>) -> io::Result<Self> {
        let mut events = Events::new()?;
        let listener = match &host.socket {
            Some((listener, _)) => Some(events.watch(listener)?),
            None => None,
        };
        Ok(Self {
            listener,
            events,
            host,
            transport_reset: TransportReset::Done,
            handshakes: PendingHandshakes::default(),
            slots: HashMap::new(),
            routes: HashMap::new(),
            unanswered: BTreeMap::new(),
            credit_deadline: None,
            turns: VecDeque::new(),
            resets: VecDeque::new(),
            next_port: CALLER_PORTS.start,
        })
    }

    pub(super) fn restored(host: Arc<Host>, saved: SavedRouter) -> io::Result<Self> {
        Ok(Self {
            transport_reset: saved.transport_reset.after_restore(),
            resets: saved.connections.into(),
            next_port: saved.next_port.clamp(CALLER_PORTS.start, CALLER_PORTS.end - 1),
            ..Self::new(host)?
        })
    }

    pub(super) fn save(&self) -> SavedRouter {
        SavedRouter {
            connections: self.resets.iter().chain(self.routes.keys()).copied().collect(),
            next_port: self.next_port,
            transport_reset: self.transport_reset,
        }
    }

    /// Whether the guest has yet to learn of a restore, before which it gets no packet.
    pub(super) fn holds_output(&self) -> bool {
        self.transport_reset != TransportReset::Done
    }

    pub(super) fn takes_packets(&self) -> bool {
        self.resets.len() < MAX_RESETS
    }

    pub(super) fn has_output(&self) -> bool {
        !self.holds_output() && (!self.resets.is_empty() || !self.turns.is_empty())
    }

    /// When [`Self::expire_and_accept`] must run, if nothing happens before.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let unanswered = self.unanswered.values().next().copied();
        [unanswered, self.handshakes.deadline(), self.credit_deadline].into_iter().flatten().min()
    }

    /// Takes one control packet, or a run of data for one connection.
    pub(super) fn on_packets(
        &mut self,
        run: &[Packet],
        counters: &QueueCounters,
    ) -> io::Result<()> {
        let Some(Packet { header, .. }) = run.first() else { return Ok(()) };
        let token = self.routes.get(&header.ports).copied();
        let slot = token.and_then(|token| self.slots.get_mut(&token));
        let keep = run.iter().try_for_each(Violation::check).and_then(|()| match slot {
            Some(Slot { connection, .. }) => {
                counters.bytes_written.add(connection.on_packets(run)? as u64);
                Ok(!connection.guest_has_closed())
            }
            None => Ok(false),
        });
        match (keep, token) {
            (Ok(true), Some(token)) => return self.refresh(token),
            (Ok(_), None) if header.op == Op::Request => return self.call_host(header),
            // Two ends that answered resets with resets would never stop.
            (Ok(_), None) if header.op == Op::Reset => return Ok(()),
            (Ok(_), _) => {}
            (Err(violation), _) => counters.record_error(&violation),
        }
        self.reset(header.ports)
    }

    pub(super) fn on_event(
        &mut self,
        token: Token,
        flags: EventFlags,
        now: Instant,
    ) -> io::Result<()> {
        if Some(token) == self.listener {
            self.handshakes.on_readable();
        } else if let Some((socket, guest_port)) = self.handshakes.read_connect(token, flags) {
            let ports = self.unused_ports(guest_port);
            self.insert(token, Connection::from_host(socket, ports));
            self.unanswered.insert(token, now + HANDSHAKE_TIMEOUT);
        }
        if let Some(slot) = self.slots.get_mut(&token) {
            slot.connection.on_socket_event(flags);
        }
        self.refresh(token)
    }

    /// Gives each connection that has something for the guest one turn, while there are buffers.
    pub(super) fn send_round(&mut self, rx: &mut Rx) -> Result<(), Fault> {
        if self.holds_output() {
            return Ok(());
        }
        // Resets go first, because a new connection may have the ports of an old one.
        while let Some(&ports) = self.resets.front() {
            if !rx.reserve()? {
                return Ok(());
            }
            rx.send(Header::new(Op::Reset, ports, Space::default()), 0)?;
            self.resets.pop_front();
        }
        for _ in 0..self.turns.len() {
            if rx.reserve()?
                && let Some(token) = self.turns.pop_front()
                && let Some(slot) = self.slots.get_mut(&token)
            {
                slot.awaits_turn = false;
                slot.connection.send_next(rx)?;
                self.refresh(token)?;
            } else {
                break;
            }
        }
        Ok(())
    }

    /// Ends the handshakes that are late, asks for credit that is late, and lets callers in while there is room.
    pub(super) fn expire_and_accept(&mut self, now: Instant) -> io::Result<()> {
        self.handshakes.expire(now);
        if self.credit_deadline.is_some_and(|deadline| deadline <= now) {
            self.ask_for_credit()?;
        }
        while let Some(late) = self.unanswered.first_entry().filter(|call| *call.get() <= now) {
            if let Some(slot) = self.slots.get(&late.remove_entry().0) {
                self.reset(slot.connection.ports)?;
            }
        }
        while let Some((listener, _)) = &self.host.socket
            && self.handshakes.wants_to_accept()
            && self.has_room()
            && self.takes_packets()
        {
            self.handshakes.accept(listener, &mut self.events, now);
        }
        Ok(())
    }

    /// Gives every handshake its full time again, since none could go on during a pause.
    pub(super) fn restart_deadlines(&mut self, now: Instant) {
        self.handshakes.restart_deadlines(now);
        for deadline in self.unanswered.values_mut() {
            *deadline = now + HANDSHAKE_TIMEOUT;
        }
    }

    /// Ends every connection. Their backlogs linger.
    pub(super) fn close(self, threads: &Threads) {
        for backlog in self.slots.into_values().filter_map(|slot| slot.connection.into_backlog()) {
            self.host.linger.adopt(backlog, threads);
        }
    }

    fn ask_for_credit(&mut self) -> io::Result<()> {
        self.credit_deadline = None;
        let mut stalled = Vec::new();
        for (token, slot) in &mut self.slots {
            if slot.connection.is_stalled() {
                slot.connection.ask_for_credit();
                stalled.push(*token);
            }
        }
        stalled.into_iter().try_for_each(|token| self.refresh(token))
    }

    /// Lingering connections count, or a guest could pile up backlogs by resetting the device.
    fn has_room(&self) -> bool {
        self.slots.len() + self.handshakes.len() + self.host.linger.connections() < MAX_CONNECTIONS
    }

    fn call_host(&mut self, request: &Header) -> io::Result<()> {
        let port = request.ports.host;
        let socket = self.host.local_listeners.claim(request.ports).or_else(|| {
            let (_, path) = self.host.socket.as_ref()?;
            if !self.has_room() {
                return None;
            }
            self.host.local_listeners.connect(port, path)
        });
        match socket.and_then(|socket| Some((self.events.watch(&socket).ok()?, socket))) {
            Some((token, socket)) => {
                self.insert(token, Connection::from_guest(socket, request));
                self.refresh(token)
            }
            None => self.reset(request.ports),
        }
    }

    fn unused_ports(&mut self, guest: u32) -> Ports {
        loop {
            let ports = Ports { host: self.next_port, guest };
            self.next_port += 1;
            if self.next_port == CALLER_PORTS.end {
                self.next_port = CALLER_PORTS.start;
            }
            if !self.routes.contains_key(&ports) {
                return ports;
            }
        }
    }

    fn insert(&mut self, token: Token, connection: Connection) {
        self.routes.insert(connection.ports, token);
        self.slots.insert(token, Slot { connection, awaits_turn: false, awaits_room: false });
    }

    /// Ends the connection on `ports`, if there is one, and tells the guest.
    fn reset(&mut self, ports: Ports) -> io::Result<()> {
        self.resets.push_back(ports);
        let Some(token) = self.routes.remove(&ports) else { return Ok(()) };
        if let Some(slot) = self.slots.get_mut(&token) {
            slot.connection.detach();
        }
        self.refresh(token)
    }

    /// Brings the tables into line with a connection that may have changed.
    fn refresh(&mut self, token: Token) -> io::Result<()> {
        let Some(slot) = self.slots.get_mut(&token) else { return Ok(()) };
        let connection = &slot.connection;
        if !connection.awaits_answer() {
            self.unanswered.remove(&token);
        }
        if connection.is_detached() && self.routes.get(&connection.ports) == Some(&token) {
            self.routes.remove(&connection.ports);
        }
        if connection.is_detached() && !connection.has_backlog() {
            if slot.awaits_turn {
                self.turns.retain(|other| *other != token);
            }
            self.slots.remove(&token);
            return Ok(());
        }
        if !slot.awaits_turn && connection.next_op().is_some() {
            slot.awaits_turn = true;
            self.turns.push_back(token);
        }
        if self.credit_deadline.is_none() && connection.is_stalled() {
            self.credit_deadline = Some(Instant::now() + CREDIT_TIMEOUT);
        }
        if slot.awaits_room != connection.has_backlog() {
            slot.awaits_room = connection.has_backlog();
            self.events.watch_output(&connection.socket, token, slot.awaits_room)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_call_that_the_guest_ignores_ends_at_its_deadline_and_leaves_no_timer() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("v");
        let listener = UnixListener::bind(&path).unwrap();
        listener.set_nonblocking(true).unwrap();
        let mut caller = UnixStream::connect(&path).unwrap();
        caller.write_all(b"CONNECT 52\n").unwrap();
        let socket = Some((listener, path));
        let local_listeners = LocalListeners::open();
        let host = Host { guest_cid: 3, socket, local_listeners, linger: Arc::default() };
        let mut router = Router::new(Arc::new(host)).unwrap();
        let now = Instant::now();
        while !router.has_output() {
            router.events.wait(None).unwrap();
            let (token, flags) = router.events.take().unwrap();
            router
                .on_event(token, flags, now)
                .and_then(|()| router.expire_and_accept(now))
                .unwrap();
        }

        assert_eq!(router.deadline(), Some(now + HANDSHAKE_TIMEOUT));
        router.expire_and_accept(now + HANDSHAKE_TIMEOUT).unwrap();
        assert_eq!((router.deadline(), caller.read(&mut [0]).unwrap()), (None, 0));
    }
}
