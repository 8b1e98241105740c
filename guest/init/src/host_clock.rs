//! Makes the guest's clock follow the host's.

use std::io;

use anyhow::{Context, Result};
use turnstile_init::clock::ClockSync;
use turnstile_init::ports::{CLOCK, CLOCK_HIGH, CLOCK_LOW};

use crate::background::{self, Place};
use crate::cmdline::Cmdline;
use crate::console::best_effort;
use crate::sys::{self, PortAccess};

/// Sets the clock now, and corrects it in the background from then on.
pub fn follow(cmdline: &Cmdline, place: Place) -> Result<()> {
    if !cmdline.is_turnstile() {
        return Ok(());
    }
    start(place).context(
        "cannot follow the host's clock, which takes CONFIG_X86_IOPL_IOPERM and CONFIG_TIMERFD",
    )
}

fn start(place: Place) -> Result<()> {
    let _access = PortAccess::open(CLOCK)?;
    let follower = ClockSync::start(read_host_clock)?;
    let run = move || {
        best_effort(follower.run().context("cannot follow the host's clock"));
    };
    background::spawn(place, c"turnstile-clock", run)
}

fn read_host_clock() -> io::Result<i64> {
    let low = sys::read_port_u32(CLOCK_LOW);
    let high = sys::read_port_u32(CLOCK_HIGH);
    Ok((u64::from(high) << 32 | u64::from(low)).cast_signed())
}
