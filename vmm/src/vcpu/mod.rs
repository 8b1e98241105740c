//! The vCPUs of a VM. Each has a thread, which [`Vcpus`] drives by messages.

mod signals;
mod thread;

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use kvm_ioctls::VcpuFd;
use rustix::thread::Pid;
use signals::CpuTimer;
use thread::Message;
pub(crate) use thread::{Vcpu, VcpuContext};
use turnstile_sys::threads::ReservedThread;
use turnstile_sys::{self as sys, Event};

use crate::End;
use crate::arch::{CpuModel, SavedKvm};
use crate::end::EndLatch;
use crate::kvm::{KICK, KvmVm, SpareVcpu};

/// The CPU time that a vCPU uses from one check for a lost page to the next.
const LOST_PAGE_CHECK_PERIOD: Duration = Duration::from_millis(100);

/// A VM's vCPUs, before they have threads.
pub(crate) struct NewVcpus {
    pub(crate) all: Vec<Vcpu>,
    pub(crate) registers: Registers,
}

/// The way to the state of all vCPUs, while none of them runs.
pub(crate) struct Registers {
    vm: Arc<KvmVm>,
    model: Arc<CpuModel>,
    fds: Vec<Arc<Mutex<VcpuFd>>>,
}

/// Creates `count` vCPUs, and the spare one if a device needs it.
pub(crate) fn create(
    model: CpuModel,
    vm: &Arc<KvmVm>,
    count: u8,
    spare: SpareVcpu,
) -> io::Result<NewVcpus> {
    let model = Arc::new(model);
    let all: Vec<_> =
        (0..count).map(|index| Vcpu::new(vm, index, &model)).collect::<io::Result<_>>()?;
    spare.provide(vm, || model.create_vcpu(&vm.fd, count))?;
    let fds = all.iter().map(|vcpu| Arc::clone(&vcpu.fd)).collect();
    Ok(NewVcpus { all, registers: Registers { vm: Arc::clone(vm), model, fds } })
}

impl Registers {
    pub(crate) fn save(&self) -> io::Result<SavedKvm> {
        // SAFETY: the model has created the vCPUs.
        self.with_fds(|fds| unsafe { SavedKvm::read(&self.vm.fd, &self.model, fds) })
    }

    pub(crate) fn restore(&self, saved: &SavedKvm) -> io::Result<()> {
        self.with_fds(|fds| saved.write(&self.vm.fd, &self.model, fds))
    }

    fn with_fds<T>(&self, work: impl FnOnce(&[&VcpuFd]) -> T) -> T {
        let locked: Vec<_> = self.fds.iter().map(|fd| sys::lock(fd)).collect();
        work(&locked.iter().map(|fd| &**fd).collect::<Vec<_>>())
    }
}

/// The threads of a VM's vCPUs. Dropping this stops them.
pub(crate) struct Vcpus {
    /// Held through a whole pause, so that a running vCPU has one message at most.
    state: Mutex<State>,
    pausing: Arc<Event>,
    ending: Arc<EndLatch>,
}

struct State {
    handles: Vec<Handle>,
    is_paused: bool,
}

struct Handle {
    thread: JoinHandle<()>,
    thread_id: Pid,
    messages: mpsc::Sender<Message>,
    /// Paces the checks for a lost page, if the guest has a window.
    timer: Option<CpuTimer>,
}

impl Vcpus {
    /// Starts the threads, paused. A tracer that is attached before they resume misses no exit.
    pub(crate) fn spawn(
        vcpus: Vec<Vcpu>,
        threads: Vec<ReservedThread>,
        context: VcpuContext,
    ) -> io::Result<Self> {
        context.meter.add_vcpus(vcpus.iter().map(Vcpu::probe).collect());
        let spawned = Self {
            state: Mutex::new(State { handles: Vec::new(), is_paused: true }),
            pausing: Arc::clone(&context.pausing),
            ending: Arc::clone(&context.ending),
        };
        for (index, (vcpu, thread)) in vcpus.into_iter().zip(threads).enumerate() {
            let (messages, inbox) = mpsc::channel();
            let has_windows = context.has_windows;
            let context = context.clone();
            let (thread, thread_id) = thread.run(move || {
                context.ending.guard(|| vcpu.run(&inbox, &context));
            })?;
            // The handle is listed first, so that the thread is joined if its timer fails.
            let handles = &mut sys::lock(&spawned.state).handles;
            handles.push(Handle { thread, thread_id, messages, timer: None });
            if has_windows {
                handles[index].timer = Some(CpuTimer::start(thread_id, LOST_PAGE_CHECK_PERIOD)?);
            }
        }
        Ok(spawned)
    }

    pub(crate) fn thread_ids(&self) -> Vec<Pid> {
        sys::lock(&self.state).handles.iter().map(|handle| handle.thread_id).collect()
    }

    /// Returns once every vCPU is out of the guest, and KVM has completed its last exit.
    ///
    /// The caller must hold no lock that a vCPU takes to serve an exit.
    pub(crate) fn pause(&self) {
        let mut state = sys::lock(&self.state);
        if state.is_paused {
            return;
        }
        self.pausing.raise();
        let (pending, all_paused) = mpsc::channel();
        for handle in &state.handles {
            handle.interrupt(Message::Pause(pending.clone()));
        }
        drop(pending);
        let Err(mpsc::RecvError) = all_paused.recv();
        self.pausing.take();
        state.is_paused = true;
        log::debug!("the vCPUs are paused");
    }

    /// Lets the vCPUs into the guest.
    pub(crate) fn resume(&self) {
        let mut state = sys::lock(&self.state);
        if state.is_paused {
            state.is_paused = false;
            for handle in &state.handles {
                handle.send(Message::Resume);
            }
            log::debug!("the vCPUs are running");
        }
    }

    /// Ends the VM, unless it has ended, and waits for the threads.
    pub(crate) fn stop(&self) {
        self.ending.declare(End::Stopped);
        let handles = &mut sys::lock(&self.state).handles;
        // All are told first, so that none runs on while another is waited for.
        for handle in handles.iter() {
            handle.interrupt(Message::Exit);
        }
        for handle in handles.drain(..) {
            // A thread that has panicked has ended the VM, with that as the reason.
            let _ = handle.thread.join();
        }
    }
}

impl Drop for Vcpus {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Handle {
    fn send(&self, message: Message) {
        // This fails only if the thread has seen the VM's end and left, which does for any message.
        let _ = self.messages.send(message);
    }

    /// Sends a message to a vCPU that may be in the guest.
    fn interrupt(&self, message: Message) {
        self.send(message);
        // SAFETY: the ID is valid until the thread is joined, which takes the handle.
        unsafe { libc::pthread_kill(self.thread.as_pthread_t(), KICK) };
    }
}
