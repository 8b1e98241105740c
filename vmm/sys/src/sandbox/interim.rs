//! INTERIM: each policy moves into its device's module, and the rest goes.
#![allow(missing_docs, non_upper_case_globals, reason = "INTERIM")]

use super::rules::{CONNECT_UNIX, PREFAULT_FOR_GUEST, SERVE_QUEUES, USE_SOCKETS};
use super::{DevicePolicy, Policy, Role, Rule, Sysno, vfio};

/// The system calls of a disk, and of pmem.
const BLOCK: DevicePolicy = DevicePolicy {
    worker: &[
        SERVE_QUEUES,
        Rule::Calls(&[Sysno::preadv2, Sysno::pwritev2, Sysno::pread64, Sysno::pwrite64]),
        Rule::Calls(&[Sysno::fdatasync, Sysno::fallocate, Sysno::lseek, Sysno::ftruncate]),
        Rule::Calls(&[Sysno::getrusage, Sysno::io_uring_enter]),
        // To return from the SIGBUS of a mapped image.
        Rule::Calls(&[Sysno::rt_sigreturn]),
        // IORING_REGISTER_FILES and IORING_REGISTER_ENABLE_RINGS
        Rule::ArgumentIn(Sysno::io_uring_register, 1, &[2, 12]),
    ],
    // IORING_UNREGISTER_FILES
    close: &[Rule::ArgumentIn(Sysno::io_uring_register, 1, &[3])],
    ..DevicePolicy::NONE
};

const SET_UP_TAP: Rule = Rule::Ioctls(&[libc::TUNSETOFFLOAD, libc::TUNSETQUEUE]);

/// The system calls of a network interface.
const NET: DevicePolicy = DevicePolicy {
    worker: &[SERVE_QUEUES, Rule::Calls(&[Sysno::readv, Sysno::writev, Sysno::ppoll]), SET_UP_TAP],
    activate: &[SET_UP_TAP],
    ..DevicePolicy::NONE
};

/// The system calls of vsock, where the guest cannot call the host's sockets.
const VSOCK: DevicePolicy = DevicePolicy {
    worker: &[SERVE_QUEUES, USE_SOCKETS, Rule::Calls(&[Sysno::accept4])],
    activate: &[USE_SOCKETS, Rule::Calls(&[Sysno::epoll_ctl])],
    ..DevicePolicy::NONE
};

/// The system calls of vsock, where the guest can call the host's sockets. The threads may always
/// take this one: they inherit the launcher's filter, which has `connect` only if the VM's policy does.
const VSOCK_WITH_CONNECT: DevicePolicy =
    DevicePolicy { worker: &[Rule::All(VSOCK.worker), CONNECT_UNIX], ..VSOCK };

/// The system calls of the entropy device.
const RNG: DevicePolicy = DevicePolicy { worker: &[SERVE_QUEUES], ..DevicePolicy::NONE };

/// The system calls of a share, whose threads talk to its server.
const FS: DevicePolicy = DevicePolicy {
    worker: &[
        USE_SOCKETS,
        Rule::Calls(&[Sysno::read, Sysno::ppoll, Sysno::pread64, Sysno::pwrite64]),
        Rule::Calls(&[Sysno::fstat, Sysno::fstatfs, Sysno::statx, Sysno::mremap]),
        PREFAULT_FOR_GUEST,
    ],
    activate: &[USE_SOCKETS, Rule::Calls(&[Sysno::epoll_ctl])],
    close: &[Rule::Calls(&[Sysno::pidfd_send_signal, Sysno::wait4])],
    ..DevicePolicy::NONE
};

impl Role {
    pub const Storage: Self = Self::Device(&BLOCK);
    pub const Net: Self = Self::Device(&NET);
    pub const Vsock: Self = Self::Device(&VSOCK_WITH_CONNECT);
    pub const Entropy: Self = Self::Device(&RNG);
    pub const Share: Self = Self::Device(&FS);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Uses {
    pub storage: bool,
    pub net: bool,
    pub vsock: bool,
    pub connections: bool,
    pub entropy: bool,
    pub shares: bool,
    pub windows: bool,
    pub passthrough: bool,
}

impl From<Uses> for Policy {
    fn from(uses: Uses) -> Self {
        let all = [
            (uses.storage, &BLOCK),
            (uses.net, &NET),
            (uses.vsock, &VSOCK),
            (uses.vsock && uses.connections, &VSOCK_WITH_CONNECT),
            (uses.connections, &vfio::POOL_POLICY),
            (uses.entropy, &RNG),
            (uses.shares, &FS),
            (uses.passthrough, &vfio::POLICY),
        ];
        let devices = all.into_iter().filter(|it| it.0).map(|it| it.1).collect();
        Self { devices, has_windows: uses.windows }
    }
}
