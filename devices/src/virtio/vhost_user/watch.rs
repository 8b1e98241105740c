//! The thread that answers the server's own requests, and notices when the server is gone.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::event::{PollFd, PollFlags, poll};
use turnstile_sys::{self as sys, Event};
use vhost::vhost_user::{Error, FrontendReqHandler, VhostUserFrontendReqHandler};

use crate::virtio::signals::Signals;
use crate::virtio::{QueueThread, Spawner, StopSignal};

/// The handler type of a device whose server has no channel for requests.
pub(crate) struct NoRequests;

impl VhostUserFrontendReqHandler for NoRequests {}

/// Hangs up when dropped, and waits for the thread.
pub(crate) struct Watch {
    shared: Arc<Shared>,
    thread: QueueThread<()>,
}

struct Shared {
    connection: Arc<UnixStream>,
    /// Where the server makes its own requests, if it may.
    channel: Option<UnixStream>,
    /// How to tell the driver of a broken ring, while the server has rings.
    signals: Mutex<Option<Arc<Signals>>>,
}

impl Watch {
    pub(crate) fn spawn<H: VhostUserFrontendReqHandler + Send + Sync + 'static>(
        spawner: &Spawner,
        connection: Arc<UnixStream>,
        mut requests: Option<FrontendReqHandler<H>>,
        on_failure: Box<dyn FnOnce(&str) + Send>,
    ) -> io::Result<Self> {
        let mut channel = None;
        if let Some(requests) = &requests {
            // SAFETY: the handler keeps its descriptor open.
            let fd = unsafe { BorrowedFd::borrow_raw(requests.as_raw_fd()) };
            channel = Some(fd.try_clone_to_owned()?.into());
        }
        let shared = Arc::new(Shared { connection, channel, signals: Mutex::default() });
        let thread_shared = Arc::clone(&shared);
        let thread = QueueThread::spawn(spawner, move |stop| {
            let failure = match sys::catch_panic(|| thread_shared.serve(&mut requests, stop)) {
                _ if stop.is_requested() => return,
                Ok(()) => "has gone".into(),
                Err(error) => format!("broke the protocol: {error}"),
            };
            on_failure(&failure);
            if let Some(signals) = &*sys::lock(&thread_shared.signals) {
                signals.demand_reset(format_args!("the server {failure}"));
            }
        })?;
        Ok(Self { shared, thread })
    }

    /// The event that the server raises when the guest has broken a ring.
    pub(crate) fn error_event(&self) -> &Event {
        self.thread.waker()
    }

    /// Sets where the server's reports of a broken ring go from now on.
    pub(in crate::virtio) fn report_to(&self, signals: Option<Arc<Signals>>) {
        let mut current = sys::lock(&self.shared.signals);
        self.error_event().take();
        *current = signals;
    }
}

impl Shared {
    /// Returns when the main connection closes.
    fn serve(
        &self,
        requests: &mut Option<FrontendReqHandler<impl VhostUserFrontendReqHandler>>,
        stop: &StopSignal,
    ) -> io::Result<()> {
        let mut sources = vec![
            PollFd::from_borrowed_fd(stop.waker().fd(), PollFlags::IN),
            PollFd::new(&self.connection, PollFlags::RDHUP),
        ];
        if let Some(channel) = &self.channel {
            sources.push(PollFd::new(channel, PollFlags::IN));
        }
        loop {
            rustix::io::retry_on_intr(|| poll(&mut sources, None))?;
            if stop.waker().take() > 0
                && !stop.is_requested()
                && let Some(signals) = &*sys::lock(&self.signals)
            {
                signals.demand_reset(format_args!("the server reports a broken virtqueue"));
            }
            if !sources[1].revents().is_empty() {
                return Ok(());
            }
            if let Some(requests) = requests
                && !sources[2].revents().is_empty()
            {
                match requests.handle_request() {
                    // The server has been told, and passes that on to the guest.
                    Ok(_) | Err(Error::ReqHandlerError(_)) => {}
                    Err(error) => return Err(io::Error::other(error)),
                }
            }
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.thread.request_stop();
        // Hanging up also frees the thread from a message that the server has sent half of.
        for socket in self.shared.channel.iter().chain([&*self.shared.connection]) {
            // This fails only if the server has hung up first.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}
