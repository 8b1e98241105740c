//! The system calls that each kind of thread may make.

pub(crate) mod qemu;

use std::collections::BTreeMap;

use libc::c_int;
use syscalls::Sysno::{self, *};

use crate::sandbox::requests::*;

/// A kind of thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Runs the guest, and serves its accesses to registers.
    Vcpu,
    /// Serves a disk or pmem.
    Storage,
    /// Serves a network interface.
    Net,
    /// Serves vsock.
    Vsock,
    /// Serves the entropy device.
    Entropy,
    /// Talks to the server of a share.
    Share,
    /// Serves the console's input, and takes the VM apart.
    Control,
    /// Starts all of those, and reads the counters. It may so do all that they may.
    Launcher,
    /// One of a program's own around a VM: for signals, streams and HTTP.
    Frontend,
    /// One of those that also opens images and devices for a running guest.
    Plug,
    /// Any of the file server's.
    FileServer,
}

/// What a VM has. Its threads may make no call for the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Uses {
    /// Disks or pmem.
    pub storage: bool,
    /// Taps.
    pub net: bool,
    /// The device, even if only for the agent.
    pub vsock: bool,
    /// Unix sockets by name: the guest's calls by vsock, or the pool.
    pub connections: bool,
    /// The entropy device.
    pub entropy: bool,
    /// Shared directories.
    pub shares: bool,
    /// pmem or DAX, in which a guest may put any device's buffers.
    pub windows: bool,
    /// Devices of the host's.
    pub passthrough: bool,
}

/// The argument with this index has this value, in the bits of this mask.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Argument {
    pub index: u8,
    pub mask: u32,
    pub value: u32,
}

/// Each with the arguments of which one must match, unless it may be made with any.
#[derive(Default)]
pub(crate) struct Calls(pub BTreeMap<Sysno, Option<Vec<Argument>>>);

/// Libraries try these and can do without, so where they are not allowed they only fail.
pub(crate) const REFUSED: [(Sysno, c_int); 11] = [
    // malloc looks for tunables, and a backtrace for symbols.
    (openat, libc::EACCES),
    (readlink, libc::EACCES),
    (getcwd, libc::EACCES),
    (statx, libc::EACCES),
    (newfstatat, libc::EACCES),
    // A debug build checks each descriptor that it closes.
    (fcntl, libc::EACCES),
    (mremap, libc::ENOSYS),
    (sched_getaffinity, libc::ENOSYS),
    (set_robust_list, libc::ENOSYS),
    // Its flags are behind a pointer, out of a filter's sight.
    (clone3, libc::ENOSYS),
    // A new ring would have no restrictions. Threads then do its work.
    (io_uring_setup, libc::ENOSYS),
];

pub(crate) fn calls(role: Role, uses: Uses) -> Calls {
    let mut calls = Calls::default();
    calls.exist();
    calls.add(role, uses);
    calls
}

impl Calls {
    fn add(&mut self, role: Role, uses: Uses) {
        let is_device = matches!(role, Role::Storage | Role::Net | Role::Vsock | Role::Entropy);
        if uses.windows && (is_device || role == Role::Vcpu) {
            // Copies that fail, and do not fault, where a window has nothing behind it.
            self.allow(&[getpid]);
            for call in [process_vm_readv, process_vm_writev] {
                self.allow_with(call, 0, [std::process::id()]);
            }
        }
        match role {
            Role::Vcpu => {
                // The console, and taking a kick.
                self.allow(&[ppoll, rt_sigtimedwait]);
                self.requests(&RUN_VCPU);
                if uses.windows {
                    self.requests(&FIND_LOST_PAGE);
                }
                self.start_and_stop_devices(uses);
            }
            Role::Storage => {
                self.wait_for_events();
                self.allow(&[preadv2, pwritev2, pread64, pwrite64, fdatasync, fallocate]);
                self.allow(&[lseek, ftruncate, getrusage, io_uring_enter]);
                // From the SIGBUS of a mapped image.
                self.allow(&[rt_sigreturn]);
                // IORING_REGISTER_FILES and IORING_REGISTER_ENABLE_RINGS
                self.allow_with(io_uring_register, 1, [2, 12]);
            }
            Role::Net => {
                self.wait_for_events();
                self.allow(&[readv, writev, ppoll]);
                self.requests(&TAP);
            }
            Role::Vsock => {
                self.wait_for_events();
                self.use_sockets();
                self.allow(&[accept4]);
                self.connect(uses);
            }
            Role::Entropy => self.wait_for_events(),
            Role::Share => {
                self.use_sockets();
                self.allow(&[read, ppoll, pread64, pwrite64, fstat, fstatfs, statx, mremap]);
                self.requests(&PRE_FAULT);
            }
            Role::Control => {
                self.wait_for_events();
                self.allow(&[preadv2, ppoll, lseek, statx, newfstatat]);
                self.kick_vcpus();
                self.start_and_stop_devices(uses);
                self.close_devices(uses);
            }
            Role::Launcher => self.launch(uses),
            Role::Frontend => self.face_the_user(),
            Role::Plug => {
                self.face_the_user();
                self.open_devices(uses);
            }
            Role::FileServer => self.serve_files(),
        }
    }

