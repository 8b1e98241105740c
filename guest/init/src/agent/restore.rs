//! Sets a restored guest apart from the others that came from its snapshot.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use turnstile_init::protocol::{Restored, Seed};

use crate::host_clock::HostClock;
use crate::network::Interfaces;
use crate::sys::check;

// From linux/random.h.
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// `struct rand_pool_info`.
#[repr(C)]
struct Entropy {
    bits: libc::c_int,
    len: libc::c_int,
    bytes: Seed,
}

/// What a snapshot holds that must not stay as it is.
pub struct Identity {
    /// Opened beforehand, so that it does not matter what commands do to `/dev`.
    random: File,
    clock: Option<HostClock>,
    interfaces: Interfaces,
}

impl Identity {
    pub fn new(clock: Option<HostClock>, interfaces: Interfaces) -> Result<Self> {
        let random = File::open("/dev/urandom").context("cannot open /dev/urandom")?;
        Ok(Self { random, clock, interfaces })
    }

    pub fn renew(&mut self, restored: &Restored) -> Result<()> {
        self.reseed(restored.seed).context("cannot reseed the guest's random numbers")?;
        if let Some(clock) = &self.clock {
            clock.catch_up().context("cannot set the guest's clock")?;
        }
        self.interfaces.change_to(&restored.interfaces).context("--net")
    }

    /// VMGenID does this too, but not every kernel has it, and a command could overtake it.
    fn reseed(&self, seed: Seed) -> io::Result<()> {
        let len = seed.len().try_into().map_err(io::Error::other)?;
        let entropy = Entropy { bits: 8 * len, len, bytes: seed };
        // SAFETY: the first call reads the struct, with as many bytes as it names. The second takes
        // no argument.
        unsafe {
            check(libc::ioctl(self.random.as_raw_fd(), RNDADDENTROPY, &raw const entropy))?;
            // The generator would otherwise keep its key for up to a minute.
            check(libc::ioctl(self.random.as_raw_fd(), RNDRESEEDCRNG))?;
        }
        Ok(())
    }
}
