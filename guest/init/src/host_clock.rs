//! Makes the guest's clock follow the host's.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{io, thread};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use turnstile_init::clock::{ClockSync, INTERVAL};
use turnstile_init::ports::{CLOCK, CLOCK_HIGH, CLOCK_LOW};

use crate::background::{self, Place};
use crate::cmdline::Cmdline;
use crate::console::best_effort;
use crate::kernel_log::KernelLog;
use crate::sys::{self, PortAccess};

/// What Linux logs when its VMGenID changes. No other sign of that reaches a program.
const RESTORE_RECORD: &str = "crng reseeded due to virtual machine fork";

type Follower = ClockSync<fn() -> io::Result<i64>>;

/// The follower, which the agent shares with the thread that runs it. A step of the agent's is
/// then not taken for another program's.
#[derive(Clone)]
pub struct HostClock(Arc<Mutex<Follower>>);

/// Sets the clock now, and corrects it in the background from then on. Returns `None` under
/// another monitor.
pub fn follow(cmdline: &Cmdline, place: Place) -> Result<Option<HostClock>> {
    if !cmdline.is_turnstile() {
        return Ok(None);
    }
    HostClock::start(place).map(Some).context(
        "cannot follow the host's clock, which takes CONFIG_X86_IOPL_IOPERM and CONFIG_TIMERFD",
    )
}

impl HostClock {
    /// Sets the clock, even if another program has taken it over.
    pub fn catch_up(&self) -> io::Result<()> {
        let _access = PortAccess::open(CLOCK)?;
        self.follower().correct()
    }

    fn start(place: Place) -> Result<Self> {
        let _access = PortAccess::open(CLOCK)?;
        let clock = Self(Arc::new(Mutex::new(Follower::start(read_host_clock)?)));
        // Only a guest without the agent is not told of a restore. Without a log, its clock is
        // right at the next correction.
        let log = match place {
            Place::Thread => None,
            Place::Process => KernelLog::open().ok(),
        };
        let follower = clock.clone();
        let run = move || {
            best_effort(follower.run(log.as_ref()).context("cannot follow the host's clock"));
        };
        background::spawn(place, c"turnstile-clock", run)?;
        Ok(clock)
    }

    fn run(&self, log: Option<&KernelLog>) -> io::Result<()> {
        loop {
            match log {
                Some(log) => sleep_until_restored(log)?,
                None => thread::sleep(INTERVAL),
            }
            let mut follower = self.follower();
            if follower.is_taken_over()? {
                return Ok(());
            }
            follower.correct()?;
        }
    }

    fn follower(&self) -> MutexGuard<'_, Follower> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Sleeps for [`INTERVAL`] at most.
fn sleep_until_restored(log: &KernelLog) -> io::Result<()> {
    let deadline = Instant::now() + INTERVAL;
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        let left = Timespec::try_from(left).map_err(io::Error::other)?;
        if retry_on_intr(|| poll(&mut [PollFd::new(log, PollFlags::IN)], Some(&left)))? == 0
            || log.next_record().is_some_and(|record| record.contains(RESTORE_RECORD))
        {
            break;
        }
    }
    Ok(())
}

fn read_host_clock() -> io::Result<i64> {
    let low = sys::read_port_u32(CLOCK_LOW);
    let high = sys::read_port_u32(CLOCK_HIGH);
    Ok((u64::from(high) << 32 | u64::from(low)).cast_signed())
}
