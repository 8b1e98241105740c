//! Notices a vCPU that waits for a page which the host can never give it.
//!
//! A page of a DAX window or of pmem is lost when its file is truncated, or when the disk has no
//! room for a store to it. `KVM_RUN` fails for that only if the guest has interrupts off. Otherwise
//! KVM hands the fault to a worker, drops the worker's error, and has the guest try again, for ever
//! (`async_pf_execute` in Linux's virt/kvm/async_pf.c). It never says which page that is.
//!
//! Therefore a busy vCPU is interrupted now and then, and the host itself takes the faults of the
//! instruction that is next.

use rustix::io::Errno;
use turnstile_devices::GuestRam;
use turnstile_devices::fault::{self, Intent};
use vm_memory::{Bytes, GuestAddress};

use super::instruction::{self, Access, Registers};
use super::layout::PAGE_SIZE;
use super::paging;

/// Whether the next instruction of a vCPU with these registers needs a lost page.
pub(super) fn is_awaited(registers: Registers, memory: &GuestRam) -> bool {
    let check = Check { registers, memory };
    // Another vCPU may unmap a page, and reuse its place, between a translation and its fault.
    check.lost_page().is_some_and(|page| check.lost_page() == Some(page))
}

struct Check<'a> {
    registers: Registers,
    memory: &'a GuestRam,
}

impl Check<'_> {
    fn lost_page(&self) -> Option<GuestAddress> {
        let code = self.fetch();
        let accesses = instruction::accesses(&code, &self.registers);
        accesses.iter().find_map(|access| self.lost_page_of(access))
    }

    /// Returns the bytes at the instruction pointer, as far as they can be read.
    fn fetch(&self) -> Vec<u8> {
        let start = self.registers.instruction_address();
        let read = |offset| {
            let address = self.translate(start.wrapping_add(offset), Intent::Read)?;
            let Some(host) = self.memory.in_window(address, 1) else {
                return self.memory.read_obj(address).ok();
            };
            let mut byte = [0];
            if fault::copy_from(host, &mut byte) == 1 { Some(byte[0]) } else { None }
        };
        (0..instruction::MAX_LEN).map_while(read).collect()
    }

    /// No access is longer than a page, so its ends lie in all of its pages.
    fn lost_page_of(&self, access: &Access) -> Option<GuestAddress> {
        for address in [access.address, access.address.wrapping_add(access.len - 1)] {
            // What the guest's page tables forbid is the guest's own fault to handle.
            let page = self.translate(address - address % PAGE_SIZE, access.intent)?;
            let Some(host) = self.memory.in_window(page, 1) else { continue };
            // SAFETY: the page lies in a window, into which no reference leads.
            let outcome = unsafe { fault::populate(host, 1, access.intent) };
            if matches!(outcome, Err(Errno::FAULT | Errno::HWPOISON)) {
                return Some(page);
            }
        }
        None
    }

    fn translate(&self, address: u64, intent: Intent) -> Option<GuestAddress> {
        paging::translate(self.memory, &self.registers.special, address, intent)
    }
}
