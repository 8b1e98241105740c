//! The thread that answers the server's own requests, and notices when it is gone.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, poll};
use turnstile_sys::threads::{Role, Threads};
use turnstile_sys::{self as sys, Event};
use vhost::vhost_user::{Error, FrontendReqHandler};

use super::Dax;

/// How the server says that the guest has broken a ring.
pub(super) struct Breakage {
    pub(super) reported: Event,
    /// Tells the driver, while it has rings.
    pub(super) alarm: Mutex<Option<Box<dyn Fn() + Send>>>,
}

/// Hangs up when dropped, and waits for the thread.
pub(super) struct Watch {
    /// The main connection, and the server's channel if it has one.
    sockets: Vec<UnixStream>,
    leaving: Arc<AtomicBool>,
    pub(super) breakage: Arc<Breakage>,
    thread: Option<JoinHandle<()>>,
}

impl Watch {
    pub(super) fn spawn(
        name: String,
        socket: UnixStream,
        mut requests: Option<FrontendReqHandler<Dax>>,
        on_failure: Box<dyn FnOnce(&str) + Send>,
        threads: &Threads,
    ) -> io::Result<Self> {
        let duplicate = |requests: &FrontendReqHandler<Dax>| {
            // SAFETY: the handler keeps its descriptor open.
            unsafe { BorrowedFd::borrow_raw(requests.as_raw_fd()) }.try_clone_to_owned()
        };
        let channel = requests.as_ref().map(duplicate).transpose()?.map(UnixStream::from);
        let sockets: Vec<_> = [socket].into_iter().chain(channel).collect();
        let watched = sockets.iter().map(UnixStream::try_clone).collect::<io::Result<Vec<_>>>()?;
        let leaving = Arc::new(AtomicBool::new(false));
        let breakage = Arc::new(Breakage { reported: Event::new()?, alarm: Mutex::default() });
        let (is_leaving, broken) = (Arc::clone(&leaving), Arc::clone(&breakage));
        let thread = threads.spawn(name, Role::Share, move || {
            let outcome = sys::catch_panic(|| serve(&watched, &broken, &mut requests));
            if !is_leaving.load(Ordering::SeqCst) {
                on_failure(&outcome.map_or_else(
                    |error: io::Error| format!("broke the protocol: {error}"),
                    |()| "has gone".into(),
                ));
            }
        })?;
        Ok(Self { sockets, leaving, breakage, thread: Some(thread) })
    }
}

/// Returns when the main connection closes.
fn serve(
    sockets: &[UnixStream],
    breakage: &Breakage,
    requests: &mut Option<FrontendReqHandler<Dax>>,
) -> io::Result<()> {
    let mut sources = vec![PollFd::from_borrowed_fd(breakage.reported.fd(), PollFlags::IN)];
    let interests = sockets.iter().zip([PollFlags::RDHUP, PollFlags::IN]);
    sources.extend(
        interests.map(|(socket, interest)| PollFd::from_borrowed_fd(socket.as_fd(), interest)),
    );
    loop {
        rustix::io::retry_on_intr(|| poll(&mut sources, None))?;
        if breakage.reported.take() > 0 {
            sys::lock(&breakage.alarm).iter().for_each(|alarm| alarm());
        }
        let is_ready =
            |index: usize| sources.get(index).is_some_and(|source| !source.revents().is_empty());
        if is_ready(1) {
            return Ok(());
        }
        let Some(requests) = requests.as_mut().filter(|_| is_ready(2)) else { continue };
        match requests.handle_request() {
            // The server has been told, and passes that on to the guest.
            Ok(_) | Err(Error::ReqHandlerError(_)) => {}
            Err(error) => return Err(io::Error::other(error)),
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.leaving.store(true, Ordering::SeqCst);
        // That also frees the thread from a message that the server has sent half of.
        self.sockets.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
