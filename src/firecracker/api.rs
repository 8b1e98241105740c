//! The API's threads. They are confined from their start, and leave all work to the main one.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender, TryIter};

use anyhow::{Context, Result};
use serde_json::Value;
use turnstile_api::firecracker::{Action, SERVER, respond};
use turnstile_api::http::{Request, Server};
use turnstile_sys::Event;
use turnstile_sys::socket::SocketFile;

pub struct ApiRequest {
    pub action: Action,
    /// Where the action's outcome goes.
    pub reply: SyncSender<Result<Option<Value>>>,
}

/// The API's socket. Its descriptor is readable while there are requests to take.
pub struct Api {
    requests: Receiver<ApiRequest>,
    has_requests: Arc<Event>,
    _file: SocketFile,
}

impl Api {
    pub fn serve(path: &Path, max_body_len: usize) -> io::Result<Self> {
        let (listener, _file) = SocketFile::bind(path)?;
        let (queue, requests) = mpsc::channel();
        let has_requests = Arc::new(Event::new()?);
        let event = Arc::clone(&has_requests);
        let relay = move |request: Request| {
            let (reply, outcome) = mpsc::sync_channel(1);
            // If the main thread has gone, the wait for the outcome fails too.
            let _ = queue.send(ApiRequest { action: Action::of_request(&request)?, reply });
            event.raise();
            outcome.recv().context("the VM has ended")?
        };
        let server = Server { max_body_len, ..SERVER };
        crate::sandbox::spawn("api", move || server.serve(&listener, |it| respond(relay(it))))?;
        Ok(Self { requests, has_requests, _file })
    }

    pub fn take_requests(&self) -> TryIter<'_, ApiRequest> {
        self.has_requests.take();
        self.requests.try_iter()
    }
}

impl AsFd for Api {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.has_requests.fd()
    }
}
