//! All flows: by index, by key, by deadline, and in the order of their turns. Nothing here but
//! [`FlowTable::retain`] walks them all.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use slab::Slab;

use crate::datagram::DatagramFlow;
use crate::flow::{FlowKey, Next};
use crate::poller::Token;
use crate::tcp::{BufferSize, Connection};

const MAX_CONNECTIONS: usize = 4096;

/// Further connections get small buffers, which bounds the memory that a guest can pin.
const MAX_LARGE_CONNECTIONS: usize = 128;

const MAX_DATAGRAM_FLOWS: usize = 2048;

/// When there are too many datagram flows, the longest idle of this many is closed.
const EVICTION_SAMPLE: usize = 16;

pub(super) enum Flow {
    Tcp(Box<Connection>),
    Datagram(Box<DatagramFlow>),
}

/// A client of a published UDP port: the listener's index, and the client's address.
pub(super) type UdpClient = (usize, SocketAddr);

struct Entry {
    flow: Flow,
    key: FlowKey,
    client: Option<UdpClient>,
    timer: Option<Instant>,
    is_runnable: bool,
    /// The flow's place among those that wait for the link.
    ticket: Option<u64>,
}

#[derive(Default)]
pub(super) struct FlowTable {
    entries: Slab<Entry>,
    by_key: HashMap<FlowKey, usize>,
    by_client: HashMap<UdpClient, usize>,
    timers: BTreeSet<(Instant, usize)>,
    /// An index here may outlive its flow, and then gives the next flow there a needless turn.
    runnable: VecDeque<usize>,
    waiting_for_link: BTreeMap<u64, usize>,
    next_ticket: u64,
    datagram_flows: BTreeSet<usize>,
    /// Where the search for a datagram flow to close goes on.
    eviction_hand: usize,
    large_connections: usize,
}

impl FlowTable {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn find(&self, key: &FlowKey) -> Option<usize> {
        self.by_key.get(key).copied()
    }

    pub fn find_client(&self, client: &UdpClient) -> Option<usize> {
        self.by_client.get(client).copied()
    }

    pub fn get(&mut self, index: usize) -> Option<&mut Flow> {
        Some(&mut self.entries.get_mut(index)?.flow)
    }

    /// Gives the flow at `index` a turn soon, and returns it.
    pub fn wake(&mut self, index: usize) -> Option<&mut Flow> {
        let entry = self.entries.get_mut(index)?;
        if !entry.is_runnable {
            entry.is_runnable = true;
            self.runnable.push_back(index);
        }
        Some(&mut entry.flow)
    }

    pub fn add_connection(
        &mut self,
        key: FlowKey,
        make: impl FnOnce(Token, BufferSize) -> io::Result<Connection>,
    ) -> io::Result<()> {
        if self.entries.len() - self.datagram_flows.len() >= MAX_CONNECTIONS {
            let cause = format!("the guest has {MAX_CONNECTIONS} connections");
            return Err(io::Error::new(io::ErrorKind::ConnectionRefused, cause));
        }
        let is_large = self.large_connections < MAX_LARGE_CONNECTIONS;
        let size = if is_large { BufferSize::Large } else { BufferSize::Small };
        let connection = make(Token::Flow(self.entries.vacant_key()), size)?;
        self.large_connections += usize::from(is_large);
        self.insert(key, None, Flow::Tcp(Box::new(connection)));
        Ok(())
    }

    /// Returns the new flow's index.
    pub fn add_datagram_flow(
        &mut self,
        key: FlowKey,
        client: Option<UdpClient>,
        make: impl FnOnce(Token) -> io::Result<DatagramFlow>,
    ) -> io::Result<usize> {
        let flow = make(Token::Flow(self.entries.vacant_key()))?;
        let index = self.insert(key, client, Flow::Datagram(Box::new(flow)));
        if self.datagram_flows.len() >= MAX_DATAGRAM_FLOWS {
            self.evict_datagram_flow();
        }
        self.datagram_flows.insert(index);
        Ok(index)
    }

    pub fn remove(&mut self, index: usize) {
        let Some(entry) = self.entries.try_remove(index) else { return };
        self.by_key.remove(&entry.key);
        if let Some(client) = entry.client {
            self.by_client.remove(&client);
        }
        if let Some(timer) = entry.timer {
            self.timers.remove(&(timer, index));
        }
        if let Some(ticket) = entry.ticket {
            self.waiting_for_link.remove(&ticket);
        }
        self.datagram_flows.remove(&index);
        if matches!(entry.flow, Flow::Tcp(it) if it.buffer_size() == BufferSize::Large) {
            self.large_connections -= 1;
        }
    }

    /// Closes each flow for which `keep` returns false.
    pub fn retain(&mut self, mut keep: impl FnMut(&mut Flow) -> bool) {
        for index in 0..self.entries.capacity() {
            if self.get(index).is_some_and(|flow| !keep(flow)) {
                self.remove(index);
            }
        }
    }

    /// Acts on what the flow at `index` has asked for at the end of its turn.
    pub fn schedule(&mut self, index: usize, next: Next) {
        let Some(entry) = self.entries.get_mut(index) else { return };
        let deadline = match next {
            Next::Done => return self.remove(index),
            Next::Again => {
                self.wake(index);
                return;
            }
            Next::Wait(deadline) => deadline,
            Next::WaitForLink(deadline) => {
                if entry.ticket.is_none() {
                    entry.ticket = Some(self.next_ticket);
                    self.waiting_for_link.insert(self.next_ticket, index);
                    self.next_ticket += 1;
                }
                deadline
            }
        };
        // A timer is never put off: that costs a busy flow one needless turn, and saves many updates.
        if let Some(deadline) = deadline
            && entry.timer.is_none_or(|timer| deadline < timer)
        {
            if let Some(timer) = entry.timer.replace(deadline) {
                self.timers.remove(&(timer, index));
            }
            self.timers.insert((deadline, index));
        }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        Some(self.timers.first()?.0)
    }

    pub fn wake_expired(&mut self, now: Instant) {
        while self.next_timer().is_some_and(|timer| timer <= now)
            && let Some((_, index)) = self.timers.pop_first()
        {
            self.entries[index].timer = None;
            self.wake(index);
        }
    }

    pub fn runnable_count(&self) -> usize {
        self.runnable.len()
    }

    pub fn pop_runnable(&mut self) -> Option<usize> {
        let index = self.runnable.pop_front()?;
        self.entries.get_mut(index)?.is_runnable = false;
        Some(index)
    }

    pub fn pop_waiting_for_link(&mut self) -> Option<usize> {
        let (_, index) = self.waiting_for_link.pop_first()?;
        self.entries[index].ticket = None;
        Some(index)
    }

    fn insert(&mut self, key: FlowKey, client: Option<UdpClient>, flow: Flow) -> usize {
        let entry = Entry { flow, key, client, timer: None, is_runnable: false, ticket: None };
        let index = self.entries.insert(entry);
        self.by_key.insert(key, index);
        self.by_client.extend(client.map(|client| (client, index)));
        self.wake(index);
        index
    }

    fn evict_datagram_flow(&mut self) {
        let from_hand = self.datagram_flows.range(self.eviction_hand..).chain(&self.datagram_flows);
        let mut oldest = None;
        for &index in from_hand.take(EVICTION_SAMPLE) {
            self.eviction_hand = index + 1;
            if let Flow::Datagram(flow) = &self.entries[index].flow
                && oldest.is_none_or(|(time, _)| flow.last_active() < time)
            {
                oldest = Some((flow.last_active(), index));
            }
        }
        if let Some((_, index)) = oldest {
            self.remove(index);
        }
    }
}
