//! Takes the signals that would end the process, so that it can end in good order.
//!
//! One thread receives them all. If the rest of the process does not listen, because it is stuck
//! on a full pipe or a dead disk, that thread tidies up and ends it.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use libc::c_int;
use turnstile_init::signals::SignalFd;
use turnstile_sys::{ActionError, Context, lock, wait_readable};

use crate::{sandbox, threads};

/// The signals that would end the process.
const ENDING: [c_int; 8] = [
    libc::SIGINT,
    libc::SIGTERM,
    libc::SIGHUP,
    libc::SIGQUIT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGXCPU,
];

/// How long after a signal the process may go without listening.
const STUCK_SECONDS: u32 = 5;

type Cleanups = Mutex<Vec<Box<dyn FnOnce() + Send>>>;

pub struct Signals {
    numbers: Arc<PipeReader>,
    sink: Arc<PipeWriter>,
    listening: Arc<AtomicBool>,
    cleanups: Arc<Cleanups>,
}

/// Readable while a signal waits. A clone is for another thread.
#[derive(Clone)]
pub struct Listener(Arc<PipeReader>);

/// Gives the listener a SIGKILL, which the process could not receive and live.
pub struct Injector(Arc<PipeWriter>);

/// Tells a user who wants the run to end from one whose signals are meant for the command.
#[derive(Default)]
pub struct RepeatedSignals {
    times: Vec<Instant>,
}

impl RepeatedSignals {
    const TIMES: usize = 3;
    const WITHIN: Duration = Duration::from_secs(3);

    /// Counts `signal`, and returns whether it is the third request to end in a short time. If so,
    /// the count starts again.
    pub fn count(&mut self, signal: u8) -> bool {
        self.times.retain(|earlier| earlier.elapsed() < Self::WITHIN);
        if [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM].contains(&signal.into()) {
            self.times.push(Instant::now());
        }
        if self.times.len() < Self::TIMES {
            return false;
        }
        self.times.clear();
        true
    }
}

impl Signals {
    /// Blocks the signals for good, in this thread and those that it starts from now on.
    pub fn take_over() -> Result<Self, ActionError> {
        let source = block().context("take signals")?;
        let (numbers, sink) = io::pipe().context("take signals")?;
        let sink = Arc::new(sink);
        let signals = Self {
            numbers: Arc::new(numbers),
            sink: Arc::clone(&sink),
            listening: Arc::default(),
            cleanups: Arc::default(),
        };
        let listening = Arc::clone(&signals.listening);
        let cleanups = Arc::clone(&signals.cleanups);
        let receive = move || match forward(&source, &sink, &listening) {
            Ok(first) => force_exit(&cleanups, 128 + first),
            Err(error) => log::warn!("cannot receive signals: {error}"),
        };
        sandbox::spawn("signals", receive).context("take signals")?;
        Ok(signals)
    }

    /// Whether [`take_over`](Self::take_over) is for this signal.
    pub fn is_taken(signal: c_int) -> bool {
        ENDING.contains(&signal)
    }

    /// Runs `work`, which must see to it that signals make it return.
    pub fn listen<T>(&self, work: impl FnOnce(&Listener) -> T) -> T {
        self.listening.store(true, Ordering::Relaxed);
        let result = work(&Listener(Arc::clone(&self.numbers)));
        self.listening.store(false, Ordering::Relaxed);
        result
    }

    pub fn injector(&self) -> Injector {
        Injector(Arc::clone(&self.sink))
    }

    /// Ends the process with `status`, unless it has ended by itself in a few seconds.
    pub fn exit_if_stuck(&self, status: u8) {
        let cleanups = Arc::clone(&self.cleanups);
        // If the thread cannot start, a signal still ends the process.
        let _ = threads::spawn("exit", move || {
            thread::sleep(Duration::from_secs(STUCK_SECONDS.into()));
            force_exit(&cleanups, status)
        });
    }

    /// Has `cleanup` done if the process must be ended without its destructors.
    pub fn before_forced_exit(&self, cleanup: impl FnOnce() + Send + 'static) {
        lock(&self.cleanups).push(Box::new(cleanup));
    }
}

impl Injector {
    pub fn kill(&self) {
        const SIGKILL: u8 = 9;
        // If every listener has gone, the process is ending already.
        let _ = (&*self.0).write_all(&[SIGKILL]);
    }
}

impl Listener {
    /// Waits for a signal, and returns its number.
    pub fn next(&self) -> io::Result<u8> {
        let mut number = [0];
        (&*self.0).read_exact(&mut number)?;
        Ok(number[0])
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Lets a helper process outlive the shutdown that one of these signals starts.
pub fn ignore_all_endings() {
    for signal in ENDING {
        ignore(signal);
    }
}

/// Makes a write beyond `ulimit -f` fail with `EFBIG`, in this process and in its children.
pub fn ignore_file_size_limit() {
    ignore(libc::SIGXFSZ);
}

fn ignore(signal: c_int) {
    // SAFETY: it installs no handler.
    unsafe { libc::signal(signal, libc::SIG_IGN) };
}

fn force_exit(cleanups: &Cleanups, status: u8) -> ! {
    for cleanup in lock(cleanups).drain(..) {
        cleanup();
    }
    // SAFETY: it takes no pointer. Unlike `exit`, it needs no lock of a stuck thread's.
    unsafe { libc::_exit(status.into()) }
}

/// Blocks the signals, and returns a descriptor from which they can be read.
fn block() -> io::Result<SignalFd> {
    // The thread that follows the window's size reads SIGWINCH, so all others must block it.
    SignalFd::catch(&[libc::SIGWINCH])?;
    let wanted = ENDING.into_iter().filter(|&signal| signal != libc::SIGHUP || !under_nohup());
    SignalFd::catch(&wanted.collect::<Vec<_>>())
}

/// Passes signals on. Returns the first once it is plain that nobody will act on it.
///
/// Nothing is logged here, since a full stderr must not hold this thread up.
fn forward(source: &SignalFd, mut sink: &PipeWriter, listening: &AtomicBool) -> io::Result<u8> {
    let mut first = None;
    let mut stuck_seconds = 0;
    loop {
        let timeout = first.map(|_| Duration::from_secs(1));
        if wait_readable([source.as_fd()], timeout)? == [true] {
            let number = u8::try_from(source.next()?).map_err(io::Error::other)?;
            first.get_or_insert(number);
            // If every listener has gone, the process is ending already.
            let _ = sink.write_all(&[number]);
        }
        stuck_seconds = if listening.load(Ordering::Relaxed) { 0 } else { stuck_seconds + 1 };
        if let Some(first) = first
            && stuck_seconds > STUCK_SECONDS
        {
            return Ok(first);
        }
    }
}

fn under_nohup() -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only fills `action`, which is valid as zeroes too.
    unsafe {
        libc::sigaction(libc::SIGHUP, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}
