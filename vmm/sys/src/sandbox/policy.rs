//! The system calls that each kind of thread may make. A device states its own, in a [`DevicePolicy`].

pub(super) mod qemu;

use std::collections::BTreeMap;

use kvm_bindings::*;
use libc::{_IO, _IOR, _IOW, _IOWR};
use syscalls::Sysno::{self, *};

use super::calls::Rule::*;
use super::calls::{self, Rule};
use super::rules::*;

/// A kind of thread.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// Runs the guest, and serves its accesses to registers.
    Vcpu,
    /// Serves a device of the kind that has this policy.
    Device(&'static DevicePolicy),
    /// Serves the console's input, and takes the VM apart.
    Control,
    /// Starts the three kinds above, which inherit its filter, and reads the counters.
    Launcher,
    /// A program's own thread around a VM: for signals, streams or HTTP.
    Frontend,
    /// A frontend that also opens images and devices for a running guest.
    Plug,
    /// A frontend that also writes snapshots, to files that are open already.
    Snapshot,
    /// A frontend that changes and saves a VM for Firecracker's API. It opens no file to write to.
    Manager,
    /// Copies the output of its child, a detached VM, to a log that is open already.
    LogKeeper,
    /// Any thread of the file server.
    FileServer,
}

/// The system calls that one kind of device needs, by the thread that makes them.
#[derive(Clone, Copy, Debug)]
pub struct DevicePolicy {
    /// The rules for the device's own threads.
    pub worker: &'static [Rule],
    /// The rules for a vCPU that serves the device's requests itself.
    pub vcpu: &'static [Rule],
    /// The rules for a thread that starts, suspends or resets the device. A driver makes a vCPU do that.
    pub activate: &'static [Rule],
    /// The rules for a thread that drops the device.
    pub close: &'static [Rule],
    /// The rules for a thread that opens such a device for a running guest.
    pub open: &'static [Rule],
    /// The rules for the thread that reads the device's counters.
    pub read_counters: &'static [Rule],
    /// The rules for the thread that saves the device in a snapshot.
    pub save: &'static [Rule],
}

impl DevicePolicy {
    /// Allows nothing. A policy takes the fields that it does not need from here.
    pub const NONE: Self = Self {
        worker: &[],
        vcpu: &[],
        activate: &[],
        close: &[],
        open: &[],
        read_counters: &[],
        save: &[],
    };
}

/// What a VM has, or may get. Its threads may make no call for anything else.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// The kinds of its devices. A kind may be listed more than once.
    pub devices: Vec<&'static DevicePolicy>,
    /// Whether it has pmem or DAX, in which a guest may put any device's buffers.
    pub has_windows: bool,
}

impl Policy {
    /// The system calls that a thread in `role` may make, each with whether it may pass any arguments.
    pub fn allowed_calls(&self, role: Role) -> BTreeMap<Sysno, bool> {
        let allowed = self.calls(role).allowed.into_iter();
        allowed.map(|(call, conditions)| (call, conditions.is_none())).collect()
    }

    pub(super) fn calls(&self, role: Role) -> calls::Calls {
        let mut rules = vec![BASELINE];
        self.add_rules(role, &mut rules);
        calls::Calls::new(&rules, self.has_windows)
    }

