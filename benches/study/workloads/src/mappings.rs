//! The latency of `malloc` and `mmap`, after Fu, Dong and Hwang.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::time::{Duration, Instant};
use std::{env, mem};

use crate::Result;
use crate::output::{self, nanoseconds_since, percentile};
use crate::sys::{self, Block, Mapping, PAGE, Source};

#[derive(Clone, Copy)]
pub struct Method {
    trials: usize,
    /// The warm-up of each trial.
    warm_up: Duration,
    calls: usize,
}

impl Method {
    pub fn new(trials: usize, warm_ms: usize, calls: usize) -> Self {
        Self { trials, warm_up: Duration::from_millis(warm_ms as u64), calls }
    }

    /// Nanoseconds a call, in the median trial. Nothing is freed while the clock runs, and one trial
    /// in six only warms up.
    fn time<T>(self, make: impl Fn() -> io::Result<T>) -> Result<f64> {
        let mut times = Vec::new();
        let mut made = Vec::with_capacity(self.calls);
        for _ in 0..self.trials {
            let start = Instant::now();
            while start.elapsed() < self.warm_up {
                make()?;
            }
            sys::reset_heap();
            let start = Instant::now();
            for _ in 0..self.calls {
                made.push(make()?);
            }
            times.push(nanoseconds_since(start) / self.calls as f64);
            made.clear();
        }
        percentile(&mut times[self.trials.div_ceil(6).min(self.trials)..], 50)
    }
}

pub fn by_size(method: Method, touched_mib: usize) -> Result {
    let file = File::open(env::current_exe()?)?;
    for kib in (0..=10).map(|power| 1 << power) {
        let len = kib << 10;
        for (name, source) in [
            ("anonymous", Source::Anonymous),
            ("private", Source::Private(&file)),
            ("shared", Source::Shared(&file)),
        ] {
            let time = method.time(|| Mapping::new(source, len))?;
            output::point(format_args!("mmap {name}, ns"), kib, time);
        }
        if len >= PAGE {
            output::point("malloc, ns", kib, method.time(|| Block::new(len, false))?);
            let within_memory =
                Method { calls: method.calls.min((touched_mib << 20) / len), ..method };
            output::point("malloc touched, ns", kib, within_memory.time(|| Block::new(len, true))?);
        }
    }
    Ok(())
}

/// Times `mmap` with each of `counts` mappings in place.
pub fn by_count(method: Method, counts: &[usize]) -> Result {
    let file = File::open(env::current_exe()?)?;
    for (name, source) in [("anonymous", Source::Anonymous), ("private", Source::Private(&file))] {
        let mut made = 0;
        for &count in counts {
            for _ in mem::replace(&mut made, count)..count {
                // The process's end frees them sooner than a call for each would.
                mem::forget(Mapping::new(source, PAGE)?);
            }
            let time = method.time(|| Mapping::new(source, PAGE))?;
            output::point(format_args!("mmap {name}, ns"), count, time);
        }
        let listed = BufReader::new(File::open("/proc/self/maps")?).split(b'\n').count();
        output::figure(format_args!("mappings after the {name} ones"), listed as f64);
        if matches!(source, Source::Private(_)) && listed < made {
            return Err(format!("{made} mappings of a file have merged into {listed}").into());
        }
    }
    Ok(())
}