    /// What any thread needs: memory that is never executable, locks, the time, and an end.
    fn exist(&mut self) {
        for call in [mmap, mprotect] {
            self.allow_if(
                call,
                Argument { index: 2, mask: libc::PROT_EXEC.cast_unsigned(), value: 0 },
            );
        }
        self.allow(&[munmap, madvise, brk, futex, sched_yield, clock_gettime, restart_syscall]);
        self.allow(&[write, close, sigaltstack, rt_sigprocmask, exit, exit_group]);
        // For a panic's message, and for a thread's first hash map.
        self.allow(&[gettid, getrandom]);
    }

    fn launch(&mut self, uses: Uses) {
        let roles = [
            (Role::Vcpu, true),
            (Role::Control, true),
            (Role::Storage, uses.storage),
            (Role::Net, uses.net),
            (Role::Vsock, uses.vsock),
            (Role::Entropy, uses.entropy),
            (Role::Share, uses.shares),
        ];
        roles
            .into_iter()
            .filter(|(_, is_used)| *is_used)
            .for_each(|(role, _)| self.add(role, uses));
        self.start_threads();
        self.allow(&[seccomp, pread64]);
        let writing = libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC;
        self.allow_if(openat, Argument { index: 2, mask: writing.cast_unsigned(), value: 0 });
        if uses.passthrough {
            self.allow(&[getdents64, fstat]);
        }
    }

    /// A driver does that by writing a register.
    fn start_and_stop_devices(&mut self, uses: Uses) {
        self.allow(&[read, eventfd2, epoll_create1]);
        self.requests(&WIRE_DEVICES);
        if uses.net {
            self.requests(&TAP);
        }
        if uses.vsock || uses.shares {
            self.use_sockets();
            self.allow(&[epoll_ctl]);
        }
        if uses.passthrough {
            self.allow(&[pread64, pwrite64]);
            self.requests(&DRIVE_VFIO);
        }
    }

    fn close_devices(&mut self, uses: Uses) {
        if uses.storage {
            // IORING_UNREGISTER_FILES
            self.allow_with(io_uring_register, 1, [3]);
        }
        if uses.windows {
            // That of each vCPU, which paces its checks for a lost page.
            self.allow(&[timer_delete]);
        }
        if uses.shares {
            self.allow(&[pidfd_send_signal, wait4]);
        }
        if uses.passthrough {
            self.use_sockets();
            self.requests(&CLOSE_VFIO);
        }
    }

    fn open_devices(&mut self, uses: Uses) {
        self.start_and_stop_devices(uses);
        self.close_devices(uses);
        self.connect(uses);
        self.allow(&[openat, statx, lseek, pread64, fdatasync]);
        self.allow_with(fcntl, 1, [libc::F_OFD_SETLK, libc::F_SETFL].map(i32::cast_unsigned));
        self.requests(&MEASURE_DISK);
        if uses.passthrough {
            self.allow(&[readlink, getdents64, getsockopt, geteuid, capget, sched_getaffinity]);
            // Of this process alone.
            self.allow_with(prlimit64, 0, [0]);
            self.requests(&OPEN_VFIO);
        }
    }

    fn face_the_user(&mut self) {
        self.start_threads();
        self.use_sockets();
        self.kick_vcpus();
        self.allow(&[read, ppoll, fstat, newfstatat, accept4, socketpair, unlink]);
        self.allow(&[rt_sigtimedwait, clock_nanosleep, pidfd_send_signal, wait4]);
        // The escape key's commands are signals.
        self.allow_with(kill, 0, [std::process::id()]);
        self.requests(&TERMINAL);
    }

