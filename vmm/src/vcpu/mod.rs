//! The thread of one vCPU: it runs the guest, and serves the exits that KVM passes on.

mod signals;

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::JoinHandle;

use kvm_ioctls::{VcpuExit, VcpuFd};
use rustix::thread::{Pid, gettid};
use signals::{CpuTimer, Interruption};
pub(crate) use signals::{KICK, Kicker};
use turnstile_devices::GuestRam;
use turnstile_sys::threads::{Role, Threads};

use crate::arch::cpu::Template;
use crate::arch::instruction::Registers;
use crate::arch::layout::{BOOT_TIMER, HAS_BOOTED, PHASE_PORT};
use crate::arch::lost_page;
use crate::arch::vectors::Vectors;
use crate::brake::Brake;
use crate::end::EndLatch;
use crate::kvm::KvmVm;
use crate::kvm::stats::StatsFile;
use crate::machine::Buses;
use crate::meter::{Meter, VcpuProbe, VmmExits};
use crate::{End, Virtualization};

/// A vCPU that is set up and has not run yet.
pub(crate) struct Vcpu {
    index: u8,
    fd: VcpuFd,
    exits: Arc<VmmExits>,
    memory: GuestRam,
    xsave_len: u32,
}

/// Ends the VM when dropped, and waits for the thread.
pub(crate) struct VcpuThread {
    thread: Option<JoinHandle<()>>,
    id: Arc<OnceLock<Pid>>,
    gate: Option<mpsc::SyncSender<Arc<Meter>>>,
    latch: Arc<EndLatch>,
    /// Paces the checks for a lost page, if the guest has a window.
    timer: Option<CpuTimer>,
}

impl Vcpu {
    pub(crate) fn new(vm: &KvmVm, index: u8, template: &Template) -> io::Result<Self> {
        let fd = vm.fd.create_vcpu(index.into())?;
        template.apply(&fd, index)?;
        signals::unblock_in_guest(&fd)?;
        Ok(Self {
            index,
            fd,
            exits: Arc::default(),
            memory: vm.memory.clone(),
            xsave_len: template.xsave_len,
        })
    }

    pub(crate) fn fd(&self) -> &VcpuFd {
        &self.fd
    }

    pub(crate) fn into_fd(self) -> VcpuFd {
        self.fd
    }

    pub(crate) fn probe(&self) -> VcpuProbe {
        VcpuProbe { kvm: StatsFile::open(&self.fd), to_vmm: Arc::clone(&self.exits) }
    }

    /// Starts the thread, which waits to be let into the guest. Its tracer can then miss no exit.
    pub(crate) fn spawn(
        mut self,
        threads: &Threads,
        buses: Arc<Buses>,
        brake: Arc<Brake>,
        latch: Arc<EndLatch>,
    ) -> io::Result<VcpuThread> {
        let (id, (gate, opened)) = (Arc::new(OnceLock::new()), mpsc::sync_channel::<Arc<Meter>>(1));
        let (own_id, own_latch) = (Arc::clone(&id), Arc::clone(&latch));
        let has_windows = self.memory.has_windows();
        let thread = threads.spawn(format!("vcpu{}", self.index), Role::Vcpu, move || {
            own_id.get_or_init(gettid);
            let Ok(meter) = opened.recv() else { return };
            own_latch.guard(|| {
                while own_latch.get().is_none() {
                    if let Err(end) = self.run_once(&buses, &brake, &meter) {
                        own_latch.declare(end);
                    }
                }
            });
        })?;
        let mut vcpu =
            VcpuThread { thread: Some(thread), id, gate: Some(gate), latch, timer: None };
        if has_windows {
            vcpu.timer = Some(CpuTimer::start(vcpu.id(), lost_page::CHECK_PERIOD)?);
        }
        Ok(vcpu)
    }

