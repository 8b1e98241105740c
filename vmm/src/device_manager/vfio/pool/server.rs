//! Lends the groups, takes them back and prepares them again.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use log::debug;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::UCred;
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use turnstile_devices::vfio::{self, Address, HostDevice, Interface};
use turnstile_sys::{self as sys, descriptors, frame};

use super::prepared::PreparedGroup;
use super::wire::{MAX_MESSAGE_BYTES, Reply, Request, VERSION};
use crate::device_manager::vfio::memlock;
use crate::error::Error;

/// Refilling waits for this long without a request, so that it takes nothing from VMs that are starting.
/// A group that could not be prepared is tried again as often.
const IDLE_TIME: Duration = Duration::from_millis(500);

/// Most of a preparation is the wait for a reset.
const MAX_PREPARED_AT_ONCE: usize = 8;

/// A failure that may lie late in a preparation is costly to repeat.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// What a pool holds, and for whom.
pub struct Options {
    /// The addresses of the devices.
    pub addresses: Vec<String>,
    /// The memory that goes with each group.
    pub ram_bytes: Option<u64>,
    /// How many groups are kept ready at most.
    pub ready: usize,
    /// The users who may borrow, besides root and the pool's own.
    pub allowed: Vec<u32>,
}

/// What has become of a device.
#[derive(Clone)]
pub enum Event {
    /// Preparing the device took this long.
    Ready(Duration),
    /// The device is lent to the process with this ID.
    Lent(i32),
    /// The borrower has gone.
    Returned,
    /// The device cannot be prepared, for a reason other than the last.
    Failed(String),
}

/// The server behind `turnstile pool`, which leases IOMMU groups to VMs.
pub struct Pool {
    groups: Vec<PoolGroup>,
    options: Options,
    ready: AtomicUsize,
    log: SyncSender<(Address, Event)>,
}

/// One IOMMU group.
struct PoolGroup {
    members: Vec<HostDevice>,
    /// Held while the group is prepared, so that a VM that asks meanwhile waits for that.
    state: Mutex<State>,
}

enum State {
    /// Holds why the last preparation failed, if it did, and when to try again.
    Closed(Option<(String, Instant)>),
    Ready(PreparedGroup),
    Lent(Arc<UnixStream>),
}

impl Pool {
    /// Checks the devices, and opens none yet. What does not fit in `log` is dropped.
    pub fn new(options: Options, log: SyncSender<(Address, Event)>) -> Result<Self, Error> {
        let mut members_by_group = BTreeMap::<u32, Vec<HostDevice>>::new();
        for text in &options.addresses {
            let refuse = |problem: &dyn std::fmt::Display| {
                Error::setting("pool", format!("{text}: {problem}"))
            };
            let host =
                text.parse().and_then(HostDevice::inspect).map_err(|error| refuse(&error))?;
            let members = members_by_group.entry(host.group).or_default();
            if members.iter().any(|member| member.address == host.address) {
                return Err(refuse(&"it is given twice"));
            } else if !host.can_reset {
                return Err(refuse(
                    &"it cannot be reset, so it would keep one VM's state for the next",
                ));
            }
            members.push(host);
        }
        // The pool's limit covers all that it pins, lent or not.
        let pinned = options.ram_bytes.unwrap_or(0).saturating_mul(members_by_group.len() as u64);
        if let Some(first) = members_by_group.values().flatten().next() {
            memlock::check(pinned, Interface::for_device(first))
                .map_err(|problem| Error::setting("--memory", problem))?;
        }
        let group = |members| PoolGroup { members, state: Mutex::new(State::Closed(None)) };
        let groups = members_by_group.into_values().map(group).collect();
        Ok(Self { groups, options, ready: AtomicUsize::new(0), log })
    }

    /// Prepares the groups, and serves in the background until the process ends.
    pub fn serve(self, listener: UnixListener) -> io::Result<()> {
        let pool = Arc::new(self);
        let (activity, activities) = mpsc::channel();
        let refiller = Arc::clone(&pool);
        sys::spawn("refill".into(), move || refiller.keep_filled(&activities))?;
        sys::spawn("accept".into(), move || {
            loop {
                if let Err(error) = pool.accept(&listener, &activity) {
                    debug!("cannot serve a VM, which then starts the slow way: {error}");
                    thread::sleep(IDLE_TIME);
                }
            }
        })?;
        Ok(())
    }

    /// Gives the next VM that connects a thread, if its user may borrow.
    fn accept(self: &Arc<Self>, listener: &UnixListener, activity: &Sender<()>) -> io::Result<()> {
        let (vm, _) = listener.accept()?;
        let peer = socket_peercred(&vm)?;
        let uid = peer.uid.as_raw();
        if !(peer.uid.is_root() || peer.uid == geteuid() || self.options.allowed.contains(&uid)) {
            let refusal = Reply::Refused(format!("it was not given --allow {uid}"));
            // A VM that has hung up needs no reason.
            let _ = descriptors::send_message(&vm, &refusal, &[]);
            return Ok(());
        }
        let pool = Arc::clone(self);
        let activity = activity.clone();
        sys::spawn("lease".into(), move || {
            if let Err(error) = pool.lease_group(&Arc::new(vm), peer, &activity) {
                debug!("cannot lend to process {}: {error}", peer.pid.as_raw_nonzero());
            }
        })?;
        Ok(())
    }

