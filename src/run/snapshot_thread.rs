//! The one thread that may read KVM's state and write a snapshot's files.

use std::sync::mpsc::{self, Sender};

use turnstile_sys::Context;
use turnstile_sys::sandbox::Policy;

use crate::failure::Failure;
use crate::sandbox::SandboxArgs;
use crate::threads;

type Job = Box<dyn FnOnce() + Send>;

pub struct SnapshotThread(Sender<Job>);

impl SnapshotThread {
    /// This must come before the caller is confined, since a thread inherits its sandbox.
    pub fn start(sandbox: SandboxArgs, policy: Policy) -> Result<Self, Failure> {
        let (sender, jobs) = mpsc::channel::<Job>();
        threads::spawn("snapshot", move || {
            if let Err(error) = sandbox.enter_to_save(policy) {
                return log::warn!("the VM cannot be saved, for want of a sandbox: {error}");
            }
            for job in jobs {
                job();
            }
        })?;
        Ok(Self(sender))
    }

    /// Returns once the thread is confined, or has ended for want of that.
    pub fn wait_until_confined(&self) {
        // The thread has warned of a failure.
        let _ = self.run(|| Ok(()));
    }

    /// Has the thread do `work`, and waits for the result.
    pub fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, turnstile::Error> + Send + 'static,
    ) -> Result<T, Failure> {
        let (sender, result) = mpsc::channel();
        // If the thread has gone, the job is dropped, and receiving fails.
        let _ = self.0.send(Box::new(move || drop(sender.send(work()))));
        let gone = |_| std::io::Error::other("the thread for that has ended");
        Ok(result.recv().map_err(gone).context("save the VM")??)
    }
}
