//! The API's threads. They are confined from their start, and leave all work to the main one.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};

use anyhow::{Context, Result};
use serde_json::Value;
use turnstile_api::firecracker::{Action, SERVER, respond};
use turnstile_api::http::{Request, Server};
use turnstile_sys::Event;
use turnstile_sys::socket::SocketFile;

/// With where its outcome goes.
type ApiRequest = (Action, SyncSender<Result<Option<Value>>>);

pub struct Api {
    pub requests: Receiver<ApiRequest>,
    arrival: Arc<Event>,
    _file: SocketFile,
}

impl Api {
    pub fn serve(path: &Path, longest_body: usize) -> io::Result<Self> {
        let (listener, _file) = SocketFile::bind(path)?;
        let ((queue, requests), arrival) = (mpsc::channel(), Arc::new(Event::new()?));
        let bell = Arc::clone(&arrival);
        let relay = move |request: Request| {
            let (reply, outcome) = mpsc::sync_channel(1);
            // If it fails, so does the wait.
            let _ = queue.send((Action::of_request(&request)?, reply));
            bell.raise();
            outcome.recv().context("the VM has ended")?
        };
        let server = Server { longest_body, ..SERVER };
        crate::sandbox::spawn("api", move || server.serve(&listener, |it| respond(relay(it))))?;
        Ok(Self { requests, arrival, _file })
    }

    /// Readable once there are requests, until [`take_note`](Self::take_note).
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.arrival.fd()
    }

    pub fn take_note(&self) {
        self.arrival.take();
    }
}