    fn add_rules(&self, role: Role, rules: &mut Vec<Rule>) {
        let of_devices = |part: fn(&DevicePolicy) -> &'static [Rule]| {
            self.devices.iter().map(move |device| All(part(device)))
        };
        match role {
            Role::Vcpu => {
                rules.extend([VCPU, ACTIVATE_DEVICES]);
                rules.extend(of_devices(|device| device.vcpu));
                rules.extend(of_devices(|device| device.activate));
            }
            Role::Device(device) => rules.push(All(device.worker)),
            Role::Control => {
                rules.extend([CONTROL, ACTIVATE_DEVICES]);
                rules.extend(of_devices(|device| device.activate));
                rules.extend(of_devices(|device| device.close));
            }
            Role::Launcher => {
                self.add_rules(Role::Vcpu, rules);
                self.add_rules(Role::Control, rules);
                rules.push(LAUNCHER);
                rules.extend(of_devices(|device| device.worker));
                rules.extend(of_devices(|device| device.read_counters));
            }
            Role::Frontend => rules.push(FRONTEND),
            Role::Plug => {
                rules.extend([FRONTEND, Calls(&[openat])]);
                self.add_hot_plug_rules(rules);
            }
            Role::Manager => {
                self.add_rules(Role::Snapshot, rules);
                self.add_hot_plug_rules(rules);
            }
            Role::Snapshot => {
                rules.extend([FRONTEND, SAVE]);
                rules.extend(of_devices(|device| device.save));
            }
            Role::LogKeeper => rules.push(LOG_KEEPER),
            Role::FileServer => rules.push(FILE_SERVER),
        }
    }

    fn add_hot_plug_rules(&self, rules: &mut Vec<Rule>) {
        rules.extend([MEASURE_IMAGES, ACTIVATE_DEVICES]);
        for device in &self.devices {
            rules.extend([device.open, device.activate, device.close].map(All));
        }
    }
}

const VCPU: Rule = All(&[
    // To wait for the console, and to take a kick.
    Calls(&[ppoll, rt_sigtimedwait]),
    Ioctls(&[
        _IO(KVMIO, 0x80),              // KVM_RUN
        _IOR::<kvm_regs>(KVMIO, 0x81), // KVM_GET_REGS
        _IO(KVMIO, 0xad),              // KVM_KVMCLOCK_CTRL
    ]),
    COPY_IN_WINDOWS,
    // A vCPU works out from its registers whether it waits for a lost page of a window.
    IfWindows(&[Ioctls(&[
        _IOR::<kvm_sregs>(KVMIO, 0x83), // KVM_GET_SREGS
        _IOR::<kvm_xsave>(KVMIO, 0xa4), // KVM_GET_XSAVE
        _IOR::<kvm_xsave>(KVMIO, 0xcf), // KVM_GET_XSAVE2
    ])]),
]);

/// Starts and stops any device, and moves its doorbells and interrupts.
const ACTIVATE_DEVICES: Rule = All(&[
    Calls(&[read, eventfd2, epoll_create1]),
    Ioctls(&[
        _IOW::<kvm_irq_routing>(KVMIO, 0x6a), // KVM_SET_GSI_ROUTING
        _IOW::<kvm_irqfd>(KVMIO, 0x76),       // KVM_IRQFD
    ]),
    MOVE_DOORBELLS,
]);

const KICK_VCPUS: Rule = All(&[Calls(&[getpid]), OnOwnProcess(tgkill)]);

const CONTROL: Rule = All(&[
    WAIT_FOR_EVENTS,
    KICK_VCPUS,
    Calls(&[preadv2, ppoll, lseek, statx, newfstatat]),
    // Each vCPU has a timer that paces its checks for a lost page.
    IfWindows(&[Calls(&[timer_delete])]),
]);

const LAUNCHER: Rule = All(&[START_THREADS, OPEN_READ_ONLY, Calls(&[seccomp, pread64])]);

const FRONTEND: Rule = All(&[
    START_THREADS,
    USE_SOCKETS,
    KICK_VCPUS,
    Calls(&[read, ppoll, fstat, newfstatat, accept4, getpeername, socketpair, unlink]),
    Calls(&[rt_sigtimedwait, clock_nanosleep, pidfd_send_signal, wait4]),
    // The escape key's commands are signals.
    OnOwnProcess(kill),
    // Not `TIOCSTI`, which would type into the user's shell.
    Ioctls(&[libc::TCGETS, libc::TCGETS2, libc::TCSETS, libc::TCSETS2, libc::TIOCGWINSZ]),
    // A line of metrics goes into a FIFO only if it fits.
    Ioctls(&[libc::FIONREAD]),
]);