    fn run_once(&mut self, buses: &Buses, brake: &Brake, meter: &Meter) -> Result<(), End> {
        let pass = brake.pass();
        if pass.has_waited {
            // Linux's watchdogs then excuse the gap. It fails if the guest uses no kvm-clock.
            let _ = self.fd.kvmclock_ctrl();
        }
        let exit = self.fd.run();
        drop(pass);
        match exit {
            Ok(VcpuExit::IoIn(port, data)) => {
                self.exits.io.add(1);
                buses.ports.read(port.into(), data);
            }
            Ok(VcpuExit::IoOut(PHASE_PORT, &[mark, ..])) => {
                self.exits.io.add(1);
                meter.mark_phase(mark, self.index);
            }
            Ok(VcpuExit::IoOut(port, data)) => {
                self.exits.io.add(1);
                buses.ports.write(port.into(), data);
            }
            Ok(VcpuExit::MmioRead(address, data)) => {
                self.exits.mmio.add(1);
                buses.memory.read(address, data);
            }
            Ok(VcpuExit::MmioWrite(BOOT_TIMER, &[HAS_BOOTED])) => {
                self.exits.mmio.add(1);
                buses.boot_timer.raise();
            }
            Ok(VcpuExit::MmioWrite(address, data)) => {
                self.exits.mmio.add(1);
                buses.memory.write(address, data);
            }
            Ok(VcpuExit::Shutdown) => return Err(End::TripleFault),
            Ok(VcpuExit::MemoryFault { .. }) => return Err(self.missing_page()),
            Err(error) if error.errno() == libc::EFAULT => return Err(self.missing_page()),
            Ok(exit) => {
                let exit = format!("KVM cannot go on ({exit:x?})");
                return Err(self.failure(&exit));
            }
            Err(error) if error.errno() == libc::EINTR => self.take_signal(meter)?,
            // A waiting processor was started.
            Err(error) if error.errno() == libc::EAGAIN && self.index != 0 => {}
            // Since Linux 6.13 the first `KVM_RUN` starts a thread, which counts against the limits.
            Err(error) if error.errno() == libc::EAGAIN => {
                let limits = "`ulimit -u` and the cgroup's pids.max";
                return Err(End::failed(format!("cannot start vcpu0: {error}; check {limits}")));
            }
            Err(error) => return Err(self.failure(&format!("KVM_RUN failed: {error}"))),
        }
        Ok(())
    }

    fn take_signal(&self, meter: &Meter) -> Result<(), End> {
        meter.relieve_tracer(self.index);
        match signals::take() {
            None | Some(Interruption::Kick) => Ok(()),
            Some(Interruption::Timer) => self.check_for_lost_page(),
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

    fn check_for_lost_page(&self) -> Result<(), End> {
        let registers = self
            .registers()
            .map_err(|error| self.failure(&format!("cannot read its registers: {error}")))?;
        if lost_page::is_awaited(registers, &self.memory) {
            return Err(self.missing_page());
        }
        Ok(())
    }

    fn registers(&self) -> io::Result<Registers> {
        // SAFETY: the length is that of the template which set this vCPU's CPUID.
        let vectors = unsafe { Vectors::of(&self.fd, self.xsave_len) }?;
        Ok(Registers { general: self.fd.get_regs()?, special: self.fd.get_sregs()?, vectors })
    }

    /// KVM has no way to fail one access, and made-up zeroes would hide the loss.
    fn missing_page(&self) -> End {
        End::failed(format!(
            "vCPU {} touched a page that the host cannot give it: a file that it maps by DAX or \
             pmem was truncated, is read-only or is on a full disk",
            self.index
        ))
    }

    fn failure(&self, what: &str) -> End {
        let place = self.fd.get_regs().map_or(String::new(), |regs| format!(" at {:#x}", regs.rip));
        let hint = if Virtualization::of_this_processor() != Virtualization::Software {
            ""
        } else {
            "; this host has no hardware virtualization, which Linux guests need"
        };
        End::failed(format!("vCPU {}{place}: {what}{hint}", self.index))
    }
}

impl VcpuThread {
    pub(crate) fn id(&self) -> Pid {
        *self.id.wait()
    }

    /// Lets the vCPU into the guest.
    pub(crate) fn release(&mut self, meter: &Arc<Meter>) {
        // The thread does not end before it has heard from the gate.
        let _ = self.gate.take().map(|gate| gate.send(Arc::clone(meter)));
    }

    /// Makes the thread look at the latch.
    pub(crate) fn kick(&self) {
        if let Some(thread) = &self.thread {
            // SAFETY: joining it would have taken the handle.
            unsafe { Kicker(thread.as_pthread_t()).kick() };
        }
    }
}

impl Drop for VcpuThread {
    fn drop(&mut self) {
        self.latch.declare(End::Stopped);
        self.gate = None;
        self.kick();
        // The latch has the news of a panic.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
