//! Delivers what the guest had sent when its device stopped, however slowly the host reads.
//!
//! Nothing here touches the guest's memory, so neither a reset nor the end of the VM waits for it.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::retry_on_intr;
use turnstile_sys as sys;
use turnstile_sys::threads::{Role, Threads};

use super::POLICY_WITH_CONNECT;
use super::socket::Socket;

/// The guest's data for which a socket had no room.
#[derive(Debug)]
pub(super) struct Backlog {
    pub socket: Socket,
    pub bytes: Vec<u8>,
}

impl Backlog {
    /// Writes what fits. Returns whether the reader is still owed more.
    fn flush(&mut self) -> bool {
        match self.socket.send(&self.bytes) {
            Ok(sent) => drop(self.bytes.drain(..sent)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // The reader has gone.
            Err(_) => self.bytes.clear(),
        }
        !self.bytes.is_empty()
    }
}

/// The backlogs of a device's stopped connections. A thread writes them for as long as there are any.
#[derive(Debug, Default)]
pub struct Linger {
    state: Mutex<State>,
    emptied: Condvar,
}

#[derive(Debug, Default)]
struct State {
    backlogs: HashMap<u64, Backlog>,
    next_key: u64,
    /// What the thread waits on, while there is a thread.
    epoll: Option<Arc<OwnedFd>>,
    /// The bytes that were given up, because the host had no thread or descriptor for them.
    lost_bytes: usize,
}

impl Linger {
    /// Waits up to `timeout` for the host's readers, and returns how many bytes have not reached them.
    pub fn wait(&self, timeout: Duration) -> usize {
        let state = sys::lock(&self.state);
        let waited = self.emptied.wait_timeout_while(state, timeout, |it| !it.backlogs.is_empty());
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.lost_bytes + state.backlogs.values().map(|it| it.bytes.len()).sum::<usize>()
    }

    /// Whether [`Self::wait`] has anything to wait for.
    pub fn is_busy(&self) -> bool {
        self.connections() > 0
    }

    pub(super) fn connections(&self) -> usize {
        sys::lock(&self.state).backlogs.len()
    }

    pub(super) fn adopt(self: &Arc<Self>, mut backlog: Backlog, threads: &Threads) {
        backlog.socket.make_room_for_backlog();
        if !backlog.flush() {
            return;
        }
        let mut state = sys::lock(&self.state);
        let key = state.next_key;
        state.next_key += 1;
        let watched = self.start(&mut state, threads).and_then(|epoll| {
            Ok(epoll::add(&*epoll, &backlog.socket, EventData::new_u64(key), EventFlags::OUT)?)
        });
        match watched {
            Ok(()) => drop(state.backlogs.insert(key, backlog)),
            Err(_) => state.lost_bytes += backlog.bytes.len(),
        }
    }

    /// Starts the thread unless it runs, and returns what it waits on.
    fn start(self: &Arc<Self>, state: &mut State, threads: &Threads) -> io::Result<Arc<OwnedFd>> {
        if let Some(epoll) = &state.epoll {
            return Ok(Arc::clone(epoll));
        }
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let linger = Arc::clone(self);
        let own_epoll = Arc::clone(&epoll);
        threads.spawn("vsock-linger".into(), Role::Device(&POLICY_WITH_CONNECT), move || {
            linger.run(&own_epoll)
        })?;
        state.epoll = Some(Arc::clone(&epoll));
        Ok(epoll)
    }

    fn run(&self, epoll: &OwnedFd) {
        let mut state = sys::lock(&self.state);
        while !state.backlogs.is_empty() {
            drop(state);
            let ready = next_writable(epoll);
            state = sys::lock(&self.state);
            match ready {
                Ok(Some(key)) => state.flush(key, epoll),
                Ok(None) => {}
                Err(_) => {
                    let lost: usize = state.backlogs.drain().map(|(_, it)| it.bytes.len()).sum();
                    state.lost_bytes += lost;
                }
            }
        }
        state.epoll = None;
        self.emptied.notify_all();
    }
}

impl State {
    fn flush(&mut self, key: u64, epoll: &OwnedFd) {
        if let Some(backlog) = self.backlogs.get_mut(&key)
            && !backlog.flush()
        {
            // Closing the socket does the same, unless a child that has yet to exec shares it.
            let _ = epoll::delete(epoll, &backlog.socket);
            self.backlogs.remove(&key);
        }
    }
}

fn next_writable(epoll: &OwnedFd) -> io::Result<Option<u64>> {
    Ok(retry_on_intr(|| {
        let mut space = [MaybeUninit::uninit()];
        let (events, _) = epoll::wait(epoll, &mut space, None)?;
        Ok(events.first().map(|event| event.data.u64()))
    })?)
}
