//! Both ends of the traffic on a Linux guest's socket. The guest sends an [`Order`] for each step.
//!
//! Only the last byte of each read is checked, since a full comparison would cost as much as a copy.

use std::io::{Read, Write};

use anyhow::{Result, ensure};
use turnstile_bare::stream::{Order, PIECE_BYTES};

use crate::task::NEW_BYTE;

pub struct Exchange<S> {
    socket: S,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
}

impl<S: Read + Write> Exchange<S> {
    pub fn new(socket: S) -> Self {
        Self { socket, outgoing: vec![NEW_BYTE; PIECE_BYTES], incoming: vec![0; PIECE_BYTES] }
    }

    /// The guest's end of one step.
    pub fn order(&mut self, order: Order) -> Result<()> {
        self.socket.write_all(&order.to_bytes())?;
        self.send(order.take)?;
        self.receive(order.give)
    }

    /// The host's end, until [`Order::LAST`].
    pub fn serve(&mut self) -> Result<()> {
        loop {
            let mut order = [0; _];
            self.socket.read_exact(&mut order)?;
            let order = Order::from_bytes(order);
            if order == Order::LAST {
                return Ok(());
            }
            self.receive(order.take)?;
            self.send(order.give)?;
        }
    }

    fn send(&mut self, bytes: u64) -> Result<()> {
        let mut left = usize::try_from(bytes)?;
        while left > 0 {
            let length = left.min(PIECE_BYTES);
            self.socket.write_all(&self.outgoing[..length])?;
            left -= length;
        }
        Ok(())
    }

    fn receive(&mut self, bytes: u64) -> Result<()> {
        let mut left = usize::try_from(bytes)?;
        while left > 0 {
            let length = self.socket.read(&mut self.incoming[..left.min(PIECE_BYTES)])?;
            ensure!(length > 0, "the stream ends {left} bytes early");
            ensure!(self.incoming[length - 1] == NEW_BYTE, "the stream has wrong data");
            self.incoming[length - 1] = 0;
            left -= length;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;
    use std::os::unix::net::UnixStream;
    use std::thread;

    use super::*;

    #[test]
    fn orders_are_served_until_the_last() {
        let (guest, host) = UnixStream::pair().unwrap();
        let host = thread::spawn(|| Exchange::new(host).serve());
        let mut guest = Exchange::new(guest);
        for order in
            [Order { take: 300_000, give: 1 }, Order { take: 0, give: 300_000 }, Order::LAST]
        {
            guest.order(order).unwrap();
        }
        host.join().unwrap().unwrap();
    }

    #[test]
    fn a_stream_that_is_short_or_wrong_is_refused() {
        let serve = |data: &[u8]| {
            let (mut guest, host) = UnixStream::pair().unwrap();
            guest.write_all(&[&Order { take: 2, give: 0 }.to_bytes(), data].concat()).unwrap();
            guest.shutdown(Shutdown::Write).unwrap();
            Exchange::new(host).serve().unwrap_err().to_string()
        };
        assert_eq!(serve(&[NEW_BYTE]), "the stream ends 1 bytes early");
        assert_eq!(serve(&[NEW_BYTE, 0]), "the stream has wrong data");
    }
}
