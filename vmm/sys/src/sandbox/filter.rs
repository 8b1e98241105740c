//! Compiles a list of calls into a seccomp filter.
//!
//! The `seccompiler` crate is not used, because of what it would add to a VM's start. Linux runs
//! each new filter on every call's number, to fill a cache. On the long row of tests that
//! `seccompiler` makes, that takes most of a millisecond for each thread. This makes a search tree.

use std::collections::BTreeMap;
use std::io;

use libc::{
    SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS,
    SECCOMP_RET_LOG, SECCOMP_RET_TRACE, SECCOMP_RET_TRAP, sock_filter,
};
use syscalls::Sysno;

use super::calls::{Calls, Condition};
use super::policy::Role;

/// Libraries try these calls and can do without them, so where they are not allowed they only fail.
const REFUSED: [(Sysno, libc::c_int); 11] = [
    // malloc looks for tunables, and a backtrace for symbols.
    (Sysno::openat, libc::EACCES),
    (Sysno::readlink, libc::EACCES),
    (Sysno::getcwd, libc::EACCES),
    (Sysno::statx, libc::EACCES),
    (Sysno::newfstatat, libc::EACCES),
    // A debug build checks each descriptor that it closes.
    (Sysno::fcntl, libc::EACCES),
    (Sysno::mremap, libc::ENOSYS),
    (Sysno::sched_getaffinity, libc::ENOSYS),
    (Sysno::set_robust_list, libc::ENOSYS),
    // The flags of this call are behind a pointer, which a filter cannot follow.
    (Sysno::clone3, libc::ENOSYS),
    // A new ring would have no restrictions. Threads then do its work.
    (Sysno::io_uring_setup, libc::ENOSYS),
];

// From linux/bpf_common.h. Each takes a constant.
const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP: u16 = 0x05;
const JUMP_IF_EQUAL: u16 = 0x15;
const JUMP_IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;

/// Returns an action that the program has computed.
const RETURN_ACCUMULATOR: u16 = 0x16;

// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

/// A leaf of the tree tests up to this many calls in a row.
const LEAF: usize = 6;

type Code = Vec<sock_filter>;

/// A compiled filter.
#[derive(Debug)]
pub(super) struct Filter(Code);

impl Filter {
    pub(super) fn for_role(role: Role, calls: &Calls) -> Self {
        // The file server has no stderr to name the call on. The kernel logs a kill.
        let violation = match role {
            Role::FileServer => SECCOMP_RET_KILL_PROCESS,
            _ => SECCOMP_RET_TRAP,
        };
        Self(compile(calls, violation))
    }

    /// A filter under which any call but `calls` fails as if the kernel did not have it.
    pub(super) fn refusing_all_but(calls: &Calls) -> Self {
        Self(compile(calls, SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned()))
    }

    pub(super) fn allowing_all() -> Self {
        Self(vec![step(RETURN, SECCOMP_RET_ALLOW)])
    }

    /// Takes each word as the memory of one instruction. The program may be invalid.
    pub(super) fn from_words(words: &[u64]) -> Self {
        let instruction = |word: &u64| {
            let [code_0, code_1, jt, jf, k @ ..] = word.to_ne_bytes();
            let code = u16::from_ne_bytes([code_0, code_1]);
            sock_filter { code, jt, jf, k: u32::from_ne_bytes(k) }
        };
        Self(words.iter().map(instruction).collect())
    }

    /// The number of instructions.
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// A filter that allows each call that this one may let through, and leaves the rest to `other`.
    pub(super) fn or_else(&self, other: &Self) -> Self {
        let mut code = Code::new();
        for (index, &instruction) in self.0.iter().enumerate() {
            let to_other = (self.len() - index - 1).try_into().unwrap_or(u32::MAX);
            code.push(match (instruction.code, instruction.k & SECCOMP_RET_ACTION_FULL) {
                (RETURN, SECCOMP_RET_ALLOW | SECCOMP_RET_LOG | SECCOMP_RET_TRACE)
                | (RETURN_ACCUMULATOR, _) => step(RETURN, SECCOMP_RET_ALLOW),
                (RETURN, _) => step(JUMP, to_other),
                _ => instruction,
            });
        }
        code.extend(&other.0);
        Self(code)
    }

    /// Puts this thread under the filter. This does not allocate, so a forked child may call it.
    pub(super) fn install(&self) -> io::Result<()> {
        let len = self.0.len().try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
        let program = libc::sock_fprog { len, filter: self.0.as_ptr().cast_mut() };
        // SAFETY: the kernel only reads the program, and copies it.
        match unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// The instructions as the kernel takes them, for another process to install.
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for step in &self.0 {
            bytes.extend(step.code.to_ne_bytes());
            bytes.extend([step.jt, step.jf]);
            bytes.extend(step.k.to_ne_bytes());
        }
        bytes
    }
}

