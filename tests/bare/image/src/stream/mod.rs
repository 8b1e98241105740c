//! The steps that send and receive a stream, over whichever device.

mod inbox;
mod outbox;

pub use inbox::{Inbox, Layout};
pub use outbox::{Outbox, length};
use turnstile_bare_common::line::{Line, Measured, Peer, Streamed};
use turnstile_bare_common::step::{Amount, Load, Operation};
use turnstile_bare_common::stream::{Order, Pattern};

use crate::console::print;
use crate::cpu::now;
use crate::load::announced;
use crate::memory::Heap;
use crate::virtio::Queue;

/// A connection to the host. Nothing here waits.
pub trait Connection {
    /// Takes as much of `data` as there is room for, and returns how much that is.
    fn send(&mut self, data: &[u8]) -> usize;

    /// Does the driver's work, and hands over the data that has come.
    fn poll(&mut self, deliver: &mut dyn FnMut(&[u8]));

    /// Whether all that was sent has left the guest for good.
    fn is_flushed(&mut self) -> bool;

    fn peer(&self) -> Peer;

    fn queues(&mut self) -> [&mut Queue; 2];
}

/// One step's use of a connection.
pub struct Stream<'a> {
    connection: &'a mut dyn Connection,
    pattern: Pattern<'static>,
}

impl<'a> Stream<'a> {
    pub fn new(connection: &'a mut dyn Connection, heap: &mut Heap) -> Self {
        let memory = heap.allocate(Pattern::BYTES.try_into().expect("it is small"));
        Self { connection, pattern: Pattern::new(memory.leak()) }
    }

    pub fn send(mut self, amount: Amount) {
        let bytes = self.give(amount.bytes);
        self.flush();
        print(Line::Streamed(Streamed { bytes, peer: self.connection.peer() }));
    }

    pub fn receive(mut self, amount: Amount) {
        let bytes = self.take(amount.bytes);
        print(Line::Streamed(Streamed { bytes, peer: self.connection.peer() }));
    }

    pub fn load(mut self, load: Load) {
        assert!(load.count != 0 || load.millis != 0, "a load needs `count` or `millis`");
        let mut requests = 1;
        // Bursts double until one is long enough to tell the rate.
        let cycles = loop {
            let cycles = self.burst(&load, requests).cycles;
            if cycles >= load.warm_up_millis * load.tsc_khz {
                break cycles;
            }
            requests *= 2;
        };
        let in_time = (requests * load.millis * load.tsc_khz).div_ceil(cycles);
        let requests = [load.count, in_time].into_iter().filter(|&limit| limit != 0).min();
        let measured = announced(&load, || self.burst(&load, requests.unwrap_or(1)));
        self.order(Order::LAST);
        self.flush();
        print(Line::Measured(measured));
    }

    /// The clock stops when the last byte is checked, which the host confirms with one of its own.
    fn burst(&mut self, load: &Load, requests: u64) -> Measured {
        let bytes = requests * u64::from(load.bytes);
        let order = match load.operation {
            Operation::Read => Order { take: 0, give: bytes },
            Operation::Write => Order { take: bytes, give: 1 },
        };
        // The notifications before the burst do not count.
        let _earlier = self.connection.queues().map(Queue::take_kicks);
        let start = now();
        self.order(order);
        let done = self.give(order.take) == order.take && self.take(order.give) == order.give;
        assert!(done, "the host has ended the connection");
        let cycles = now() - start;
        let [receive, transmit] = self.connection.queues().map(Queue::take_kicks);
        Measured {
            requests,
            cycles,
            cycles_per_request: cycles / requests,
            kicks: receive.count + transmit.count,
            kick_cycles: receive.cycles + transmit.cycles,
            ..Measured::default()
        }
    }

    fn order(&mut self, order: Order) {
        let mut unsent = &order.to_bytes()[..];
        while !unsent.is_empty() && self.host_receives() {
            unsent = &unsent[self.connection.send(unsent)..];
        }
    }

    /// Sends `bytes` of the pattern, or as many as the host stays for.
    fn give(&mut self, bytes: u64) -> u64 {
        let mut sent = 0;
        while sent < bytes && self.host_receives() {
            sent += self.connection.send(self.pattern.piece(sent, bytes)) as u64;
        }
        sent
    }

    /// Checks `bytes` of the pattern, or as many as the host sends.
    fn take(&mut self, bytes: u64) -> u64 {
        let mut received = 0;
        while received < bytes && matches!(self.connection.peer(), Peer::Open | Peer::Deaf) {
            self.connection.poll(&mut |data| {
                let end = received + data.len() as u64;
                assert!(end <= bytes, "more than {bytes} bytes have come");
                assert!(same(data, self.pattern.piece(received, end)), "wrong data at {received}");
                received = end;
            });
        }
        received
    }

    fn flush(&mut self) {
        while !self.connection.is_flushed() && self.host_receives() {}
    }

    /// Polls at a time when no data may come, and returns whether the host still receives.
    fn host_receives(&mut self) -> bool {
        self.connection.poll(&mut |data| assert!(data.is_empty(), "data has come out of turn"));
        matches!(self.connection.peer(), Peer::Open | Peer::Finished)
    }
}

/// Compiles to vector instructions, which the guest's `memcmp` lacks.
fn same(one: &[u8], other: &[u8]) -> bool {
    one.iter().zip(other).fold(0, |difference, (a, b)| difference | a ^ b) == 0
}
