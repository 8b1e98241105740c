//! Works out which memory a guest's instruction accesses.

use iced_x86::{
    Decoder, DecoderError, DecoderOptions, Instruction, InstructionInfoFactory, OpAccess, Register,
};
use kvm_bindings::{kvm_regs, kvm_sregs};
use turnstile_devices::fault::Intent;

use super::layout::PAGE_SIZE;
use super::vectors::Vectors;

/// The most bytes that an instruction has.
pub(super) const MAX_LEN: u64 = 15;

const RFLAGS_DIRECTION: u64 = 1 << 10;

/// The registers of a vCPU that is in long mode.
#[derive(Default)]
pub(super) struct Registers {
    pub(super) general: kvm_regs,
    pub(super) special: kvm_sregs,
    pub(super) vectors: Vectors,
}

/// An access to between one byte and one page, at a linear address.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Access {
    pub(super) address: u64,
    pub(super) len: u64,
    pub(super) intent: Intent,
}

impl Registers {
    pub(super) fn instruction_address(&self) -> u64 {
        self.general.rip.wrapping_add(self.value(Register::CS).unwrap_or(0))
    }

    fn is_64_bit(&self) -> bool {
        self.special.cs.l != 0
    }

    /// The value of a general register, or the base of a segment.
    fn value(&self, register: Register) -> Option<u64> {
        let Self { general: r, special, .. } = self;
        if register.is_gpr() {
            let by_number = [
                r.rax, r.rcx, r.rdx, r.rbx, r.rsp, r.rbp, r.rsi, r.rdi, r.r8, r.r9, r.r10, r.r11,
                r.r12, r.r13, r.r14, r.r15,
            ];
            let whole = by_number.get(register.full_register().number())?;
            return Some(whole & u64::MAX >> (64 - 8 * register.size()));
        }
        match register {
            Register::FS => Some(special.fs.base),
            Register::GS => Some(special.gs.base),
            Register::CS | Register::DS | Register::ES | Register::SS if self.is_64_bit() => {
                Some(0)
            }
            Register::CS => Some(special.cs.base),
            Register::DS => Some(special.ds.base),
            Register::ES => Some(special.es.base),
            Register::SS => Some(special.ss.base),
            _ => None,
        }
    }
}

/// The accesses of the instruction at the start of `code`, in which the bytes that could not be
/// fetched are missing.
pub(super) fn accesses(code: &[u8], registers: &Registers) -> Vec<Access> {
    let bitness = if registers.is_64_bit() { 64 } else { 32 };
    let mut decoder = Decoder::with_ip(bitness, code, registers.general.rip, DecoderOptions::NONE);
    let instruction = decoder.decode();
    if decoder.last_error() == DecoderError::NoMoreBytes {
        let address = registers.instruction_address().wrapping_add(code.len() as u64);
        return vec![Access { address, len: 1, intent: Intent::Read }];
    }
    let mut accesses = Vec::new();
    for operand in InstructionInfoFactory::new().info(&instruction).used_memory() {
        let intent = match operand.access() {
            OpAccess::None | OpAccess::NoMemAccess => continue,
            OpAccess::Read | OpAccess::CondRead => Intent::Read,
            _ => Intent::Write,
        };
        let len = string_len(&instruction, registers)
            .unwrap_or(operand.memory_size().size().max(1) as u64);
        if len == 0 {
            continue;
        }
        // A gather or a scatter has an address for each element of a vector.
        let elements = operand.index().size().checked_div(operand.vsib_size() as usize);
        for element in 0..elements.unwrap_or(1) {
            let address = operand.virtual_address(element, |register, index, size| {
                if register.is_vector_register() {
                    registers.vectors.element(register.number(), index, size)
                } else {
                    registers.value(register)
                }
            });
            if let Some(address) = address {
                accesses.push(Access { address, len: len.min(PAGE_SIZE), intent });
            }
        }
    }
    accesses
}

