//! Encodes the few BPF instructions that the programs use (RFC 9669). All arithmetic has 64 bits.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

// The classes of instructions.
const LD: u8 = 0x00;
const LDX: u8 = 0x01;
const ST: u8 = 0x02;
const STX: u8 = 0x03;
const JMP: u8 = 0x05;
const ALU64: u8 = 0x07;

// The operations of `ALU64` and `JMP`, and the flag for a source that is a register.
const ADD: u8 = 0x00;
const MUL: u8 = 0x20;
const AND: u8 = 0x50;
const MOV: u8 = 0xb0;
const JEQ: u8 = 0x10;
const JGE: u8 = 0x30;
const JNE: u8 = 0x50;
const CALL: u8 = 0x80;
const EXIT: u8 = 0x90;
const JLT: u8 = 0xa0;
const X: u8 = 0x08;

// The modes and sizes of loads and stores.
const IMM: u8 = 0x00;
const MEM: u8 = 0x60;
const W: u8 = 0x00;
const H: u8 = 0x08;
const B: u8 = 0x10;
const DW: u8 = 0x18;

/// As the source of a 64-bit constant, this makes that the address of a map's value.
const PSEUDO_MAP_VALUE: u8 = 2;

/// The kernel's `struct bpf_insn`, on a little-endian machine.
#[repr(C)]
pub(super) struct Instruction {
    opcode: u8,
    /// The source in the upper half, and the destination in the lower.
    registers: u8,
    offset: i16,
    immediate: i32,
}

#[derive(Clone, Copy)]
pub(super) struct Register(pub(super) u8);

impl Register {
    /// The result of a call, and of the program.
    pub(super) const RESULT: Self = Self(0);
    /// The program's argument.
    pub(super) const ARGUMENT: Self = Self(1);
}

pub(super) enum Operand {
    Register(Register),
    Constant(i32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<i32> for Operand {
    fn from(constant: i32) -> Self {
        Self::Constant(constant)
    }
}

impl From<u16> for Operand {
    fn from(constant: u16) -> Self {
        Self::Constant(constant.into())
    }
}

/// A comparison of unsigned numbers.
#[derive(Clone, Copy)]
pub(super) enum Condition {
    Equal,
    NotEqual,
    Below,
    AtLeast,
}

#[derive(Default)]
pub(super) struct Assembler(Vec<Instruction>);

impl Assembler {
    pub(super) fn set(&mut self, to: Register, value: impl Into<Operand>) {
        self.operate(ALU64 | MOV, to, value.into());
    }

    pub(super) fn set_wide(&mut self, to: Register, value: u64) {
        let [a, b, c, d, e, f, g, h] = value.to_le_bytes();
        self.push(LD | IMM | DW, to, 0, 0, i32::from_le_bytes([a, b, c, d]));
        self.push(0, Register(0), 0, 0, i32::from_le_bytes([e, f, g, h]));
    }

    /// Sets a register to the address of the one value of `array`.
    pub(super) fn set_to_value_of(&mut self, to: Register, array: BorrowedFd) {
        self.push(LD | IMM | DW, to, PSEUDO_MAP_VALUE, 0, array.as_raw_fd());
        self.push(0, Register(0), 0, 0, 0);
    }

    pub(super) fn add(&mut self, to: Register, value: impl Into<Operand>) {
        self.operate(ALU64 | ADD, to, value.into());
    }

    pub(super) fn multiply(&mut self, to: Register, value: impl Into<Operand>) {
        self.operate(ALU64 | MUL, to, value.into());
    }

    pub(super) fn and(&mut self, to: Register, mask: impl Into<Operand>) {
        self.operate(ALU64 | AND, to, mask.into());
    }

    /// Loads the number that lies at `bytes` from the address in `base`.
    pub(super) fn load(&mut self, to: Register, base: Register, bytes: Range<usize>) {
        let size = match bytes.len() {
            1 => B,
            2 => H,
            4 => W,
            _ => DW,
        };
        self.push(LDX | MEM | size, to, base.0, bytes.start, 0);
    }

    pub(super) fn load_word(&mut self, to: Register, base: Register, offset: usize) {
        self.push(LDX | MEM | DW, to, base.0, offset, 0);
    }

    pub(super) fn store_word(&mut self, base: Register, offset: usize, value: impl Into<Operand>) {
        match value.into() {
            Operand::Register(source) => self.push(STX | MEM | DW, base, source.0, offset, 0),
            Operand::Constant(constant) => self.push(ST | MEM | DW, base, 0, offset, constant),
        }
    }

    /// Adds the instructions of `body`, to run only if the comparison holds.
    pub(super) fn when(
        &mut self,
        left: Register,
        condition: Condition,
        right: impl Into<Operand>,
        body: impl FnOnce(&mut Self),
    ) {
        let skip_if = match condition {
            Condition::Equal => JNE,
            Condition::NotEqual => JEQ,
            Condition::Below => JGE,
            Condition::AtLeast => JLT,
        };
        self.operate(JMP | skip_if, left, right.into());
        let start = self.0.len();
        body(self);
        self.0[start - 1].offset = to_offset(self.0.len() - start);
    }

    /// Calls a helper of the kernel's, which may overwrite the registers up to 5.
    pub(super) fn call(&mut self, helper: i32) {
        self.push(JMP | CALL, Register(0), 0, 0, helper);
    }

    pub(super) fn exit(&mut self, result: i32) {
        self.set(Register::RESULT, result);
        self.push(JMP | EXIT, Register(0), 0, 0, 0);
    }

    pub(super) fn finish(self) -> Vec<Instruction> {
        self.0
    }

    fn operate(&mut self, opcode: u8, to: Register, operand: Operand) {
        match operand {
            Operand::Register(source) => self.push(opcode | X, to, source.0, 0, 0),
            Operand::Constant(constant) => self.push(opcode, to, 0, 0, constant),
        }
    }

    fn push(&mut self, opcode: u8, to: Register, source: u8, offset: usize, immediate: i32) {
        let registers = source << 4 | to.0;
        self.0.push(Instruction { opcode, registers, offset: to_offset(offset), immediate });
    }
}

fn to_offset(offset: usize) -> i16 {
    offset.try_into().expect("records, counts and jumps are all far below 32 KiB")
}
