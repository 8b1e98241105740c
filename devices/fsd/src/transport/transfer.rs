//! Sends the session to the frontend, or takes one from it (vhost-user's "Migrating back-end state").
//!
//! The frontend uses the channel only after the reply to `SET_DEVICE_STATE_FD`, so a thread does the work.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crate::fuse::{Dispatcher, Restored};
use crate::state::Wait;

pub(super) struct Transfer(JoinHandle<io::Result<Restored>>);

impl Transfer {
    pub fn save(dispatcher: Arc<Dispatcher>, waits: Vec<Wait>, mut sink: File) -> io::Result<Self> {
        Self::start(move || dispatcher.save(&waits, &mut sink).map(|()| Restored::default()))
    }

    /// The server has `queues` queues.
    pub fn restore(
        dispatcher: Arc<Dispatcher>,
        queues: usize,
        mut source: File,
    ) -> io::Result<Self> {
        Self::start(move || dispatcher.restore(queues, &mut source))
    }

    /// Waits for the transfer's end. A save restores nothing.
    pub fn finish(self) -> io::Result<Restored> {
        self.0.join().map_err(|_| io::Error::other("the transfer's thread has panicked"))?
    }

    fn start(work: impl FnOnce() -> io::Result<Restored> + Send + 'static) -> io::Result<Self> {
        thread::Builder::new().name("state".into()).spawn(work).map(Self)
    }
}
