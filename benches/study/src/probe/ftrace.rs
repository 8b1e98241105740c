//! The kernel's functions that a process and its descendants reach.
//!
//! Tracing every call would overflow any buffer, so a function is muted once it has been seen.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{panic, thread};

use anyhow::Result;
use turnstile_harness::tracefs::{Instance, TRACEFS};

use super::tracepoints::online_cpus;

/// The sum over all processors.
const BUFFER_KIB: usize = 256 << 10;
const PAGE: usize = 4096;
/// Muting patches the kernel's code, which is worth it only after so many calls.
const CALLS_BEFORE_MUTING: usize = 20_000;

/// The functions that can be traced.
pub struct Symbols {
    names: BTreeMap<u64, String>,
    /// The lines of `available_filter_functions` with that name. A name takes the kernel far longer
    /// to look up than such a number.
    numbers: BTreeMap<String, Vec<usize>>,
}

pub struct Tracer(Instance);

pub struct TracedFunctions {
    pub functions: BTreeSet<String>,
    /// Any of these may have been the only one of its function.
    pub lost_calls: u64,
}

impl Symbols {
    pub fn read() -> Result<Self> {
        let mut numbers = BTreeMap::<_, Vec<_>>::new();
        let traceable = fs::read_to_string(Path::new(TRACEFS).join("available_filter_functions"))?;
        for (line, number) in traceable.lines().zip(1..) {
            numbers.entry(line.split(' ').next().unwrap_or(line).into()).or_default().push(number);
        }
        let parse = |line: &str| {
            let (address, rest) = line.split_once(' ')?;
            let name = rest.strip_prefix(['t', 'T', 'w', 'W'])?.split_whitespace().next()?;
            let address = u64::from_str_radix(address, 16).ok()?;
            if numbers.contains_key(name) { Some((address, name.into())) } else { None }
        };
        let names = fs::read_to_string("/proc/kallsyms")?.lines().filter_map(parse).collect();
        Ok(Self { names, numbers })
    }

    fn name(&self, address: u64) -> Option<&String> {
        self.names.range(..=address).next_back().map(|(_, name)| name)
    }
}

impl Tracer {
    /// Traces `command`, from the moment that it is executed.
    pub fn attach(command: &mut Command) -> Result<Self> {
        let tracer = Self(Instance::create("functions")?);
        tracer.0.set("buffer_size_kb", &(BUFFER_KIB / online_cpus()?.len()).to_string())?;
        tracer.0.set("options/function-fork", "1")?;
        // An empty list would stand for every task. This is the last number that one could get.
        let limit: u32 = fs::read_to_string("/proc/sys/kernel/pid_max")?.trim().parse()?;
        tracer.0.set("set_ftrace_pid", &(limit - 1).to_string())?;
        tracer.0.set("current_tracer", "function")?;

        let mut tasks = tracer.append_to("set_ftrace_pid")?;
        let add_own_id = move || {
            let mut digits = [b' '; 12];
            write!(&mut digits[..], "{}", process::id())?;
            tasks.write_all(&digits)
        };
        // SAFETY: the closure neither allocates nor takes a lock.
        unsafe { command.pre_exec(add_own_id) };
        Ok(tracer)
    }

    /// Calls are recorded from the start, unless this turns that off.
    pub fn set_recording(&self, is_on: bool) -> Result<()> {
        self.0.set("tracing_on", if is_on { "1" } else { "0" })
    }

    /// Reads the trace while `work` runs the command.
    pub fn follow(
        &self,
        symbols: &Symbols,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<TracedFunctions> {
        let is_over = AtomicBool::new(false);
        let addresses = thread::scope(|scope| {
            let reader = scope.spawn(|| self.collect(symbols, &is_over));
            let outcome = work();
            is_over.store(true, Ordering::Release);
            outcome.and(reader.join().unwrap_or_else(|it| panic::resume_unwind(it)))
        })?;
        let functions = addresses.into_iter().filter_map(|it| symbols.name(it)).cloned().collect();
        Ok(TracedFunctions { functions, lost_calls: self.0.count("overrun")? })
    }

    fn collect(&self, symbols: &Symbols, is_over: &AtomicBool) -> Result<BTreeSet<u64>> {
        let open = |cpu| {
            let path = self.0.dir.join(format!("per_cpu/cpu{cpu}/trace_pipe_raw"));
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
        };
        let mut buffers: Vec<_> =
            online_cpus()?.into_iter().map(open).collect::<io::Result<_>>()?;
        let mut seen = BTreeSet::new();
        let mut unmuted = Vec::new();
        let mut calls = 0;
        loop {
            let was_over = is_over.load(Ordering::Acquire);
            let before = calls;
            for buffer in &mut buffers {
                let mut page = [0; PAGE];
                match buffer.read(&mut page) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    read => {
                        let addresses = addresses_in(&page[..read?]);
                        calls += addresses.len();
                        unmuted.extend(addresses.into_iter().filter(|it| seen.insert(*it)));
                    }
                }
            }
            match (calls == before, was_over) {
                (true, true) => return Ok(seen),
                (true, false) => thread::sleep(Duration::from_millis(20)),
                (false, false) if calls >= CALLS_BEFORE_MUTING && !unmuted.is_empty() => {
                    self.mute(symbols, unmuted.drain(..))?;
                    calls = 0;
                }
                (false, _) => {}
            }
        }
    }

    fn mute(&self, symbols: &Symbols, addresses: impl Iterator<Item = u64>) -> Result<()> {
        let numbers = addresses.filter_map(|it| symbols.numbers.get(symbols.name(it)?)).flatten();
        let mut muted = self.append_to("set_ftrace_notrace")?;
        for number in numbers {
            // A function that is refused only goes on being traced.
            let _ = muted.write_all(format!("{number}\n").as_bytes());
        }
        Ok(())
    }

    fn append_to(&self, name: &str) -> io::Result<File> {
        File::options().append(true).open(self.0.dir.join(name))
    }
}

/// The functions in one page of the ring buffer, as `events/header_page` and `header_event` have it.
fn addresses_in(page: &[u8]) -> Vec<u64> {
    let word = |at: usize| Some(u32::from_le_bytes(*page.get(at..)?.first_chunk()?) as usize);
    let mut at = 16;
    let mut addresses = Vec::new();
    // The high bits of the length say that calls were lost.
    let end = at + word(8).unwrap_or(0) % (1 << 27);
    while at < end
        && let Some(header) = word(at)
    {
        at += match header % 32 {
            words @ 1..=28 => {
                // After the header and the fields that all events have.
                let address = page.get(at + 12..).and_then(<[u8]>::first_chunk);
                addresses.extend(address.copied().map(u64::from_le_bytes));
                4 + 4 * words
            }
            30 | 31 => 8,
            _ => 4 + word(at + 4).unwrap_or(PAGE),
        };
    }
    addresses
}

#[cfg(test)]
mod tests {
    #[test]
    fn calls_are_found_among_time_stamps_and_padding() {
        let call = |address| [6 | 99 << 5, 1, 77, address, 0, 5, 0];
        let events = [&call(0x10)[..], &[30, 9], &[29 | 1 << 5, 8, 0], &call(0x20)].concat();
        let length = 4 * u32::try_from(events.len()).unwrap();
        let page = [&[0, 0, length | 1 << 31, 0], &events[..], &call(0x30)].concat();
        let bytes: Vec<_> = page.into_iter().flat_map(u32::to_le_bytes).collect();
        assert_eq!(super::addresses_in(&bytes), [0x10, 0x20]);
    }
}
