//! The host's half of the relay. The guest is hostile, and chooses nothing but a query's bytes and
//! its transport.

use std::fs::File;
use std::io::{self, Read};
use std::net::{Ipv4Addr, Shutdown, TcpStream, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use turnstile_sys::{Context, Event, lock, wait_readable};

use super::frame::{
    Frame, MAX_MESSAGE_LEN, QUERY_TIMEOUT, READY, Transport, read_message, write_message,
};
use crate::lease::Lease;
use crate::{namespace, resolver};

/// Each outstanding query has a thread and a socket. Further ones wait in the guest.
const MAX_OUTSTANDING: u64 = 64;
/// Far more than a name and its options take, and less than a socket's buffer, so sending never
/// blocks.
const MAX_QUERY_LEN: usize = 4096;
/// The length of a DNS header (RFC 1035, 4.1.1).
const MIN_QUERY_LEN: usize = 12;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const READY_TIMEOUT: Duration = Duration::from_secs(60);

/// Puts a guest's queries to 127.0.0.11:53 in the pod's namespace. The other half is
/// [`relay_dns_in_guest`](crate::relay_dns_in_guest).
#[derive(Debug)]
pub struct DnsRelay {
    namespace: Lease<File>,
}

impl DnsRelay {
    pub(crate) fn new(namespace: Lease<File>) -> Self {
        Self { namespace }
    }

    /// Waits, for a minute at most, until the guest listens. Call it once, before [`Self::serve`].
    pub fn wait_until_ready(&self, from_guest: &UnixStream) -> io::Result<()> {
        let mut byte = [0];
        Bounded::new(from_guest, self.namespace.revoked(), Some(READY_TIMEOUT))
            .read_exact(&mut byte)
            .context("hear from the guest's DNS relay")?;
        if byte != [READY] {
            let message = "the guest's DNS relay did not say that it is ready";
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        Ok(())
    }

    /// Answers queries until the guest hangs up or breaks the protocol, or the
    /// [`Joined`](crate::Joined) is dropped.
    pub fn serve(self, from_guest: UnixStream, to_guest: UnixStream) {
        let Some(namespace) = self.namespace.get() else { return };
        let result = namespace::within_open(&namespace, || self.relay(&from_guest, &to_guest));
        if let Err(error) = result
            && error.kind() != io::ErrorKind::UnexpectedEof
        {
            log::warn!("the pod's DNS queries are no longer relayed: {error}");
        }
    }

    /// The threads that this starts inherit its namespace.
    fn relay(&self, from_guest: &UnixStream, to_guest: &UnixStream) -> io::Result<()> {
        let revoked = self.namespace.revoked();
        let stop = &Event::new()?;
        let finished = &Event::new()?;
        let writer = &Mutex::new(to_guest);
        thread::scope(|scope| {
            let mut outstanding = 0;
            let mut start_next = || -> io::Result<()> {
                if outstanding == MAX_OUTSTANDING {
                    if let [_, true] = wait_readable([finished.fd(), revoked], None)? {
                        return Err(io::ErrorKind::UnexpectedEof.into());
                    }
                    outstanding -= finished.take();
                }
                let query = Frame::read(Bounded::new(from_guest, revoked, None))?;
                let worker = thread::Builder::new().name("pod-dns".into());
                let started = worker.spawn_scoped(scope, move || {
                    answer(query, stop.fd(), writer);
                    finished.raise();
                });
                match started {
                    Ok(_) => outstanding += 1,
                    Err(error) => log::debug!("a DNS query is dropped: {error}"),
                }
                Ok(())
            };
            let error = loop {
                if let Err(error) = start_next() {
                    break error;
                }
            };
            stop.raise();
            // This wakes whoever writes to a guest that does not read. It fails if that has gone.
            let _ = to_guest.shutdown(Shutdown::Write);
            Err(error)
        })
    }
}

fn answer(query: Frame, stop: BorrowedFd<'_>, to_guest: &Mutex<&UnixStream>) {
    let message = ask(&query, stop).unwrap_or_else(|error| {
        log::debug!("a DNS query got no answer: {error}");
        Vec::new()
    });
    if let Err(error) = (Frame { message, ..query }).write(*lock(to_guest)) {
        log::debug!("a DNS answer did not reach the guest: {error}");
    }
}

fn ask(query: &Frame, stop: BorrowedFd<'_>) -> io::Result<Vec<u8>> {
    let len = query.message.len();
    if !(MIN_QUERY_LEN..=MAX_QUERY_LEN).contains(&len) {
        return Err(io::Error::other(format!("it has {len} bytes")));
    }
    match query.transport {
        Transport::Udp => {
            let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
            socket.set_nonblocking(true)?;
            socket.connect(resolver::ADDRESS)?;
            socket.send(&query.message)?;
            let mut answer = vec![0; MAX_MESSAGE_LEN];
            let len = Bounded::new(&socket, stop, Some(QUERY_TIMEOUT)).read(&mut answer)?;
            answer.truncate(len);
            Ok(answer)
        }
        Transport::Tcp => {
            let stream = TcpStream::connect_timeout(&resolver::ADDRESS.into(), CONNECT_TIMEOUT)?;
            stream.set_write_timeout(Some(CONNECT_TIMEOUT))?;
            write_message(&stream, &query.message)?;
            read_message(Bounded::new(&stream, stop, Some(QUERY_TIMEOUT)))
        }
    }
}

/// Reads a socket until a deadline. The input seems to end once `stop` is readable.
struct Bounded<'a> {
    socket: BorrowedFd<'a>,
    stop: BorrowedFd<'a>,
    deadline: Option<Instant>,
}

impl<'a> Bounded<'a> {
    fn new(socket: &'a impl AsFd, stop: BorrowedFd<'a>, timeout: Option<Duration>) -> Self {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        Self { socket: socket.as_fd(), stop, deadline }
    }
}

impl Read for Bounded<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match wait_readable([self.socket, self.stop], left)? {
            [_, true] => Ok(0),
            [true, _] => Ok(rustix::io::read(self.socket, buffer)?),
            _ => Err(io::ErrorKind::TimedOut.into()),
        }
    }
}
