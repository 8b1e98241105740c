//! Lets `FUSE_FORGET` requests gather on the high-priority queue.
//!
//! A guest that keeps no names forgets each file after each use, and waits for no answer. Serving each
//! such request at once would cost an exit, a wake-up and an interrupt. But a removed file keeps its
//! blocks until it is forgotten, and on NFS its directory cannot be removed before. So nothing is
//! put off for a while after a removal.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use turnstile_devices::virtio::StopSignal;
use turnstile_sys::{Event, wait_readable};

/// How long requests gather. A guest forgets a few hundred files meanwhile, at most.
const DELAY: Duration = Duration::from_millis(2);

/// How long after a removal each request is served at once.
const PROMPT_AFTER_REMOVAL: Duration = Duration::from_millis(20);

pub(super) struct ForgetBatcher {
    removal: Arc<Event>,
    prompt_until: Instant,
}

impl ForgetBatcher {
    /// `removal` is raised when only the guest's memory of a file keeps that file.
    pub fn new(removal: Arc<Event>) -> Self {
        Self { removal, prompt_until: Instant::now() }
    }

    /// Waits for more requests to gather, unless they may be urgent. The doorbell must be silenced.
    pub fn wait(&mut self, stop: &StopSignal) -> io::Result<()> {
        if Instant::now() < self.prompt_until {
            return Ok(());
        }
        let [removed, _] = wait_readable([self.removal.fd(), stop.waker().fd()], Some(DELAY))?;
        if removed {
            self.removal.take();
            self.prompt_until = Instant::now() + PROMPT_AFTER_REMOVAL;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use turnstile_devices::virtio::{QueueThread, Spawner};

    use super::*;

    #[test]
    fn requests_gather_until_a_file_is_removed() {
        let (sender, outcome) = mpsc::channel();
        let work = move |stop: &StopSignal| {
            let removal = Arc::new(Event::new().unwrap());
            let mut batcher = ForgetBatcher::new(removal.clone());
            let start = Instant::now();
            batcher.wait(stop).unwrap();
            assert!(start.elapsed() >= DELAY && batcher.prompt_until <= start);
            removal.raise();
            batcher.wait(stop).unwrap();
            sender.send(batcher.prompt_until >= start + PROMPT_AFTER_REMOVAL).unwrap();
        };
        let _thread = QueueThread::spawn(&Spawner::plain("test".into()), work).unwrap();
        assert_eq!(outcome.recv(), Ok(true));
    }
}
