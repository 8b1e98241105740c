//! What the sandbox's policy and those of the devices allow together.

use turnstile_sys::sandbox::Sysno::*;
use turnstile_sys::sandbox::{Policy, Role, Uses};

/// Firecracker 1.16 allows its vCPUs 24, and its main thread 50. `SECURITY.md` has these figures.
#[test]
fn with_one_disk_each_list_is_shorter_than_firecrackers() {
    let policy = Policy::from(Uses { storage: true, ..Uses::default() });
    let count = |role: Role| policy.allowed_calls(role).len();
    assert_eq!(count(Role::Vcpu), 23);
    let others = [Role::Storage, Role::Control, Role::Launcher, Role::Frontend];
    assert_eq!(others.map(count).into_iter().max(), Some(48));
}

#[test]
fn no_thread_can_run_a_program_make_a_ring_or_trace() {
    let policy = Policy::from(Uses {
        storage: true,
        net: true,
        vsock: true,
        connections: true,
        entropy: true,
        shares: true,
        windows: true,
        passthrough: true,
    });
    for role in [Role::Launcher, Role::Plug, Role::FileServer] {
        let allowed = policy.allowed_calls(role);
        for call in [execve, execveat, fork, vfork, io_uring_setup, ptrace, bind, mount, unshare] {
            assert!(!allowed.contains_key(&call), "{role:?} {call}");
        }
        assert!(!allowed[&ioctl], "{role:?} may make any request");
    }
}
