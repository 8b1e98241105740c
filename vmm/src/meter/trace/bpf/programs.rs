//! The two programs. Each is written for one VM, whose threads and regions are constants in it.

use std::mem::offset_of;
use std::os::fd::BorrowedFd;

use rustix::thread::Pid;

use super::assembler::Condition::{AtLeast, Below, Equal, NotEqual};
use super::assembler::{Assembler, Instruction, Register};
use super::counts::VcpuCounts;
use crate::arch::exit_reasons::{self, Numbering};
use crate::meter::regions::RegionMap;
use crate::meter::trace::tracefs::Tracepoints;

/// The tracepoint's record. A call leaves this register alone.
const RECORD: Register = Register(6);
/// The address of the vCPU's [`VcpuCounts`].
const COUNTS: Register = Register(7);
const SCRATCH: Register = Register(8);

const WORD: u16 = 8;
const AWAITS_ADDRESS: usize = offset_of!(VcpuCounts, awaits_address);

/// The helper that returns the process's ID in the upper half, and the thread's in the lower.
const GET_CURRENT_PID_TGID: i32 = 14;

/// A program that returned 0 would hide the event from all of the host's perf events.
const KEEP_EVENT: i32 = 1;

pub(super) struct Programs<'a> {
    /// The thread of each vCPU.
    pub(super) threads: &'a [Pid],
    pub(super) points: &'a Tracepoints,
    pub(super) regions: &'a RegionMap,
    /// The map whose one value is a [`VcpuCounts`] for each vCPU.
    pub(super) array: BorrowedFd<'a>,
}

impl Programs<'_> {
    /// The program for `kvm_exit`, which counts the exit under its index in the [`Numbering`].
    pub(super) fn on_exit(&self) -> Vec<Instruction> {
        const INDEX: Register = Register(1);
        let numbering = self.points.numbering;
        let variant = &numbering.variant;
        let mut code = self.find_vcpu();

        code.load(INDEX, RECORD, self.points.reason[exit_reasons::REASON].bytes());
        code.and(INDEX, Numbering::MASK);
        code.when(INDEX, AtLeast, Numbering::LAST, |code| code.set(INDEX, Numbering::LAST));
        code.when(INDEX, Equal, variant.number, |code| {
            code.load(SCRATCH, RECORD, self.points.reason[variant.field].bytes());
            code.and(SCRATCH, variant.mask);
            code.when(SCRATCH, Equal, variant.value, |code| code.set(INDEX, Numbering::VARIANT));
        });

        code.load_word(SCRATCH, COUNTS, AWAITS_ADDRESS);
        code.when(SCRATCH, NotEqual, 0, |code| {
            increment(code, offset_of!(VcpuCounts, lost_addresses));
            code.store_word(COUNTS, AWAITS_ADDRESS, 0);
        });
        code.when(INDEX, Equal, numbering.violation, |code| {
            code.store_word(COUNTS, AWAITS_ADDRESS, 1);
        });

        code.multiply(INDEX, WORD);
        code.add(COUNTS, INDEX);
        increment(&mut code, offset_of!(VcpuCounts, exits));
        code.exit(KEEP_EVENT);
        code.finish()
    }

    /// The program for `kvm_page_fault`, which counts an EPT violation under its region.
    pub(super) fn on_page_fault(&self) -> Vec<Instruction> {
        const ADDRESS: Register = Register(1);
        let count_under = |code: &mut Assembler, region| {
            let index = RegionMap::index(region);
            increment(code, offset_of!(VcpuCounts, violations) + index * usize::from(WORD));
            code.exit(KEEP_EVENT);
        };
        let mut code = self.find_vcpu();

        // The tracepoint also fires for AMD's misconfigurations, and for the faults of shadow paging.
        code.load_word(SCRATCH, COUNTS, AWAITS_ADDRESS);
        code.when(SCRATCH, Equal, 0, |code| code.exit(KEEP_EVENT));
        code.store_word(COUNTS, AWAITS_ADDRESS, 0);

        code.load(ADDRESS, RECORD, self.points.address.bytes());
        for (range, region) in self.regions.iter() {
            code.set_wide(SCRATCH, range.start);
            code.when(ADDRESS, AtLeast, SCRATCH, |code| {
                code.set_wide(SCRATCH, range.end);
                code.when(ADDRESS, Below, SCRATCH, |code| count_under(code, region));
            });
        }
        count_under(&mut code, RegionMap::MMIO);
        code.finish()
    }

    /// Starts a program: sets [`RECORD`] and [`COUNTS`], or returns on a thread of another VM.
    fn find_vcpu(&self) -> Assembler {
        const THREAD: Register = Register::RESULT;
        const OFFSET: Register = SCRATCH;
        const NOT_FOUND: i32 = -1;
        let ids = || self.threads.iter().map(|thread| thread.as_raw_nonzero().get());
        let mut code = Assembler::default();

        code.set(RECORD, Register::ARGUMENT);
        code.call(GET_CURRENT_PID_TGID);
        code.and(THREAD, i32::MAX);
        // A VM's threads have nearly consecutive IDs, so other VMs seldom pay for the search below.
        code.when(THREAD, Below, ids().min().unwrap_or(0), |code| code.exit(KEEP_EVENT));
        code.when(THREAD, AtLeast, ids().max().unwrap_or(0) + 1, |code| code.exit(KEEP_EVENT));

        code.set(OFFSET, NOT_FOUND);
        for (offset, id) in (0_i32..).step_by(size_of::<VcpuCounts>()).zip(ids()) {
            code.when(THREAD, Equal, id, |code| code.set(OFFSET, offset));
        }
        code.when(OFFSET, Equal, NOT_FOUND, |code| code.exit(KEEP_EVENT));
        code.set_to_value_of(COUNTS, self.array);
        code.add(COUNTS, OFFSET);
        code
    }
}

/// Adds 1 to the word at `offset` from [`COUNTS`]. It has one writer, so this need not be atomic.
fn increment(code: &mut Assembler, offset: usize) {
    code.load_word(SCRATCH, COUNTS, offset);
    code.add(SCRATCH, 1);
    code.store_word(COUNTS, offset, SCRATCH);
}
