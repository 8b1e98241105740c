//! A file's mtime as the guest sees it.
//!
//! Two writes in one tick of the host's clock leave the same mtime. A guest that has read the file
//! between them would keep its data. So when it takes a lock, it is shown a time one nanosecond later.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::StatxTimestamp;

use crate::state::Mtime;

const NANOSECONDS_PER_SECOND: u32 = 1_000_000_000;

/// Twice the longest tick of the clock with which Linux stamps files.
const TIMESTAMP_TICK: Duration = Duration::from_millis(20);

/// Twice the tick of a file system that keeps no fractions of a second, such as FAT.
const COARSE_TIMESTAMP_TICK: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(super) struct ShownMtime {
    on_host: (i64, u32),
    added_ns: u32,
    /// Whether the mtime was shown so early that a later write may have left it unchanged.
    is_racy: bool,
}

impl ShownMtime {
    /// Returns the nanoseconds to show for `mtime`.
    pub fn show(&mut self, mtime: &StatxTimestamp, now: SystemTime) -> u32 {
        let on_host = (mtime.tv_sec, mtime.tv_nsec);
        if on_host != self.on_host {
            *self = Self { on_host, ..Self::default() };
        }
        self.is_racy |= is_current_tick(mtime, now);
        mtime.tv_nsec.wrapping_add(self.added_ns) % NANOSECONDS_PER_SECOND
    }

    pub fn expire(&mut self) {
        if self.is_racy {
            self.is_racy = false;
            self.added_ns = self.added_ns.wrapping_add(1);
        }
    }
}

impl From<&ShownMtime> for Mtime {
    fn from(&ShownMtime { on_host, added_ns, is_racy }: &ShownMtime) -> Self {
        Self { on_host, added_ns, is_racy }
    }
}

impl From<Mtime> for ShownMtime {
    fn from(Mtime { on_host, added_ns, is_racy }: Mtime) -> Self {
        Self { on_host, added_ns, is_racy }
    }
}

fn is_current_tick(mtime: &StatxTimestamp, now: SystemTime) -> bool {
    let Ok(now) = now.duration_since(UNIX_EPOCH) else { return true };
    let Ok(seconds) = u64::try_from(mtime.tv_sec) else { return false };
    let tick = if mtime.tv_nsec == 0 { COARSE_TIMESTAMP_TICK } else { TIMESTAMP_TICK };
    now.abs_diff(Duration::new(seconds, mtime.tv_nsec)) < tick
}
