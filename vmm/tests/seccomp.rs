//! What the sandbox's policy and those of the devices allow together.

use turnstile_devices::virtio::{block, fs, mem, net, pmem, rng, vhost_user_block, vsock};
use turnstile_sys::sandbox::Sysno::*;
use turnstile_sys::sandbox::{Policy, Role, vfio};

/// Firecracker 1.16 allows its vCPUs 24, and its main thread 50. `SECURITY.md` has these figures.
#[test]
fn with_one_disk_no_list_is_longer_than_firecrackers_longest() {
    let policy = Policy { devices: vec![&block::POLICY], has_windows: false };
    let count = |role: Role| policy.allowed_calls(role).len();
    assert_eq!(count(Role::Vcpu), 30);
    let others = [Role::Device(&block::POLICY), Role::Control, Role::Launcher, Role::Frontend];
    assert_eq!(others.map(count).into_iter().max(), Some(50));
}

#[test]
fn pmem_can_flush_its_image_but_has_no_other_right_of_a_disk() {
    let policy = Policy { devices: vec![&pmem::POLICY], has_windows: true };
    let allowed = policy.allowed_calls(Role::Launcher);
    assert!(allowed.contains_key(&fdatasync));
    for call in [pwrite64, pwritev2, fallocate, ftruncate, timerfd_create, io_uring_enter] {
        assert!(!allowed.contains_key(&call), "{call}");
    }
}

#[test]
fn no_thread_can_run_a_program_make_a_ring_or_trace() {
    let mut devices = vec![&block::POLICY, &fs::POLICY, &net::POLICY, &pmem::POLICY, &rng::POLICY];
    devices.extend([&vsock::POLICY_WITH_CONNECT, &vfio::POLICY, &vfio::POOL_POLICY]);
    devices.extend([&mem::POLICY, &vhost_user_block::POLICY]);
    let policy = Policy { devices, has_windows: true };
    for role in [Role::Launcher, Role::Plug, Role::Manager, Role::FileServer] {
        let allowed = policy.allowed_calls(role);
        for call in [
            execve,
            execveat,
            fork,
            vfork,
            io_uring_setup,
            ptrace,
            bind,
            mount,
            unshare,
            userfaultfd,
        ] {
            assert!(!allowed.contains_key(&call), "{role:?} {call}");
        }
        assert!(!allowed[&ioctl], "{role:?} may make any request");
    }
}
