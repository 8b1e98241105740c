//! The `sk_lookup` program that gives one listener every TCP connection to 127.0.0.1.

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

// Opcodes, from RFC 9669.
const ADD_IMMEDIATE: u8 = 0x07;
const JUMP_IF_EQUAL: u8 = 0x15;
const LOAD_WIDE_IMMEDIATE: u8 = 0x18;
const JUMP_UNLESS_EQUAL: u8 = 0x55;
const LOAD_WORD: u8 = 0x61;
const STORE_WORD_IMMEDIATE: u8 = 0x62;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
const MOVE_IMMEDIATE: u8 = 0xb7;
const MOVE: u8 = 0xbf;

// From linux/bpf.h.
const BPF_PSEUDO_MAP_FD: u8 = 1;
const BPF_FUNC_MAP_LOOKUP_ELEM: i32 = 1;
const BPF_FUNC_SK_RELEASE: i32 = 86;
const BPF_FUNC_SK_ASSIGN: i32 = 124;
const SK_PASS: i32 = 1;
// Offsets in `struct bpf_sk_lookup`. An IPv6 packet has 0 for `local_ip4`.
const PROTOCOL_OFFSET: i16 = 12;
const LOCAL_IP4_OFFSET: i16 = 40;

// Registers. Those from 1 to 5 are a call's arguments, and do not survive it.
const RESULT: u8 = 0;
const CONTEXT: u8 = 6;
const SOCKET: u8 = 7;
const FRAME: u8 = 10;

/// `struct bpf_insn`.
#[repr(C)]
pub(super) struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

/// A program that picks the first socket of `map`, and leaves other lookups to the kernel.
pub(super) fn steer_to(map: BorrowedFd<'_>) -> Vec<Instruction> {
    let localhost = i32::from_ne_bytes(Ipv4Addr::LOCALHOST.octets());
    let mut code = vec![
        instruction(MOVE, CONTEXT, 1, 0, 0),
        instruction(LOAD_WORD, 2, CONTEXT, PROTOCOL_OFFSET, 0),
        instruction(JUMP_UNLESS_EQUAL, 2, 0, 0, libc::IPPROTO_TCP),
        instruction(LOAD_WORD, 2, CONTEXT, LOCAL_IP4_OFFSET, 0),
        instruction(JUMP_UNLESS_EQUAL, 2, 0, 0, localhost),
        // socket = bpf_map_lookup_elem(map, &0)
        instruction(LOAD_WIDE_IMMEDIATE, 1, BPF_PSEUDO_MAP_FD, 0, map.as_raw_fd()),
        instruction(0, 0, 0, 0, 0),
        instruction(STORE_WORD_IMMEDIATE, FRAME, 0, -4, 0),
        instruction(MOVE, 2, FRAME, 0, 0),
        instruction(ADD_IMMEDIATE, 2, 0, 0, -4),
        instruction(CALL, 0, 0, 0, BPF_FUNC_MAP_LOOKUP_ELEM),
        instruction(JUMP_IF_EQUAL, RESULT, 0, 0, 0),
        instruction(MOVE, SOCKET, RESULT, 0, 0),
        // bpf_sk_assign(context, socket, 0)
        instruction(MOVE, 1, CONTEXT, 0, 0),
        instruction(MOVE, 2, SOCKET, 0, 0),
        instruction(MOVE_IMMEDIATE, 3, 0, 0, 0),
        instruction(CALL, 0, 0, 0, BPF_FUNC_SK_ASSIGN),
        // bpf_sk_release(socket)
        instruction(MOVE, 1, SOCKET, 0, 0),
        instruction(CALL, 0, 0, 0, BPF_FUNC_SK_RELEASE),
    ];
    // Each jump skips all the rest.
    for (instruction, following) in code.iter_mut().rev().zip(0..) {
        if matches!(instruction.opcode, JUMP_IF_EQUAL | JUMP_UNLESS_EQUAL) {
            instruction.offset = following;
        }
    }
    code.push(instruction(MOVE_IMMEDIATE, RESULT, 0, 0, SK_PASS));
    code.push(instruction(EXIT, 0, 0, 0, 0));
    code
}

fn instruction(opcode: u8, to: u8, from: u8, offset: i16, immediate: i32) -> Instruction {
    Instruction { opcode, registers: from << 4 | to, offset, immediate }
}
