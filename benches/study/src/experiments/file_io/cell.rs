//! This study's own settings, and the cells that follow from them.

use std::fmt;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::settings::{Size, check_range, name};

/// Less does not boot a distribution's kernel and hold fio.
const SMALLEST_GUEST_MIB: u64 = 192;
const LARGEST_FILE_MIB: u64 = 1 << 20;

/// By fio's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    Read,
    Write,
    Randread,
    Randwrite,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// The paper's: through the page cache, with memory well over the file's size
    Buffered,
    /// With O_DIRECT
    Direct,
    /// Buffered, in a guest that is smaller than the file
    SmallGuest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Profile {
    None,
    Host,
    /// Inside Turnstile's guests too
    Both,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub operations: Vec<Operation>,
    pub block_kib: Vec<u32>,
    pub modes: Vec<Mode>,
    pub file_mib: u64,
    pub seconds: u32,
    pub profile: Profile,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    pub mode: Mode,
    pub operation: Operation,
    pub block_kib: u32,
}

/// Where perf looks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Host,
    Guest,
}

impl Settings {
    pub fn of(size: Size) -> Self {
        let small = |file_mib| Self {
            operations: vec![Operation::Read, Operation::Write],
            block_kib: vec![64],
            modes: vec![Mode::Buffered],
            file_mib,
            seconds: 1,
            profile: Profile::None,
        };
        size.of(small(4), small(32), Self::default())
    }

    pub fn check(&self) -> Result<()> {
        check_range("file-mib", self.file_mib, LARGEST_FILE_MIB)?;
        check_range("seconds", self.seconds.into(), 3600)?;
        for &kib in &self.block_kib {
            check_range("block-kib", kib.into(), self.file_mib << 10)?;
        }
        ensure!(
            !self.modes.contains(&Mode::SmallGuest) || self.file_mib > SMALLEST_GUEST_MIB,
            "--modes: small-guest needs a --file-mib over {SMALLEST_GUEST_MIB}, the least that a \
             guest has"
        );
        Ok(())
    }

    pub fn guest_mib(&self, mode: Mode) -> u64 {
        match mode {
            Mode::SmallGuest => SMALLEST_GUEST_MIB.max(self.file_mib / 4),
            _ => 2 * self.file_mib + 256,
        }
    }

    /// The guest, and the host's cache of both copies of the file.
    pub fn host_mib(&self) -> u64 {
        self.guest_mib(Mode::Buffered) + 2 * self.file_mib
    }

    pub fn cells(&self) -> Vec<Cell> {
        let mut cells = Vec::new();
        for &mode in &self.modes {
            for &operation in &self.operations {
                let cell = |&block_kib| Cell { mode, operation, block_kib };
                cells.extend(self.block_kib.iter().map(cell));
            }
        }
        cells
    }

    pub fn buffered_cells(&self, operations: &[Operation]) -> Vec<Cell> {
        let mut cells = self.cells();
        cells.retain(|cell| cell.mode == Mode::Buffered && operations.contains(&cell.operation));
        cells
    }

    /// As in the paper's section 6: sequential, with the smallest and the largest blocks.
    pub fn profiled_cells(&self) -> Vec<Cell> {
        let ends = [self.block_kib.first(), self.block_kib.last()];
        let mut cells = self.buffered_cells(&[Operation::Read, Operation::Write]);
        cells.retain(|cell| ends.contains(&Some(&cell.block_kib)));
        cells
    }
}

/// Section 5.1, and two controls.
impl Default for Settings {
    fn default() -> Self {
        Self {
            operations: Operation::value_variants().into(),
            block_kib: vec![4, 16, 64, 256, 1024],
            modes: Mode::value_variants().into(),
            file_mib: 1024,
            seconds: 10,
            profile: Profile::Both,
        }
    }
}

impl Cell {
    /// The name of its case with perf, which slows what it watches and so has trials of its own.
    pub fn profile(self, side: Side) -> String {
        format!("{self}, {}-profile", if side == Side::Host { "host" } else { "guest" })
    }
}

/// The name of its case.
impl fmt::Display for Cell {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {} KiB", name(&self.operation), self.block_kib)?;
        match self.mode {
            Mode::Buffered => Ok(()),
            mode => write!(formatter, ", {}", name(&mode)),
        }
    }
}
