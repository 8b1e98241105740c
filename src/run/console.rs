//! Waits for the end of a guest that has the console, and shuts it down on a signal.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use turnstile::{End, Vm};
use turnstile_sys::{Context, wait_readable};

use super::running::RunningVm;
use crate::failure::{self, Failure};
use crate::output::say;
use crate::signals::{Listener, Signals};

/// A guest that is still booting misses a press of the power button.
const PRESS_INTERVAL: Duration = Duration::from_secs(1);

/// How long a signal may go unseen while the guest's last vsock data waits for its reader.
const FLUSH_INTERVAL: Duration = Duration::from_millis(50);

/// The signals that have asked for the end of a run, and the time that they leave it.
pub struct Shutdown<'a> {
    signals: &'a Listener,
    stop_timeout: Duration,
    /// The first signal, and when it came.
    request: Option<(u8, Instant)>,
    has_second_signal: bool,
}

/// Returns the exit status.
pub fn run(running: &RunningVm, stop_timeout: Duration, signals: &Signals) -> Result<u8, Failure> {
    let vm = &running.vm;
    let outcome = signals.listen(|signals| {
        let mut shutdown = Shutdown::new(signals, stop_timeout);
        shutdown.wait_for_end(vm)?;
        shutdown.flush_vsock(vm)?;
        io::Result::Ok((shutdown.signal(), shutdown.has_second_signal))
    });
    let (signal, has_second_signal) = outcome.context("wait for the VM")?;

    let end = vm.wait();
    let undelivered = vm.flush_vsock(Duration::ZERO);
    let status = match (&end, signal) {
        (End::PowerOff | End::Reboot, _) => 0,
        (End::Stopped, _) if running.is_saved() => 0,
        (End::Stopped, Some(signal)) => {
            let why = if has_second_signal { "" } else { "; --stop-timeout allows more time" };
            say!("{end} before the guest had shut down{why}");
            128 + signal
        }
        (End::Panic | End::TripleFault, _) => {
            say!("{end}");
            failure::GUEST_CRASHED
        }
        _ => {
            say!("{end}");
            failure::HOST_FAILED
        }
    };
    if undelivered > 0 {
        say!("{}", undelivered_message(undelivered));
        if status == 0 {
            return Ok(signal.map_or(failure::HOST_FAILED, |signal| 128 + signal));
        }
    }
    Ok(status)
}

pub fn undelivered_message(bytes: usize) -> String {
    format!("{bytes} bytes that the guest sent by vsock have not reached their reader")
}

impl<'a> Shutdown<'a> {
    pub fn new(signals: &'a Listener, stop_timeout: Duration) -> Self {
        Self { signals, stop_timeout, request: None, has_second_signal: false }
    }

    pub fn signal(&self) -> Option<u8> {
        self.request.map(|(signal, _)| signal)
    }

    /// Once the VM has ended, waits for the readers of its vsock data while there is time left.
    pub fn flush_vsock(&mut self, vm: &Vm) -> io::Result<()> {
        while vm.has_vsock_backlog() && !self.time_left().is_zero() {
            vm.flush_vsock(FLUSH_INTERVAL);
            self.wait(vm, Some(Duration::ZERO))?;
        }
        Ok(())
    }

    /// Waits until the VM has ended, or stops it when the time is up.
    fn wait_for_end(&mut self, vm: &Vm) -> io::Result<()> {
        self.wait(vm, None)?;
        while vm.try_wait().is_none() && !self.time_left().is_zero() {
            vm.press_power_button();
            self.wait(vm, Some(PRESS_INTERVAL.min(self.time_left())))?;
        }
        vm.stop();
        Ok(())
    }

    fn time_left(&self) -> Duration {
        match self.request {
            _ if self.has_second_signal => Duration::ZERO,
            Some((_, since)) => self.stop_timeout.saturating_sub(since.elapsed()),
            None => Duration::MAX,
        }
    }

    /// Waits for a signal, for the end of the VM, or for `timeout`.
    fn wait(&mut self, vm: &Vm, timeout: Option<Duration>) -> io::Result<()> {
        let [has_signal, _] = wait_readable([self.signals.as_fd(), vm.as_fd()], timeout)?;
        if has_signal {
            let signal = self.signals.next()?;
            self.has_second_signal = self.request.is_some();
            self.request.get_or_insert((signal, Instant::now()));
        }
        Ok(())
    }
}
