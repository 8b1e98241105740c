//! What the kernel has counted of the calling thread.

use std::mem::MaybeUninit;
use std::time::Duration;

/// The calling thread's totals since it started.
#[derive(Clone, Copy, Debug)]
pub struct ThreadUsage {
    /// The time that the thread has run.
    pub cpu_time: Duration,
    /// How often it has waited for something.
    pub sleeps: i64,
    /// How often it has lost its CPU to another thread.
    pub preemptions: i64,
    /// How often it has touched a page that had to be read.
    pub major_faults: i64,
}

impl ThreadUsage {
    /// Reads the totals, with one system call.
    pub fn now() -> Self {
        let mut usage = MaybeUninit::<libc::rusage>::zeroed();
        // SAFETY: the call fills `usage`, which is valid as zeroes too.
        let usage = unsafe {
            libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
            usage.assume_init()
        };
        let duration = |time: libc::timeval| {
            Duration::from_secs(time.tv_sec.unsigned_abs())
                + Duration::from_micros(time.tv_usec.unsigned_abs())
        };
        Self {
            cpu_time: duration(usage.ru_utime) + duration(usage.ru_stime),
            sleeps: usage.ru_nvcsw,
            preemptions: usage.ru_nivcsw,
            major_faults: usage.ru_majflt,
        }
    }
}
