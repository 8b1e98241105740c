//! The threads of one VM, and the CPU time that they have used.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fs, io, mem};

use rustix::thread::{Pid, gettid};

use crate::launcher::{self, Launcher};
pub use crate::sandbox::Role;
use crate::sandbox::Sandbox;

/// The kernel's account of a thread. The total is exact, and its parts are in clock ticks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuTime {
    /// All the time that the thread has run.
    pub total: Duration,
    /// The time spent in the monitor's own code.
    pub user: Duration,
    /// The time spent in the host's kernel.
    pub system: Duration,
    /// The time spent in the guest.
    pub guest: Duration,
}

/// A callback that gets the reason when the host lacks the threads, descriptors or memory to start a device.
///
/// Linux ignores `DEVICE_NEEDS_RESET`, and would wait for such a device for ever.
pub type StartFailureHandler = Box<dyn Fn(String) + Send>;

/// Starts threads and keeps their accounts. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Threads {
    accounts: Arc<Accounts>,
    launcher: Option<Arc<Launcher>>,
}

type Accounts = Mutex<BTreeMap<String, Account>>;

/// All the threads of one name, so that a guest that keeps resetting a device adds no entries.
#[derive(Debug, Default)]
struct Account {
    running: Vec<Pid>,
    ended: CpuTime,
}

type Work = Box<dyn FnOnce() + Send>;

/// A thread that has no work yet. Dropping this ends it.
#[derive(Debug)]
pub struct ReservedThread {
    work: Option<mpsc::SyncSender<Work>>,
    started: mpsc::Receiver<io::Result<JoinHandle<()>>>,
    confined: mpsc::Receiver<io::Result<Pid>>,
    /// The launcher joins its thread when its last owner goes, which must not be that thread.
    _threads: Threads,
}

/// Closes a thread's account however it ends.
struct Entry {
    threads: Threads,
    name: String,
    thread: Pid,
}

impl Threads {
    /// Each thread that [`Self::spawn`] starts will be in `sandbox` before it does its work.
    pub fn confined(sandbox: Sandbox) -> io::Result<Self> {
        Ok(Self { launcher: Some(Arc::new(Launcher::start(sandbox)?)), ..Self::default() })
    }

    /// Starts a thread that takes no signals, and is confined to `role` if there is a sandbox.
    pub fn spawn(
        &self,
        name: String,
        role: Role,
        work: impl FnOnce() + Send + 'static,
    ) -> io::Result<JoinHandle<()>> {
        if self.launcher.is_none() {
            return self.spawn_for_set_up(name, work);
        }
        self.reserve(name, role).run(work).map(|(thread, _)| thread)
    }

    /// Begins to start a thread as [`Self::spawn`] does, and returns at once. The thread confines
    /// itself while the caller goes on, and then waits for its work.
    pub fn reserve(&self, name: String, role: Role) -> ReservedThread {
        let threads = self.clone();
        let (report, confined) = mpsc::sync_channel(1);
        let (work, inbox) = mpsc::sync_channel::<Work>(1);
        let own_name = name.clone();
        let body = move || {
            let entry = threads.open_account(own_name);
            let entered = match &entry.threads.launcher {
                Some(launcher) => launcher.sandbox.narrow(role),
                None => Ok(()),
            };
            let may_work = entered.is_ok();
            if report.send(entered.map(|()| entry.thread)).is_ok()
                && may_work
                && let Ok(work) = inbox.recv()
            {
                work();
            }
        };
        let (reply, started) = mpsc::sync_channel(1);
        // The reply cannot be lost, because a `ReservedThread` always waits for it.
        let start = move || drop(reply.send(crate::spawn(name, body)));
        match &self.launcher {
            Some(launcher) => launcher.submit(start),
            None => start(),
        }
        ReservedThread { work: Some(work), started, confined, _threads: self.clone() }
    }

    /// Starts a thread with the caller's own rights, for work that the guest has no say in.
    pub fn spawn_for_set_up(
        &self,
        name: String,
        work: impl FnOnce() + Send + 'static,
    ) -> io::Result<JoinHandle<()>> {
        let threads = self.clone();
        crate::spawn(name.clone(), move || {
            let _entry = threads.open_account(name);
            work();
        })
    }

    /// Does `work` on a thread that may read `/proc` and `/sys`. `work` must not call this in turn.
    pub fn with_proc<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        match &self.launcher {
            Some(launcher) => launcher.ask(work),
            None => Ok(work()),
        }
    }

    /// The time so far by thread name, that of ended threads included. It needs `/proc`.
    pub fn times(&self) -> io::Result<Vec<(String, CpuTime)>> {
        let mut times = Vec::new();
        for (name, account) in crate::lock(&self.accounts).iter() {
            let mut time = account.ended;
            for &thread in &account.running {
                time = time.plus(CpuTime::of(thread)?);
            }
            times.push((name.clone(), time));
        }
        Ok(times)
    }

    fn open_account(self, name: String) -> Entry {
        let thread = gettid();
        crate::lock(&self.accounts).entry(name.clone()).or_default().running.push(thread);
        Entry { threads: self, name, thread }
    }
}

