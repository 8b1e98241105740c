//! Makes a seccomp filter of a list of calls.
//!
//! Linux runs each new filter on every call's number, to fill a cache. On the long row of tests that
//! seccompiler makes, that is most of a millisecond for each thread. So this is a search tree.

use std::collections::BTreeMap;
use std::io;

use libc::{
    SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_TRAP, sock_filter,
};

use crate::sandbox::Role;
use crate::sandbox::policy::{Argument, Calls, REFUSED};

// From linux/bpf_common.h. Each takes a constant.
const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP: u16 = 0x05;
const JUMP_IF_EQUAL: u16 = 0x15;
const JUMP_IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;

// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

/// So many calls are tested in a row.
const LEAF: usize = 6;

type Code = Vec<sock_filter>;

/// A compiled filter.
#[derive(Debug)]
pub(crate) struct Filter(Code);

impl Filter {
    pub(crate) fn for_role(role: Role, calls: &Calls) -> Self {
        // The file server has no stderr to name the call on. The kernel logs a kill.
        let violation =
            if role == Role::FileServer { SECCOMP_RET_KILL_PROCESS } else { SECCOMP_RET_TRAP };
        Self(compile(calls, violation))
    }

    /// A filter under which any call but `calls` fails as if the kernel did not have it.
    pub(crate) fn refusing_all_but(calls: &Calls) -> Self {
        Self(compile(calls, SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned()))
    }

    /// Puts this thread under the filter. This does not allocate, so a forked child may call it.
    pub(crate) fn install(&self) -> io::Result<()> {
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
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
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
    let refused = REFUSED
        .into_iter()
        .map(|(call, errno)| (call, vec![step(RETURN, SECCOMP_RET_ERRNO | errno.cast_unsigned())]));
    let allowed = calls.0.iter().map(|(call, it)| (*call, verdict(it.as_deref(), violation)));
    let by_number: BTreeMap<_, _> =
        refused.chain(allowed).map(|(call, code)| (call.id().cast_unsigned(), code)).collect();
    let mut native = vec![step(LOAD, NUMBER)];
    native.extend(search(&Vec::from_iter(by_number), violation));
    [
        vec![step(LOAD, ARCHITECTURE)],
        only_if(JUMP_IF_EQUAL, AUDIT_ARCH_X86_64, &native),
        vec![step(RETURN, SECCOMP_RET_KILL_PROCESS)],
    ]
    .concat()
}

/// Takes the calls in order, each with its verdict.
fn search(calls: &[(u32, Code)], violation: u32) -> Code {
    if calls.len() <= LEAF {
        let tests = calls.iter().flat_map(|(number, code)| only_if(JUMP_IF_EQUAL, *number, code));
        return tests.chain([step(RETURN, violation)]).collect();
    }
    let (low, high) = calls.split_at(calls.len() / 2);
    [only_if(JUMP_IF_AT_LEAST, high[0].0, &search(high, violation)), search(low, violation)]
        .concat()
}

fn verdict(arguments: Option<&[Argument]>, violation: u32) -> Code {
    let allow = [step(RETURN, SECCOMP_RET_ALLOW)];
    let Some(arguments) = arguments else { return allow.into() };
    let test = |&Argument { index, mask, value }| {
        let load = [step(LOAD, ARGUMENTS + 8 * u32::from(index))].into_iter();
        load.chain((mask != u32::MAX).then(|| step(AND, mask))).chain(only_if(
            JUMP_IF_EQUAL,
            value,
            &allow,
        ))
    };
    arguments.iter().flat_map(test).chain([step(RETURN, violation)]).collect()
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
    use syscalls::Sysno;

    use super::*;
    use crate::sandbox::policy::{ALL_USES, calls};

    const VIOLATION: u32 = 7;

    fn run(code: &[sock_filter], architecture: u32, number: u32, arguments: [u32; 3]) -> u32 {
        let (mut next, mut value) = (0, 0);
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
        let fits = |it: &Argument| arguments[usize::from(it.index)] & it.mask == it.value;
        match call.and_then(|it| calls.0.get(&it)) {
            Some(rules) if rules.as_ref().is_none_or(|it| it.iter().any(fits)) => SECCOMP_RET_ALLOW,
            Some(_) => VIOLATION,
            None => (REFUSED.iter().find(|(it, _)| Some(*it) == call))
                .map_or(VIOLATION, |(_, errno)| SECCOMP_RET_ERRNO | errno.cast_unsigned()),
        }
    }

    #[test]
    fn a_filter_says_what_its_list_says_of_every_call() {
        const X32: u32 = 1 << 30;
        for role in [Role::Vcpu, Role::Launcher, Role::Plug, Role::FileServer] {
            let calls = calls(role, ALL_USES);
            let code = compile(&calls, VIOLATION);
            let values = calls.0.values().flatten().flatten().map(|it| it.value);
            for value in values.flat_map(|it| [it, !it]) {
                for arguments in [[value, 0, 0], [0, value, 0], [0, 0, value]] {
                    for number in (0..512).chain([X32, X32 + 1, u32::MAX]) {
                        let verdict = run(&code, AUDIT_ARCH_X86_64, number, arguments);
                        assert_eq!(
                            verdict,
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
