//! The user's own seccomp filters, in the file that Firecracker's `seccompiler-bin` writes: a map
//! from a category of threads to a BPF program, encoded by the `bitcode` crate.

use std::collections::BTreeMap;
use std::{io, thread};

use rustix::thread::set_no_new_privs;

use super::calls::Calls;
use super::filter::Filter;
use super::policy::{Policy, Role};
use super::violation;

const CATEGORIES: [&str; 3] = ["vmm", "api", "vcpu"];

/// Linux takes 4,096 instructions in one filter. The rest is for what Turnstile joins to a program.
const MAX_INSTRUCTIONS: usize = 4000;

/// The limit on `vmm` and `vcpu` together, which share the launcher's filter with its built-in one.
const MAX_LAUNCHER_INSTRUCTIONS: usize = 3072;

/// Seccomp filters that take the place of the built-in ones. A category that has `None` is not filtered.
#[derive(Debug)]
pub struct CustomFilters {
    vmm: Option<Filter>,
    api: Option<Filter>,
    vcpu: Option<Filter>,
}

impl CustomFilters {
    /// The size of the largest file that [`Self::parse`] takes, which is also Firecracker's limit.
    pub const MAX_BYTES: usize = 100_000;

    /// Reads a compiled filter file. Linux checks each program, on a thread that lives only for that.
    pub fn parse(file: &[u8]) -> io::Result<Self> {
        if file.len() > Self::MAX_BYTES {
            return Err(invalid(format!("the file has over {} bytes", Self::MAX_BYTES)));
        }
        let listed: BTreeMap<String, Vec<u64>> = bitcode::deserialize(file).map_err(|_| {
            invalid("the file is not a set of filters that `seccompiler-bin` has compiled".into())
        })?;
        let mut programs = BTreeMap::new();
        for (name, program) in listed {
            let category = name.to_lowercase();
            if !CATEGORIES.contains(&category.as_str()) {
                let name = name.escape_debug();
                return Err(invalid(format!(
                    "the thread category `{name}` is none of `vmm`, `api` and `vcpu`"
                )));
            }
            if programs.insert(category, program).is_some() {
                return Err(invalid(format!("the thread category `{name}` is there twice")));
            }
        }
        let filter = |category| match programs.get(category) {
            Some(program) => check(category, program),
            None => Err(invalid(format!("the thread category `{category}` is missing"))),
        };
        let filters = Self { vmm: filter("vmm")?, api: filter("api")?, vcpu: filter("vcpu")? };
        if let (Some(vmm), Some(vcpu)) = (&filters.vmm, &filters.vcpu)
            && vmm.len() + vcpu.len() > MAX_LAUNCHER_INSTRUCTIONS
        {
            return Err(invalid(format!(
                "the programs for `vmm` and `vcpu` have over {MAX_LAUNCHER_INSTRUCTIONS} \
                 instructions together"
            )));
        }
        Ok(filters)
    }

    /// Puts this thread, and those that it starts, under the program for `api`.
    pub fn install_api(&self) -> io::Result<()> {
        set_no_new_privs(true)?;
        install_program(self.api.as_ref())
    }

    /// Puts this thread under the program for `role`. `policy` says what a launcher itself needs.
    pub(super) fn install(&self, role: Role, policy: &Policy) -> io::Result<()> {
        match role {
            Role::Vcpu => install_program(self.vcpu.as_ref()),
            Role::Launcher => self.install_for_launcher(policy),
            _ => install_program(self.vmm.as_ref()),
        }
    }

    /// Threads of both categories inherit the launcher's filter, so it passes all that either program
    /// passes. Any other call only fails, since a thread gets the strictest action of its filters, and
    /// that must be the one of its own program.
    fn install_for_launcher(&self, policy: &Policy) -> io::Result<()> {
        let (Some(vmm), Some(vcpu)) = (&self.vmm, &self.vcpu) else { return Ok(()) };
        let own = Filter::refusing_all_but(&policy.calls(Role::Launcher));
        vcpu.or_else(&vmm.or_else(&own)).install()
    }
}

/// Without the calls of the signal's handler, a trap would end the process with no word of its cause.
fn install_program(program: Option<&Filter>) -> io::Result<()> {
    let Some(program) = program else { return Ok(()) };
    violation::watch_this_thread();
    Filter::refusing_all_but(&Calls::new(&[violation::REPORT], false)).or_else(program).install()
}

/// Finds a program's faults now, and not when a VM starts its threads.
fn check(category: &str, program: &[u64]) -> io::Result<Option<Filter>> {
    if program.is_empty() {
        return Ok(None);
    }
    if program.len() > MAX_INSTRUCTIONS {
        return Err(invalid(format!(
            "the program for `{category}` has over {MAX_INSTRUCTIONS} instructions"
        )));
    }
    let filter = Filter::from_words(program);
    // Linux verifies all of this filter, but never runs more than its first instruction.
    let trial = Filter::allowing_all().or_else(&filter);
    let install = move || {
        set_no_new_privs(true)?;
        trial.install()
    };
    let outcome = thread::Builder::new().spawn(install)?.join();
    match outcome.map_err(|_| io::Error::other("the thread that checks a filter panicked"))? {
        Ok(()) => Ok(Some(filter)),
        Err(error) => Err(invalid(format!("Linux refuses the program for `{category}`: {error}"))),
    }
}

fn invalid(problem: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}
