//! The helper's one thread: it waits for frames, sockets and timers, and gives each flow its turn.

mod inbound;
mod outbound;
mod table;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use inbound::Listeners;
use outbound::Outbound;
use rustix::event::epoll::{Event, EventFlags};
use table::{Flow, FlowTable};

use crate::firewall::Firewall;
use crate::flow::{BATCH, Io};
use crate::link::{Link, MAX_DATAGRAM_BYTES};
use crate::poller::{Poller, Token};
use crate::publish::GuestPort;

/// How long the helper goes on delivering the guest's data once the VM has ended.
pub(crate) const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// No event says that a peer has acknowledged everything, so a drain looks this often.
const DRAIN_INTERVAL: Duration = Duration::from_millis(2);

const MAX_EVENTS: usize = 256;

pub(crate) struct Stack {
    io: Io,
    flows: FlowTable,
    firewall: Firewall,
    listeners: Listeners,
    events: Vec<Event>,
    /// Holds one frame of the guest's, or one datagram of the host's.
    buffer: Vec<u8>,
}

impl Stack {
    pub fn new(
        link: Link,
        firewall: Firewall,
        bound: Vec<(OwnedFd, GuestPort)>,
    ) -> io::Result<Self> {
        let io = Io { link, poller: Poller::new()?, now: Instant::now() };
        io.poller.add(io.link.input(), Token::LinkInput, EventFlags::IN)?;
        Ok(Self {
            listeners: Listeners::new(&io, bound)?,
            io,
            flows: FlowTable::default(),
            firewall,
            events: Vec::with_capacity(MAX_EVENTS),
            buffer: vec![0; MAX_DATAGRAM_BYTES],
        })
    }

    /// Serves until `control` closes, and then delivers what the guest has sent.
    pub fn run(mut self, control: impl AsFd) -> io::Result<()> {
        self.io.poller.add(control, Token::Control, EventFlags::IN | EventFlags::ONESHOT)?;
        loop {
            self.wait(self.timeout(Instant::now()))?;
            if self.events.iter().any(|event| Token::of(event) == Token::Control) {
                return self.drain();
            }
            self.work(Instant::now())?;
        }
    }

    /// How long nothing is due without an event. An idle network has no timeout.
    pub fn timeout(&self, now: Instant) -> Option<Duration> {
        if self.flows.runnable_count() > 0 {
            return Some(Duration::ZERO);
        }
        let deadline = self.flows.next_timer().into_iter().chain(self.listeners.retry_at()).min();
        Some(deadline?.saturating_duration_since(now))
    }

    /// Collects events, and tells the flows theirs at once: later an index may be another flow's.
    pub fn wait(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        self.io.link.update_interest(&self.io.poller)?;
        self.io.poller.wait(&mut self.events, timeout)?;
        for event in &self.events {
            if let Token::Flow(index) = Token::of(event)
                && let Some(Flow::Tcp(connection)) = self.flows.wake(index)
            {
                connection.on_event(event.flags);
            }
        }
        Ok(())
    }

    /// Acts on the last [`Self::wait`]'s events, and on the timers.
    pub fn work(&mut self, now: Instant) -> io::Result<()> {
        self.io.now = now;
        for position in 0..self.events.len() {
            match Token::of(&self.events[position]) {
                Token::LinkInput => _ = self.take_frames(),
                Token::LinkOutput => self.io.link.on_writable(),
                Token::Listener(index) => {
                    let Self { listeners, io, flows, buffer, .. } = self;
                    listeners.on_readable(index, io, flows, buffer)?;
                }
                Token::Control | Token::Flow(_) => {}
            }
        }
        self.listeners.retry(&self.io)?;
        self.flows.wake_expired(now);
        while !self.io.link.is_blocked()
            && let Some(index) = self.flows.pop_waiting_for_link()
        {
            self.service(index);
        }
        for _ in 0..self.flows.runnable_count() {
            if let Some(index) = self.flows.pop_runnable() {
                self.service(index);
            }
        }
        Ok(())
    }

    /// Takes a batch, so that one write and one ACK serve many segments. Returns whether the link
    /// may have more.
    fn take_frames(&mut self) -> bool {
        let Self { io, flows, firewall, buffer, .. } = self;
        let mut outbound = Outbound { io, flows, firewall };
        for _ in 0..BATCH {
            let Some(frame) = outbound.io.link.receive(buffer) else { return false };
            outbound.take_frame(frame);
        }
        true
    }

    fn service(&mut self, index: usize) {
        let next = match self.flows.get(index) {
            Some(Flow::Tcp(connection)) => connection.service(&mut self.io),
            Some(Flow::Datagram(flow)) => flow.service(&mut self.io, &mut self.buffer),
            None => return,
        };
        self.flows.schedule(index, next);
    }

    fn drain(mut self) -> io::Result<()> {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        self.listeners = Listeners::default();
        // A VMM that has closed its end with frames unread makes the first read fail.
        for _ in 0..2 {
            while self.take_frames() && Instant::now() < deadline {}
        }
        self.io.poller.remove(self.io.link.input())?;
        loop {
            self.flows.retain(|flow| match flow {
                Flow::Tcp(connection) => !connection.drain(&mut self.buffer),
                Flow::Datagram(_) => false,
            });
            if self.flows.is_empty() {
                return Ok(());
            }
            if Instant::now() >= deadline {
                log::warn!("a peer has not taken all that the guest sent before it ended");
                return Ok(());
            }
            self.wait(Some(DRAIN_INTERVAL))?;
        }
    }
}
