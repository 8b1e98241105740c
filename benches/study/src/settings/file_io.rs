//! The settings of the study `file-io`, and the cells that follow from them.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use itertools::iproduct;
use serde::{Deserialize, Serialize};
use strum_macros::Display;

/// Less memory does not boot a distribution's kernel and hold fio.
pub const MIN_GUEST_MIB: u64 = 192;

/// A smaller file fits in a processor's cache, and in the memory that a guest touches as it boots.
pub const MIN_JUDGED_MIB: u64 = 128;

/// The names are fio's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Operation {
    Read,
    Write,
    Randread,
    Randwrite,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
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
    pub seconds: f64,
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
    /// The settings of the sizes below the paper's.
    pub fn small(file_mib: u64) -> Self {
        Self {
            operations: vec![Operation::Read, Operation::Write],
            block_kib: vec![64],
            modes: vec![Mode::Buffered],
            file_mib,
            seconds: 1.0,
            profile: Profile::None,
        }
    }

    /// How long fio runs.
    pub fn duration(&self) -> Duration {
        Duration::from_secs_f64(self.seconds)
    }

    pub fn guest_mib(&self, mode: Mode) -> u64 {
        match mode {
            Mode::SmallGuest => MIN_GUEST_MIB.max(self.file_mib / 4),
            _ => 2 * self.file_mib + 256,
        }
    }

    /// The memory for the guest, and for the host's cache of both copies of the file.
    pub fn host_mib(&self) -> u64 {
        self.guest_mib(Mode::Buffered) + 2 * self.file_mib
    }

    pub fn cells(&self) -> Vec<Cell> {
        let all = iproduct!(&self.modes, &self.operations, &self.block_kib);
        all.map(|(&mode, &operation, &block_kib)| Cell { mode, operation, block_kib }).collect()
    }

    pub fn buffered_cells(&self, operations: &[Operation]) -> Vec<Cell> {
        let mut cells = self.cells();
        cells.retain(|cell| cell.mode == Mode::Buffered && operations.contains(&cell.operation));
        cells
    }

    /// The paper's section 6 profiles sequential I/O, with the smallest and the largest blocks.
    pub fn profiled_cells(&self) -> Vec<Cell> {
        let ends = [self.block_kib.first(), self.block_kib.last()];
        let mut cells = self.buffered_cells(&[Operation::Read, Operation::Write]);
        cells.retain(|cell| ends.contains(&Some(&cell.block_kib)));
        cells
    }
}

/// The defaults are the paper's section 5.1, and two controls.
impl Default for Settings {
    fn default() -> Self {
        Self {
            operations: Operation::value_variants().into(),
            block_kib: vec![4, 16, 64, 256, 1024],
            modes: Mode::value_variants().into(),
            file_mib: 1024,
            seconds: 10.0,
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
        write!(formatter, "{} {} KiB", self.operation, self.block_kib)?;
        match self.mode {
            Mode::Buffered => Ok(()),
            mode => write!(formatter, ", {mode}"),
        }
    }
}
