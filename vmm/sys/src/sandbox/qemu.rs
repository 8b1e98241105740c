//! The sandbox of the emulated host's QEMU.

use std::io;
use std::path::PathBuf;

use super::calls::Calls;
use super::drop_privileges;
use super::files::{Access, Files};
use super::filter::Filter;
use super::policy::qemu::{RUNNING, STARTING};

/// Confines QEMU in two steps: one before it is run, and one that it takes once it has started.
///
/// A forbidden call fails instead of ending QEMU, because its builds try many that they can do without.
#[derive(Debug)]
pub struct QemuSandbox {
    files: Files,
    filter_while_starting: Option<Filter>,
}

impl QemuSandbox {
    /// A sandbox in which no path can be used but `paths`, of which any may be missing.
    pub fn new(paths: &[(PathBuf, Access)], filters_calls: bool) -> io::Result<Self> {
        let mut filter_while_starting = None;
        if filters_calls {
            filter_while_starting = Some(Filter::refusing_all_but(&Calls::new(STARTING, false)));
        }
        Ok(Self { files: Files::allow(paths)?, filter_while_starting })
    }

    /// Whether this host's kernel has Landlock. Without it, only the second step keeps files closed.
    pub fn restricts_paths(&self) -> bool {
        self.files.is_enforced()
    }

    /// Takes the first step. This does not allocate, so the child may call it after the fork.
    pub fn enter(&self) -> io::Result<()> {
        drop_privileges()?;
        self.files.enforce()?;
        match &self.filter_while_starting {
            Some(filter) => filter.install(),
            None => Ok(()),
        }
    }

    /// The compiled filter of the second step, under which QEMU can open no file and run no program.
    pub fn filter_once_started(&self) -> Option<Vec<u8>> {
        self.filter_while_starting.as_ref()?;
        Some(Filter::refusing_all_but(&Calls::new(RUNNING, false)).to_bytes())
    }
}
