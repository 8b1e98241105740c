//! Trace buffers with settings of their own (Linux's Documentation/trace/ftrace.rst).

use std::path::PathBuf;
use std::{fs, process};

use anyhow::{Context, Result};

use crate::undo::Undo;

pub const TRACEFS: &str = "/sys/kernel/tracing";

/// An instance disturbs no other user of ftrace. Dropping it waits until its files are closed.
pub struct Instance {
    pub dir: PathBuf,
    _removal: Undo,
}

impl Instance {
    pub fn create(purpose: &str) -> Result<Self> {
        let dir = format!("{TRACEFS}/instances/turnstile-{}-{purpose}", process::id());
        let _removal =
            Undo::with(&format!("while test -d {dir} && ! rmdir {dir}; do sleep 1; done"))?;
        fs::create_dir(&dir).context("cannot trace, which takes root and tracefs")?;
        Ok(Self { dir: dir.into(), _removal })
    }

    pub fn set(&self, file: &str, value: &str) -> Result<()> {
        fs::write(self.dir.join(file), value)
            .with_context(|| format!("cannot set {file} in tracefs"))
    }

    /// The sum over all processors of one line of `stats`, such as `entries` or `overrun`.
    pub fn count(&self, name: &str) -> Result<u64> {
        let mut total = 0;
        for cpu in fs::read_dir(self.dir.join("per_cpu"))? {
            let stats = fs::read_to_string(cpu?.path().join("stats"))?;
            let count = stats.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
            total += count.with_context(|| format!("the trace has no `{name}`"))?.parse::<u64>()?;
        }
        Ok(total)
    }
}