fn compile(calls: &Calls, violation: u32) -> Code {
    let mut by_number = BTreeMap::new();
    for (call, errno) in REFUSED {
        let fail = step(RETURN, SECCOMP_RET_ERRNO | errno.cast_unsigned());
        by_number.insert(call.id().cast_unsigned(), vec![fail]);
    }
    for (call, conditions) in &calls.allowed {
        by_number.insert(call.id().cast_unsigned(), decide(conditions.as_deref(), violation));
    }
    let mut native = vec![step(LOAD, NUMBER)];
    native.extend(search(&Vec::from_iter(by_number), violation));
    [
        vec![step(LOAD, ARCHITECTURE)],
        only_if(JUMP_IF_EQUAL, AUDIT_ARCH_X86_64, &native),
        vec![step(RETURN, SECCOMP_RET_KILL_PROCESS)],
    ]
    .concat()
}

/// Finds a call among `calls`, which are in order, and runs the code that decides on it.
fn search(calls: &[(u32, Code)], violation: u32) -> Code {
    if calls.len() <= LEAF {
        let tests = calls.iter().flat_map(|(number, code)| only_if(JUMP_IF_EQUAL, *number, code));
        return tests.chain([step(RETURN, violation)]).collect();
    }
    let (low, high) = calls.split_at(calls.len() / 2);
    [only_if(JUMP_IF_AT_LEAST, high[0].0, &search(high, violation)), search(low, violation)]
        .concat()
}

/// Allows a call if one of `conditions` holds.
fn decide(conditions: Option<&[Condition]>, violation: u32) -> Code {
    let allow = [step(RETURN, SECCOMP_RET_ALLOW)];
    let Some(conditions) = conditions else { return allow.into() };
    let mut code = Code::new();
    for &Condition { index, mask, value } in conditions {
        code.push(step(LOAD, ARGUMENTS + 8 * u32::from(index)));
        if mask != u32::MAX {
            code.push(step(AND, mask));
        }
        code.extend(only_if(JUMP_IF_EQUAL, value, &allow));
    }
    code.push(step(RETURN, violation));
    code
}

/// Skips `body` unless the test holds. A test itself cannot jump far.
fn only_if(test: u16, constant: u32, body: &[sock_filter]) -> Code {
    let mut code = match u8::try_from(body.len()) {
        Ok(jf) => vec![sock_filter { jf, ..step(test, constant) }],
        Err(_) => vec![
            sock_filter { jt: 1, ..step(test, constant) },
            step(JUMP, body.len().try_into().unwrap_or(u32::MAX)),
        ],
    };
    code.extend(body);
    code
}

fn step(code: u16, k: u32) -> sock_filter {
    sock_filter { code, jt: 0, jf: 0, k }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sandbox::{Policy, vfio};

    const VIOLATION: u32 = 7;

    fn run(code: &[sock_filter], architecture: u32, number: u32, arguments: [u32; 3]) -> u32 {
        let mut next = 0;
        let mut value = 0;
        loop {
            let sock_filter { code, jt, jf, k } = code[next];
            next += 1;
            match code {
                LOAD if k == NUMBER => value = number,
                LOAD if k == ARCHITECTURE => value = architecture,
                LOAD => value = arguments[(k - ARGUMENTS) as usize / 8],
                AND => value &= k,
                JUMP => next += k as usize,
                JUMP_IF_EQUAL => next += usize::from(if value == k { jt } else { jf }),
                JUMP_IF_AT_LEAST => next += usize::from(if value >= k { jt } else { jf }),
                _ => return k,
            }
        }
    }

    fn expected(calls: &Calls, number: u32, arguments: [u32; 3]) -> u32 {
        let call = Sysno::new(number as usize);
        let fits = |it: &Condition| arguments[usize::from(it.index)] & it.mask == it.value;
        match call.and_then(|it| calls.allowed.get(&it)) {
            Some(rules) if rules.as_ref().is_none_or(|it| it.iter().any(fits)) => SECCOMP_RET_ALLOW,
            Some(_) => VIOLATION,
            None => (REFUSED.iter().find(|(it, _)| Some(*it) == call))
                .map_or(VIOLATION, |(_, errno)| SECCOMP_RET_ERRNO | errno.cast_unsigned()),
        }
    }

    #[test]
    fn a_filter_says_what_its_list_says_of_every_call() {
        const X32: u32 = 1 << 30;
        let policy = Policy { devices: vec![&vfio::POLICY, &vfio::POOL_POLICY], has_windows: true };
        for role in [Role::Vcpu, Role::Launcher, Role::Plug, Role::FileServer] {
            let calls = policy.calls(role);
            let code = compile(&calls, VIOLATION);
            let values = calls.allowed.values().flatten().flatten().map(|it| it.value);
            for value in values.flat_map(|it| [it, !it]) {
                for arguments in [[value, 0, 0], [0, value, 0], [0, 0, value]] {
                    for number in (0..512).chain([X32, X32 + 1, u32::MAX]) {
                        let action = run(&code, AUDIT_ARCH_X86_64, number, arguments);
                        assert_eq!(
                            action,
                            expected(&calls, number, arguments),
                            "{role:?} {number}"
                        );
                    }
                }
            }
            assert_eq!(run(&code, 0x4000_0003, 1, [0; 3]), SECCOMP_RET_KILL_PROCESS);
        }
    }
}
