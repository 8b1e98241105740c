//! Where the instructions go: samples of the emulated host's one CPU, by layer and by symbol.
//!
//! Sampling adds to the figures. Code that runs with interrupts off is charged to the place that
//! turns them on again, so KVM's entry and exit show as the guest. The guest boots with `nokaslr`,
//! and its symbols are named only if its kernel is the one that `scripts/fetch-kernel` gives.

mod sampler;
mod symbols;

use std::collections::HashMap;
use std::fs;

use anyhow::Result;
use itertools::Itertools;
use turnstile_harness::markdown::table;

use sampler::Mode;
pub use sampler::{Sample, Sampler};
use symbols::{KernelSymbols, ProcessSymbols};

const LISTED_SYMBOLS: usize = 80;
/// How much of each end of a long symbol is shown.
const KEPT_BYTES: usize = 55;
const UNKNOWN: &str = "?";

pub struct Profiler {
    kernel: KernelSymbols,
    /// The guest's symbols are known only if it has the host's kernel.
    guest_has_same_kernel: bool,
}

impl Profiler {
    pub fn new(guest_release: Option<&str>) -> Result<Self> {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
        let guest_has_same_kernel = guest_release == Some(release.trim());
        Ok(Self { kernel: KernelSymbols::read()?, guest_has_same_kernel })
    }

    /// The processes that were sampled must still be running.
    pub fn tables(&self, samples: &[Sample]) -> String {
        let mut processes = HashMap::new();
        let mut threads = HashMap::new();
        let mut by_layer = HashMap::new();
        let mut by_thread = HashMap::new();
        let mut by_symbol = HashMap::new();
        for (sample, count) in samples.iter().counts() {
            let (layer, symbol) = match sample.mode {
                Mode::GuestUser => ("Guest user space", UNKNOWN.into()),
                Mode::GuestKernel => ("Guest kernel", self.guest_symbol(sample.address).into()),
                Mode::Kernel => match self.kernel.find(sample.address) {
                    Some(name) if name.contains("[kvm") => ("KVM", name.into()),
                    name => ("Host kernel", name.unwrap_or(UNKNOWN).into()),
                },
                Mode::User => {
                    let symbols = processes
                        .entry(sample.pid)
                        .or_insert_with(|| ProcessSymbols::read(sample.pid));
                    ("Host user space", symbols.find(sample.address).unwrap_or(UNKNOWN.into()))
                }
            };
            let thread = threads.entry(sample.tid).or_insert_with(|| thread_name(sample.tid));
            *by_layer.entry(vec![layer.to_owned()]).or_default() += count;
            *by_thread.entry(vec![layer.to_owned(), thread.clone()]).or_default() += count;
            *by_symbol.entry(vec![layer.to_owned(), shorten(symbol)]).or_default() += count;
        }
        let shares = |headings: &[&str], counts: HashMap<Vec<String>, usize>| {
            let largest = counts.into_iter().sorted_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
            let rows = largest.take(LISTED_SYMBOLS).map(|(mut row, count)| {
                row.push(format!("{:.1}", 100.0 * count as f64 / samples.len() as f64));
                row
            });
            table(headings, headings.len() - 1, rows.collect())
        };
        format!(
            "{} samples.\n\n{}\n{}\n{}",
            samples.len(),
            shares(&["Layer", "%"], by_layer),
            shares(&["Layer", "Thread", "%"], by_thread),
            shares(&["Layer", "Symbol", "%"], by_symbol),
        )
    }

    fn guest_symbol(&self, address: u64) -> &str {
        if !self.guest_has_same_kernel {
            return UNKNOWN;
        }
        self.kernel.find_linked(address).unwrap_or("a module")
    }
}

/// Keeps both ends of a generic function's long name, which are its type and its method.
fn shorten(symbol: String) -> String {
    if symbol.len() <= 2 * KEPT_BYTES {
        return symbol;
    }
    let head = &symbol[..symbol.floor_char_boundary(KEPT_BYTES)];
    let tail = &symbol[symbol.ceil_char_boundary(symbol.len() - KEPT_BYTES)..];
    format!("{head}…{tail}")
}

fn thread_name(tid: u32) -> String {
    match fs::read_to_string(format!("/proc/{tid}/comm")) {
        Ok(name) => name.trim().into(),
        Err(_) if tid == 0 => "idle".into(),
        Err(_) => "ended".into(),
    }
}
