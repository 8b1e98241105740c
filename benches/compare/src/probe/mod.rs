//! Instruments that watch a VMM from outside, so that none has to report on itself.

mod boot;
mod cpu;
mod exits;
mod memory;
mod steal;

pub use boot::{BootTrace, MARK_LEAF};
pub use cpu::{CpuMeter, own_thread_time, own_time, times_scheduled};
pub use exits::KvmStatistics;
pub use memory::resident_outside_guest;
pub use steal::stolen_during;