    fn serve_files(&mut self) {
        self.start_threads();
        self.use_sockets();
        self.wait_for_events();
        self.allow(&[ppoll, eventfd2, getrusage, clock_nanosleep, prlimit64, tgkill, getpid]);
        self.allow(&[
            open, openat, getdents64, readlinkat, lseek, fstat, newfstatat, statx, fstatfs,
        ]);
        self.allow(&[pread64, pwrite64, preadv, pwritev, preadv2, pwritev2, fallocate, ftruncate]);
        self.allow(&[fsync, fdatasync, syncfs, mkdirat, mknodat, symlinkat, linkat, unlinkat]);
        self.allow(&[renameat2, fchmodat, fchownat, utimensat]);
        self.allow(&[getxattr, lgetxattr, setxattr, listxattr, removexattr]);
        self.allow(&[copy_file_range, flock]);
        self.allow_with(fcntl, 1, [libc::F_OFD_GETLK, libc::F_OFD_SETLK].map(i32::cast_unsigned));
        // SIGSETXID, which glibc takes as it starts a process's second thread.
        self.allow_with(rt_sigaction, 0, [33]);
        self.allow(&[getsockopt, geteuid, getegid, setfsuid, setfsgid, capget, capset]);
    }

    fn start_threads(&mut self) {
        let thread = libc::CLONE_THREAD.cast_unsigned();
        let namespaces = libc::CLONE_NEWNS
            | libc::CLONE_NEWNET
            | libc::CLONE_NEWUSER
            | libc::CLONE_NEWUTS
            | libc::CLONE_NEWIPC
            | libc::CLONE_NEWPID
            | libc::CLONE_NEWCGROUP;
        self.allow_if(
            clone,
            Argument { index: 0, mask: thread | namespaces.cast_unsigned(), value: thread },
        );
        self.allow_with(prctl, 0, [libc::PR_SET_NAME, libc::PR_GET_NAME].map(i32::cast_unsigned));
        self.allow(&[rseq]);
    }

    fn wait_for_events(&mut self) {
        self.allow(&[read, epoll_create1, epoll_ctl, epoll_wait, epoll_pwait, epoll_pwait2]);
    }

    fn use_sockets(&mut self) {
        self.allow(&[sendto, recvfrom, sendmsg, recvmsg, shutdown, setsockopt]);
        self.allow_with(
            fcntl,
            1,
            [libc::F_GETFD, libc::F_GETFL, libc::F_DUPFD_CLOEXEC].map(i32::cast_unsigned),
        );
        self.requests(&SET_NONBLOCKING);
    }

    fn connect(&mut self, uses: Uses) {
        if uses.connections {
            self.allow_with(socket, 0, [libc::AF_UNIX.cast_unsigned()]);
            self.allow(&[connect]);
        }
    }

    fn kick_vcpus(&mut self) {
        self.allow(&[getpid]);
        self.allow_with(tgkill, 0, [std::process::id()]);
    }

    #[expect(clippy::cast_possible_truncation, reason = "Linux takes 32 bits of a request")]
    fn requests(&mut self, requests: &[libc::Ioctl]) {
        self.allow_with(ioctl, 1, requests.iter().map(|request| *request as u32));
    }

    fn allow(&mut self, calls: &[Sysno]) {
        self.0.extend(calls.iter().map(|call| (*call, None)));
    }

    fn allow_with(&mut self, call: Sysno, index: u8, values: impl IntoIterator<Item = u32>) {
        values
            .into_iter()
            .for_each(|value| self.allow_if(call, Argument { index, mask: u32::MAX, value }));
    }

    fn allow_if(&mut self, call: Sysno, argument: Argument) {
        if let Some(arguments) = self.0.entry(call).or_insert(Some(Vec::new()))
            && !arguments.contains(&argument)
        {
            arguments.push(argument);
        }
    }
}

#[cfg(test)]
pub(crate) const ALL_USES: Uses = Uses {
    storage: true,
    net: true,
    vsock: true,
    connections: true,
    entropy: true,
    shares: true,
    windows: true,
    passthrough: true,
};

#[cfg(test)]
mod tests {
    use super::*;

    /// Firecracker 1.16 allows its vCPUs 24, and its main thread 50. `SECURITY.md` has these figures.
    #[test]
    fn with_one_disk_each_list_is_shorter_than_firecrackers() {
        let count = |role: Role| calls(role, Uses { storage: true, ..Uses::default() }).0.len();
        assert_eq!(count(Role::Vcpu), 23);
        let others = [Role::Storage, Role::Control, Role::Launcher, Role::Frontend].map(count);
        assert_eq!(others.into_iter().max(), Some(48));
    }

    #[test]
    fn none_can_run_a_program_make_a_ring_or_trace() {
        for role in [Role::Launcher, Role::Plug, Role::FileServer] {
            let allowed = calls(role, ALL_USES).0;
            for call in
                [execve, execveat, fork, vfork, io_uring_setup, ptrace, bind, mount, unshare]
            {
                assert!(!allowed.contains_key(&call), "{role:?} {call}");
            }
            assert!(allowed[&ioctl].is_some());
        }
    }
}
