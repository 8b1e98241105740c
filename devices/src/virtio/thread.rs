//! The thread that serves a device's queues: how it starts, where it sleeps, and how it is stopped.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use turnstile_sys::threads::{Role, Threads};
use turnstile_sys::{self as sys, Event};

/// Starts threads of one name.
#[derive(Clone, Debug)]
pub struct Spawner {
    name: String,
    vm: Option<(Threads, Role)>,
}

impl Spawner {
    /// The threads will enter the VM's sandbox as `role`, and count towards its CPU time.
    pub fn new(threads: &Threads, name: String, role: Role) -> Self {
        Self { name, vm: Some((threads.clone(), role)) }
    }

    /// The threads will have their parent's rights, as suits a vhost-user server.
    pub fn plain(name: String) -> Self {
        Self { name, vm: None }
    }

    pub(super) fn spawn(&self, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
        match &self.vm {
            Some((threads, role)) => threads.spawn(self.name.clone(), *role, work),
            None => sys::spawn(self.name.clone(), work),
        }
    }
}

/// Tells a [`QueueThread`] to return.
pub struct StopSignal {
    requested: AtomicBool,
    drain: AtomicBool,
    waker: Arc<Event>,
}

impl StopSignal {
    /// Whether the thread must return.
    #[inline]
    pub fn is_requested(&self) -> bool {
        self.requested.load(Ordering::Acquire)
    }

    /// Whether the stop is a suspension, before which the thread must answer or put back every
    /// chain that it holds. After any other stop the driver expects no answer.
    pub fn should_drain(&self) -> bool {
        self.drain.load(Ordering::Acquire)
    }

    /// The event that a stop raises. Others may raise it too, if the thread takes it.
    pub fn waker(&self) -> &Arc<Event> {
        &self.waker
    }
}

/// A thread that serves queues, and returns a `T`: its rings, and whatever must outlast a pause.
/// Dropping this stops the thread, and waits for it.
pub struct QueueThread<T> {
    stop: Arc<StopSignal>,
    returned: Arc<Mutex<Option<T>>>,
    thread: Option<JoinHandle<()>>,
}

impl<T: Send + 'static> QueueThread<T> {
    /// Runs `work`, which must return soon after its signal asks for that.
    pub fn spawn(
        spawner: &Spawner,
        work: impl FnOnce(&StopSignal) -> T + Send + 'static,
    ) -> io::Result<Self> {
        let waker = Arc::new(Event::new()?);
        let stop = Arc::new(StopSignal { requested: false.into(), drain: false.into(), waker });
        let returned = Arc::new(Mutex::new(None));
        let thread_stop = Arc::clone(&stop);
        let thread_returned = Arc::clone(&returned);
        let thread = spawner.spawn(move || {
            let value = work(&thread_stop);
            *sys::lock(&thread_returned) = Some(value);
        })?;
        Ok(Self { stop, returned, thread: Some(thread) })
    }

    /// Has the thread drain its queues and stop. Returns its value, unless it panicked.
    pub fn suspend(self) -> Option<T> {
        let returned = Arc::clone(&self.returned);
        self.stop.drain.store(true, Ordering::Release);
        drop(self);
        sys::lock(&returned).take()
    }
}

impl<T> QueueThread<T> {
    /// The thread's [`StopSignal::waker`].
    pub fn waker(&self) -> &Event {
        &self.stop.waker
    }

    /// Asks the thread to stop, without waiting for it.
    pub fn request_stop(&self) {
        self.stop.requested.store(true, Ordering::Release);
        self.stop.waker.raise();
    }
}

impl<T> Drop for QueueThread<T> {
    fn drop(&mut self) {
        self.request_stop();
        if let Some(thread) = self.thread.take() {
            // The panic hook has reported a panic already.
            let _ = thread.join();
        }
    }
}

/// Where an idle thread sleeps. epoll spares each wake-up the set-up that `poll` does.
pub struct EpollWaiter(OwnedFd);

/// The sources that ended a sleep.
#[derive(Clone, Copy)]
pub struct Ready(u64);

impl Ready {
    /// Whether the descriptor that is watched as `source` is readable.
    pub fn has(self, source: u16) -> bool {
        self.0 & 1 << source != 0
    }
}

impl EpollWaiter {
    /// Further ready sources are reported by the next sleep.
    const MAX_EVENTS: usize = 4;

    /// Older kernels take no timeout above 24 days.
    const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

    /// Makes a waiter that watches nothing yet.
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    /// Ends a sleep whenever `fd` is readable. `source` is under 64.
    pub fn watch(&self, fd: BorrowedFd<'_>, source: u16) -> io::Result<()> {
        Ok(epoll::add(&self.0, fd, epoll::EventData::new_u64(1 << source), epoll::EventFlags::IN)?)
    }

    /// Ends a sleep each time that `fd`, an eventfd, is raised. It then need not be read.
    pub fn watch_edges(&self, fd: BorrowedFd<'_>, source: u16) -> io::Result<()> {
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        Ok(epoll::add(&self.0, fd, epoll::EventData::new_u64(1 << source), flags)?)
    }

    /// Ends a sleep whenever `fd` has one of `events`.
    pub(super) fn watch_for(
        &self,
        fd: BorrowedFd<'_>,
        source: u16,
        events: epoll::EventFlags,
    ) -> io::Result<()> {
        Ok(epoll::add(&self.0, fd, epoll::EventData::new_u64(1 << source), events)?)
    }

    /// Stops watching `fd`.
    pub(super) fn unwatch(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::delete(&self.0, fd)?)
    }

    /// Waits until a source is readable, or for `timeout` at most.
    pub fn sleep(&self, timeout: Option<Duration>) -> io::Result<Ready> {
        let timeout = timeout.and_then(|time| Timespec::try_from(time.min(Self::MAX_TIMEOUT)).ok());
        let mut events = [MaybeUninit::uninit(); Self::MAX_EVENTS];
        match epoll::wait(&self.0, &mut events, timeout.as_ref()) {
            Ok((events, _)) => Ok(Ready(events.iter().map(|event| event.data.u64()).sum())),
            Err(Errno::INTR) => Ok(Ready(0)),
            Err(error) => Err(error.into()),
        }
    }
}