const LOG_KEEPER: Rule =
    Calls(&[read, ppoll, pwrite64, recvfrom, sendto, wait4, pidfd_send_signal]);

const MEASURE_IMAGES: Rule = All(&[
    Calls(&[statx, lseek, pread64, fdatasync]),
    ArgumentIn(fcntl, 1, &[libc::F_OFD_SETLK, libc::F_SETFL]),
    GET_SECTOR_SIZES,
]);

const SAVE: Rule = All(&[
    // The page map in /proc says which pages the guest has touched.
    OPEN_READ_ONLY,
    Calls(&[pread64, pwrite64, lseek, statx, ftruncate, fallocate, fdatasync, mremap]),
    CHANGE_MEMORY_SLOTS,
    Ioctls(&[
        _IOW::<kvm_dirty_log>(KVMIO, 0x42),   // KVM_GET_DIRTY_LOG
        _IOWR::<kvm_irqchip>(KVMIO, 0x62),    // KVM_GET_IRQCHIP
        _IOR::<kvm_clock_data>(KVMIO, 0x7c),  // KVM_GET_CLOCK
        _IOR::<kvm_regs>(KVMIO, 0x81),        // KVM_GET_REGS
        _IOR::<kvm_sregs>(KVMIO, 0x83),       // KVM_GET_SREGS
        _IOWR::<kvm_msrs>(KVMIO, 0x88),       // KVM_GET_MSRS
        _IOR::<kvm_lapic_state>(KVMIO, 0x8e), // KVM_GET_LAPIC
        _IOR::<kvm_mp_state>(KVMIO, 0x98),    // KVM_GET_MP_STATE
        _IOR::<kvm_vcpu_events>(KVMIO, 0x9f), // KVM_GET_VCPU_EVENTS
        _IOR::<kvm_debugregs>(KVMIO, 0xa1),   // KVM_GET_DEBUGREGS
        _IO(KVMIO, 0xa3),                     // KVM_GET_TSC_KHZ
        _IOR::<kvm_xsave>(KVMIO, 0xa4),       // KVM_GET_XSAVE
        _IOR::<kvm_xcrs>(KVMIO, 0xa6),        // KVM_GET_XCRS
        _IOW::<kvm_one_reg>(KVMIO, 0xab),     // KVM_GET_ONE_REG
        _IOR::<kvm_xsave>(KVMIO, 0xcf),       // KVM_GET_XSAVE2
    ]),
]);

const FILE_SERVER: Rule = All(&[
    START_THREADS,
    USE_SOCKETS,
    WAIT_FOR_EVENTS,
    Calls(&[ppoll, eventfd2, getrusage, clock_nanosleep, prlimit64, tgkill, getpid]),
    Calls(&[open, openat, getdents64, readlinkat, lseek, fstat, newfstatat, statx, fstatfs]),
    Calls(&[pread64, pwrite64, preadv, pwritev, preadv2, pwritev2, fallocate, ftruncate]),
    Calls(&[fsync, fdatasync, syncfs, mkdirat, mknodat, symlinkat, linkat, unlinkat]),
    Calls(&[renameat2, fchmodat, fchownat, utimensat, copy_file_range, flock]),
    Calls(&[getxattr, lgetxattr, fgetxattr, setxattr, listxattr, removexattr]),
    ArgumentIn(fcntl, 1, &[libc::F_OFD_GETLK, libc::F_OFD_SETLK]),
    // For a deleted file that is restored where the directory cannot take it.
    Calls(&[memfd_create]),
    // SIGSETXID, which glibc takes as it starts a process's second thread.
    ArgumentIn(rt_sigaction, 0, &[33]),
    Calls(&[getsockopt, geteuid, getegid, setfsuid, setfsgid, capget, capset]),
]);