impl ReservedThread {
    /// Gives the thread its work. Returns its handle and its ID once it is confined.
    pub fn run(
        mut self,
        work: impl FnOnce() + Send + 'static,
    ) -> io::Result<(JoinHandle<()>, Pid)> {
        if let Some(inbox) = self.work.take() {
            // This fails only if the thread has, which is reported below.
            let _ = inbox.send(Box::new(work));
        }
        let thread = self.started.recv().map_err(|_| launcher::refused())??;
        let id = self.confined.recv().map_err(|_| launcher::refused())??;
        Ok((thread, id))
    }
}

impl Drop for ReservedThread {
    fn drop(&mut self) {
        let Some(inbox) = self.work.take() else { return };
        drop(inbox);
        if let Ok(Ok(thread)) = self.started.recv() {
            // The panic hook has reported a panic already.
            let _ = thread.join();
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let accounts = Arc::clone(&self.threads.accounts);
        let name = mem::take(&mut self.name);
        let thread = self.thread;
        // This fails only if the launcher has gone, and then no one can read the accounts.
        let _ = self.threads.with_proc(move || {
            if let Some(account) = crate::lock(&accounts).get_mut(&name) {
                account.running.retain(|other| *other != thread);
                account.ended = account.ended.plus(CpuTime::of(thread).unwrap_or_default());
            }
        });
    }
}

impl CpuTime {
    /// The time of all the threads of another process, until that is reaped. It needs no `/proc`.
    pub fn of_process(process: Pid) -> io::Result<Self> {
        // The kernel's CPUCLOCK_PROF, CPUCLOCK_VIRT and CPUCLOCK_SCHED.
        let [user_and_system, user, total] =
            [0, 1, 2].map(|kind| read_clock(!process.as_raw_nonzero().get() << 3 | kind));
        let user = user?;
        Ok(Self {
            total: total?,
            user,
            system: user_and_system?.saturating_sub(user),
            guest: Duration::ZERO,
        })
    }

    fn plus(self, other: Self) -> Self {
        Self {
            total: self.total + other.total,
            user: self.user + other.user,
            system: self.system + other.system,
            guest: self.guest + other.guest,
        }
    }

    fn of(thread: Pid) -> io::Result<Self> {
        let stat = fs::read_to_string(format!("/proc/self/task/{}/stat", thread.as_raw_nonzero()))?;
        let tick = Duration::from_nanos(1_000_000_000 / rustix::param::clock_ticks_per_second());
        // proc_pid_stat(5) counts from 1, and the name in field 2 may hold spaces.
        let field = |number: usize| {
            let ticks = stat.rsplit(") ").next()?.split(' ').nth(number - 3)?.parse().ok()?;
            tick.checked_mul(ticks)
        };
        let [Some(user_and_guest), Some(system), Some(guest)] = [14, 15, 43].map(field) else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        Ok(Self {
            total: cpu_clock(thread)?,
            user: user_and_guest.saturating_sub(guest),
            system,
            guest,
        })
    }
}

/// The scheduler's clock of one thread, as pthread_getcpuclockid(3) gives it.
pub fn cpu_clock_id(thread: Pid) -> libc::clockid_t {
    !thread.as_raw_nonzero().get() << 3 | 0b110
}

fn cpu_clock(thread: Pid) -> io::Result<Duration> {
    read_clock(cpu_clock_id(thread))
}

fn read_clock(clock: libc::clockid_t) -> io::Result<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    if unsafe { libc::clock_gettime(clock, &raw mut time) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(Duration::from_secs(time.tv_sec.unsigned_abs())
        + Duration::from_nanos(time.tv_nsec.unsigned_abs()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reserved_thread_does_the_work_that_it_gets_later_or_ends_without_any() {
        let threads = Threads::confined(Sandbox::new(None, &[]).unwrap()).unwrap();
        let [used, unused] = ["a", "b"].map(|name| threads.reserve(name.into(), Role::Control));
        let (report, worker) = mpsc::channel();
        let (thread, id) = used.run(move || report.send(gettid()).unwrap()).unwrap();
        assert_eq!(worker.recv(), Ok(id));
        thread.join().unwrap();
        drop(unused);
        let accounts = crate::lock(&threads.accounts);
        assert_eq!(Vec::from_iter(accounts.values().map(|it| it.running.len())), [0, 0]);
    }

    #[test]
    fn threads_of_one_name_add_up_after_they_have_ended() {
        const WORK: Duration = Duration::from_millis(30);
        let threads = Threads::default();
        for _ in 0..2 {
            let spin = || while cpu_clock(gettid()).unwrap() < WORK {};
            threads.spawn("a) b".into(), Role::Control, spin).unwrap().join().unwrap();
        }
        let [(name, time)] = &threads.times().unwrap()[..] else { panic!("expected one name") };
        assert_eq!((name.as_str(), time.guest), ("a) b", Duration::ZERO));
        assert!(
            time.total >= 2 * WORK && (WORK / 2..=time.total).contains(&(time.user + time.system)),
            "{time:?}"
        );
    }
}
