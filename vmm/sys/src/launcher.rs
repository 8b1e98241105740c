//! The thread that starts a sandboxed VM's others, and reads `/proc` for them.
//!
//! A thread inherits its parent's seccomp filter. If a vCPU started a device's threads itself, it
//! would have to be allowed all that they are.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use crate::sandbox::{Role, Sandbox};

type Errand = Box<dyn FnOnce() + Send>;

#[derive(Debug)]
pub(crate) struct Launcher {
    pub(crate) sandbox: Arc<Sandbox>,
    /// Dropping it ends the thread.
    errands: Option<mpsc::Sender<Errand>>,
    thread: Option<JoinHandle<()>>,
}

impl Launcher {
    /// It confines itself while the caller goes on.
    pub(crate) fn start(sandbox: Sandbox) -> io::Result<Self> {
        let (sandbox, (errands, queue)) = (Arc::new(sandbox), mpsc::channel::<Errand>());
        let own = Arc::clone(&sandbox);
        let thread = crate::spawn("launcher".into(), move || {
            if own.enter(Role::Launcher).is_ok() {
                queue.into_iter().for_each(|errand| errand());
            }
        })?;
        Ok(Self { sandbox, errands: Some(errands), thread: Some(thread) })
    }

    /// Waits for it to do `work`, which must not ask it for anything in turn.
    pub(crate) fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        let (reply, answer) = mpsc::sync_channel(1);
        let errand = Box::new(move || drop(reply.send(work())));
        // If either fails, so does the wait.
        let _ = self.errands.as_ref().map(|errands| errands.send(errand));
        answer.recv().map_err(|_| refused())
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        self.errands = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

pub(crate) fn refused() -> io::Error {
    io::Error::other(
        "this host does not let a thread enter the sandbox; `turnstile doctor` says why",
    )
}
