//! The thread of one vCPU: it runs the guest, serves the exits that KVM passes on, and obeys messages.
//!
//! A running vCPU looks for a message only when a signal has interrupted `KVM_RUN`. KVM completes
//! the previous exit before it looks for signals, so the vCPU's state is whole at that point
//! (Linux's Documentation/virt/kvm/api.rst, "The kvm_run structure"). Other exits pay nothing.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};

use kvm_ioctls::{VcpuExit, VcpuFd};
use turnstile_devices::GuestRam;
use turnstile_sys::{self as sys, Event};

use super::signals::{self, Interruption};
use crate::End;
use crate::arch::{self, CpuModel, ExitAction, Platform, VmmExits};
use crate::end::EndLatch;
use crate::kvm::{KvmVm, StatsFile};
use crate::meter::{Meter, VcpuProbe};
use crate::stats::host::Virtualization;

pub(super) enum Message {
    /// Stay out of the guest. Dropping the sender confirms that, also if the thread ends instead.
    Pause(mpsc::Sender<Infallible>),
    Resume,
    Exit,
}

/// What the vCPUs need of their VM.
#[derive(Clone)]
pub(crate) struct VcpuContext {
    pub(crate) platform: Arc<Platform>,
    pub(crate) meter: Arc<Meter>,
    pub(crate) ending: Arc<EndLatch>,
    /// Readable while a pause waits. A device that keeps a vCPU waiting, as a full console does,
    /// must then set its work aside and return.
    pub(crate) pausing: Arc<Event>,
    /// Whether the guest may come to wait for a lost page of a window.
    pub(crate) has_windows: bool,
    /// Finishes the work that was set aside. Each vCPU calls this before it enters the guest again.
    pub(crate) before_resume: Arc<dyn Fn() + Send + Sync>,
}

/// A vCPU that is set up.
pub(crate) struct Vcpu {
    index: u8,
    /// The thread holds the lock while it runs the guest. A snapshot takes it during a pause.
    pub(super) fd: Arc<Mutex<VcpuFd>>,
    model: Arc<CpuModel>,
    exits: Arc<VmmExits>,
    memory: GuestRam,
}

impl Vcpu {
    pub(super) fn new(vm: &KvmVm, index: u8, model: &Arc<CpuModel>) -> io::Result<Self> {
        let fd = model.create_vcpu(&vm.fd, index)?;
        signals::unblock_in_guest(&fd)?;
        let model = Arc::clone(model);
        let fd = Arc::new(Mutex::new(fd));
        Ok(Self { index, fd, model, exits: Arc::default(), memory: vm.memory.clone() })
    }

    pub(crate) fn fd(&self) -> MutexGuard<'_, VcpuFd> {
        sys::lock(&self.fd)
    }

    pub(super) fn probe(&self) -> VcpuProbe {
        VcpuProbe { kvm: StatsFile::open(&*self.fd()), to_vmm: Arc::clone(&self.exits) }
    }

    /// Starts paused, and obeys messages until the VM ends.
    pub(super) fn run(self, inbox: &mpsc::Receiver<Message>, context: &VcpuContext) {
        let wait = || inbox.recv().unwrap_or(Message::Exit);
        let mut message = wait();
        loop {
            message = match message {
                Message::Pause(pending) => {
                    drop(pending);
                    wait()
                }
                Message::Resume => match self.run_guest(inbox, context) {
                    Ok(next) => next,
                    Err(end) => return context.ending.declare(end),
                },
                Message::Exit => return,
            };
        }
    }

    /// Runs the guest until there is a message, or the VM ends.
    fn run_guest(
        &self,
        inbox: &mpsc::Receiver<Message>,
        context: &VcpuContext,
    ) -> Result<Message, End> {
        (context.before_resume)();
        let fd = &mut *self.fd();
        arch::notify_resume(fd);
        while context.ending.get().is_none() {
            match fd.run().map(|exit| context.platform.serve(exit, &self.exits)) {
                Ok(ExitAction::Done) => {}
                Ok(ExitAction::PhaseMark(mark)) => context.meter.mark_phase(mark, self.index),
                Ok(ExitAction::Other(VcpuExit::Shutdown)) => return Err(End::TripleFault),
                Ok(ExitAction::Other(VcpuExit::MemoryFault { .. })) => {
                    return Err(self.missing_page());
                }
                Ok(ExitAction::Other(exit)) => {
                    let problem = format!("KVM cannot go on ({exit:x?})");
                    return Err(self.failure(fd, &problem));
                }
                Err(error) if error.errno() == libc::EINTR => {
                    context.meter.drain_if_behind(self.index);
                    self.take_signal(fd)?;
                    if let Ok(message) = inbox.try_recv() {
                        return Ok(message);
                    }
                }
                Err(error) if error.errno() == libc::EFAULT => return Err(self.missing_page()),
                // The guest has started a processor that was waiting for that.
                Err(error) if error.errno() == libc::EAGAIN && self.index != 0 => {}
                // Since Linux 6.13 the first `KVM_RUN` starts a thread, which counts against the limits.
                Err(error) if error.errno() == libc::EAGAIN => {
                    let limits = "`ulimit -u` and the cgroup's pids.max";
                    return Err(End::failed(format!(
                        "cannot start vcpu0: {error}; check {limits}"
                    )));
                }
                Err(error) => return Err(self.failure(fd, &format!("KVM_RUN failed: {error}"))),
            }
        }
        Ok(Message::Exit)
    }

    fn take_signal(&self, fd: &VcpuFd) -> Result<(), End> {
        match signals::take() {
            None | Some(Interruption::Kick) => Ok(()),
            Some(Interruption::Timer) => self.check_for_lost_page(fd),
            Some(Interruption::MemoryFailure) => Err(End::failed(format!(
                "vCPU {}: the host's memory has an uncorrectable error in a page of the guest's; \
                 the host's `dmesg` names the page",
                self.index
            ))),
            Some(Interruption::BusError) => {
                Err(End::failed(format!("vCPU {} received SIGBUS", self.index)))
            }
        }
    }

    fn check_for_lost_page(&self, fd: &VcpuFd) -> Result<(), End> {
        // SAFETY: this model has created the vCPU.
        match unsafe { self.model.awaits_lost_page(fd, &self.memory) } {
            Ok(false) => Ok(()),
            Ok(true) => Err(self.missing_page()),
            Err(error) => Err(self.failure(fd, &format!("cannot read its registers: {error}"))),
        }
    }

    /// KVM has no way to fail one access, and made-up zeroes would hide the loss.
    fn missing_page(&self) -> End {
        End::failed(format!(
            "vCPU {} touched a page that the host cannot give it: a file that it maps by DAX or \
             pmem was truncated, is read-only or is on a full disk",
            self.index
        ))
    }

    fn failure(&self, fd: &VcpuFd, problem: &str) -> End {
        let place = arch::instruction_pointer(fd).map(|address| format!(" at {address:#x}"));
        let hint = match arch::virtualization() {
            Virtualization::Software => {
                "; this host has no hardware virtualization, which Linux guests need"
            }
            _ => "",
        };
        End::failed(format!("vCPU {}{}: {problem}{hint}", self.index, place.unwrap_or_default()))
    }
}