    fn lease_group(
        &self,
        vm: &Arc<UnixStream>,
        peer: UCred,
        activity: &Sender<()>,
    ) -> io::Result<()> {
        let answer = |reply| descriptors::send_message(vm, &reply, &[]);
        vm.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        if frame::receive::<u32>(&**vm, MAX_MESSAGE_BYTES)? != VERSION {
            return answer(Reply::Refused("it is another version of Turnstile; restart it".into()));
        }
        let request: Request = frame::receive(&**vm, MAX_MESSAGE_BYTES)?;
        vm.set_read_timeout(None)?;
        let has_it = |group: &&PoolGroup| {
            group.members.iter().any(|it| it.address.to_string() == request.address)
        };
        let Some(group) = self.groups.iter().find(has_it) else { return answer(Reply::Unknown) };
        // The send fails only if the refilling thread has gone, and nothing is left to delay.
        let _ = activity.send(());

        let mut state = sys::lock(&group.state);
        let before = match &*state {
            State::Lent(other) if !has_hung_up(other) => return answer(Reply::Taken),
            _ => std::mem::replace(&mut *state, State::Lent(Arc::clone(vm))),
        };
        drop(state);
        let sent = match before {
            State::Ready(prepared) => {
                self.ready.fetch_sub(1, Relaxed);
                prepared.hand_over(vm, request.ram_bytes)
            }
            // The borrower may have no way of its own to the group.
            _ => match PreparedGroup::hold(&group.members) {
                Ok(group_alone) => group_alone.hand_over(vm, None),
                Err(_) => answer(Reply::Unready),
            },
        };
        if sent.is_ok() {
            self.announce(group, &Event::Lent(peer.pid.as_raw_nonzero().get()));
            // A VM says no more, so this returns when it has gone, whether with an error or not.
            let _ = (&**vm).read(&mut [0]);
            self.announce(group, &Event::Returned);
        }
        let mut state = sys::lock(&group.state);
        if matches!(&*state, State::Lent(borrower) if Arc::ptr_eq(borrower, vm)) {
            *state = State::Closed(None);
        }
        // The send fails only if the refilling thread has gone, and nothing is left to wake.
        let _ = activity.send(());
        sent
    }

    fn keep_filled(&self, activities: &Receiver<()>) {
        loop {
            if self.fill() && activities.recv().is_err() {
                return;
            }
            // A pool that is never idle must refill all the same.
            let latest = Instant::now() + 10 * IDLE_TIME;
            while activities.recv_timeout(IDLE_TIME) != Err(RecvTimeoutError::Timeout)
                && Instant::now() < latest
            {}
        }
    }

    /// Returns whether nothing is left to try again.
    fn fill(&self) -> bool {
        let next = AtomicUsize::new(0);
        let work = || {
            let groups = std::iter::from_fn(|| self.groups.get(next.fetch_add(1, Relaxed)));
            groups.filter(|group| !self.prepare(group)).count() == 0
        };
        thread::scope(|scope| {
            let threads = MAX_PREPARED_AT_ONCE.min(self.options.ready).min(self.groups.len());
            // This thread does the share of any helper that cannot start.
            let helpers: Vec<_> = (1..threads)
                .filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok())
                .collect();
            let mut is_done = work();
            for helper in helpers {
                is_done &= helper.join().unwrap_or(false);
            }
            is_done
        })
    }

    /// Returns false if the group should have been prepared, and could not be.
    fn prepare(&self, group: &PoolGroup) -> bool {
        let mut state = sys::lock(&group.state);
        let State::Closed(last_failure) = &mut *state else { return true };
        if last_failure.as_ref().is_some_and(|(_, retry_at)| Instant::now() < *retry_at) {
            return false;
        }
        let one_more = |ready| if ready < self.options.ready { Some(ready + 1) } else { None };
        if self.ready.fetch_update(Relaxed, Relaxed, one_more).is_err() {
            return true;
        }
        let start = Instant::now();
        match PreparedGroup::prepare(&group.members, self.options.ram_bytes) {
            Ok(prepared) => {
                *state = State::Ready(prepared);
                self.announce(group, &Event::Ready(start.elapsed()));
                true
            }
            Err(error) => {
                self.ready.fetch_sub(1, Relaxed);
                let (reason, pause) = match error {
                    vfio::Error::Busy => {
                        ("another process has its IOMMU group".into(), Duration::ZERO)
                    }
                    error => (error.to_string(), PAUSE_AFTER_FAILURE),
                };
                let before = last_failure.replace((reason.clone(), Instant::now() + pause));
                if before.is_none_or(|(earlier, _)| earlier != reason) {
                    self.announce(group, &Event::Failed(reason));
                }
                false
            }
        }
    }

    fn announce(&self, group: &PoolGroup, event: &Event) {
        for member in &group.members {
            // A reader that has fallen behind must not hold up a VM.
            let _ = self.log.try_send((member.address, event.clone()));
        }
    }
}

fn has_hung_up(vm: &UnixStream) -> bool {
    poll(&mut [PollFd::new(vm, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
}
