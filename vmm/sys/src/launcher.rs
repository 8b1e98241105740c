//! The thread that starts a sandboxed VM's others, and reads `/proc` for them.
//!
//! A thread inherits its parent's seccomp filter. If a vCPU started a device's threads itself, it
//! would have to be allowed all that they are.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use crate::sandbox::{Role, Sandbox};
use crate::spawn::spawn;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Debug)]
pub(crate) struct Launcher {
    pub(crate) sandbox: Arc<Sandbox>,
    /// Dropping the sender ends the thread.
    jobs: Option<mpsc::Sender<Job>>,
    thread: Option<JoinHandle<()>>,
}

impl Launcher {
    /// The thread confines itself while the caller goes on.
    pub(crate) fn start(sandbox: Sandbox) -> io::Result<Self> {
        let sandbox = Arc::new(sandbox);
        let (jobs, queue) = mpsc::channel::<Job>();
        let own = Arc::clone(&sandbox);
        let thread = spawn("launcher".into(), move || {
            if let Err(error) = own.enter(Role::Launcher) {
                log::debug!("the launcher cannot enter the sandbox: {error}");
                return;
            }
            for job in queue {
                job();
            }
        })?;
        Ok(Self { sandbox, jobs: Some(jobs), thread: Some(thread) })
    }

    /// Has the thread do `job`, and does not wait. The job is dropped if the thread has ended.
    pub(crate) fn submit(&self, job: impl FnOnce() + Send + 'static) {
        if let Some(jobs) = &self.jobs {
            // Whoever waits for the job's answer learns of a failure from its channel.
            let _ = jobs.send(Box::new(job));
        }
    }

    /// Waits for the thread to do `work`, which must not ask it for anything in turn.
    pub(crate) fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        let (reply, answer) = mpsc::sync_channel(1);
        // The reply cannot be lost, because this function waits for it.
        self.submit(move || drop(reply.send(work())));
        answer.recv().map_err(|_| refused())
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        self.jobs = None;
        if let Some(thread) = self.thread.take() {
            // The panic hook has reported a panic already.
            let _ = thread.join();
        }
    }
}

pub(crate) fn refused() -> io::Error {
    io::Error::other(
        "this host does not let a thread enter the sandbox; `turnstile doctor` says why",
    )
}