/// How many bytes a repeated string instruction is sure to access from where it stands. The
/// processor may move them in blocks, and so fault ahead of what its registers show.
fn string_len(instruction: &Instruction, registers: &Registers) -> Option<u64> {
    let is_repeated = instruction.has_rep_prefix() || instruction.has_repne_prefix();
    if !instruction.is_string_instruction() || !is_repeated {
        return None;
    }
    let counter = if registers.is_64_bit() { Register::RCX } else { Register::ECX };
    let mut count = registers.value(counter)?;
    let may_stop_early = instruction.rflags_written() != 0;
    if may_stop_early || registers.general.rflags & RFLAGS_DIRECTION != 0 {
        count = count.min(1);
    }
    Some(count.saturating_mul(instruction.memory_size().size() as u64))
}

#[cfg(test)]
mod tests {
    use super::*;
    use Intent::{Read, Write};

    fn accesses_of(code: &[u8], rcx: u64) -> Vec<(u64, u64, Intent)> {
        let general = kvm_regs { rip: 0x100, rsi: 0x5000, rdi: 0x9000, rcx, ..Default::default() };
        let mut registers = Registers { general, ..Registers::default() };
        registers.special.cs.l = 1;
        registers.special.fs.base = 0x70_0000;
        accesses(code, &registers).iter().map(|it| (it.address, it.len, it.intent)).collect()
    }

    #[test]
    fn operands_are_found_however_they_are_addressed() {
        // vmovdqu ymm0, [rsi + rcx * 4 + 0x20]
        assert_eq!(accesses_of(b"\xc5\xfe\x6f\x44\x8e\x20", 2), [(0x5028, 32, Read)]);
        // add fs:[rdi], eax
        assert_eq!(accesses_of(b"\x64\x01\x07", 0), [(0x70_9000, 4, Write)]);
        // mov al, [rip + 0x10]
        assert_eq!(accesses_of(b"\x8a\x05\x10\0\0\0", 0), [(0x116, 1, Read)]);
    }

    #[test]
    fn a_string_instruction_reaches_as_far_as_it_is_sure_to() {
        const REP_MOVSQ: &[u8] = b"\xf3\x48\xa5";
        assert_eq!(accesses_of(REP_MOVSQ, 3), [(0x9000, 24, Write), (0x5000, 24, Read)]);
        assert_eq!(accesses_of(REP_MOVSQ, u64::MAX)[0], (0x9000, PAGE_SIZE, Write));
        assert_eq!(accesses_of(REP_MOVSQ, 0), []);
        // repne scasb
        assert_eq!(accesses_of(b"\xf2\xae", 100), [(0x9000, 1, Read)]);
    }

    #[test]
    fn a_gather_reads_at_each_index_of_its_vector() {
        let mut registers = Registers::default();
        registers.special.cs.l = 1;
        registers.general.rsi = 0x5000;
        // XMM1 starts at byte 176.
        let indices = [1_i32, -1, 0x400, 0].map(i32::to_le_bytes);
        registers.vectors = Vectors([&[0; 176], indices.as_flattened()].concat());
        // vpgatherdd xmm0, [rsi + xmm1 * 4], xmm2
        let found = accesses(b"\xc4\xe2\x69\x90\x04\x8e", &registers);
        let addresses: Vec<_> = found.iter().map(|access| access.address).collect();
        assert_eq!(addresses, [0x5004, 0x4ffc, 0x6000, 0x5000]);
    }

    #[test]
    fn what_cannot_fault_is_no_access() {
        // lea rax, [rsi]; prefetcht0 [rsi]; and an opcode that long mode does not have.
        for code in [&b"\x48\x8d\x06"[..], b"\x0f\x18\x0e", &[0x06; 15]] {
            assert_eq!(accesses_of(code, 1), []);
        }
    }

    #[test]
    fn an_instruction_that_is_cut_short_needs_its_next_byte() {
        assert_eq!(accesses_of(b"", 0), [(0x100, 1, Read)]);
        assert_eq!(accesses_of(b"\x48\x8b", 0), [(0x102, 1, Read)]);
    }
}
