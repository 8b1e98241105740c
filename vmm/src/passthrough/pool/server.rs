//! Lends the groups, takes them back and prepares them again.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::UCred;
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use turnstile_devices::vfio::{self, Address, HostDevice};
use turnstile_init::protocol;
use turnstile_sys as sys;

use super::stock::Stock;
use super::wire::{self, LIMIT, Reply, Request, VERSION};
use crate::Error;
use crate::passthrough::memlock;

/// Refilling waits for a lull of this length, so that it takes nothing from VMs that are starting.
/// It is also how often a group that could not be prepared is tried again.
const LULL: Duration = Duration::from_millis(500);

/// Most of a preparation is the wait for a reset.
const PREPARED_AT_ONCE: usize = 8;

/// A failure that may lie late in a preparation is costly to repeat.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// What a pool holds, and for whom.
pub struct Options {
    /// Its devices.
    pub addresses: Vec<String>,
    /// The memory that goes with each group.
    pub ram_bytes: Option<u64>,
    /// How many groups it keeps ready at most.
    pub ready: usize,
    /// The users who may borrow, besides root and its own.
    pub allowed: Vec<u32>,
}

/// What has become of a device.
#[derive(Clone)]
pub enum Event {
    /// Preparing it took this long.
    Ready(Duration),
    /// To this process.
    Lent(i32),
    /// Its borrower has gone.
    Returned,
    /// It cannot be prepared, for a reason other than the last.
    Failed(String),
}

/// The service.
pub struct Pool {
    units: Vec<Unit>,
    options: Options,
    ready: AtomicUsize,
    log: SyncSender<(Address, Event)>,
}

/// One IOMMU group.
struct Unit {
    number: u32,
    addresses: Vec<Address>,
    /// Held while the group is prepared, so that a VM that asks meanwhile waits for that.
    state: Mutex<State>,
}

enum State {
    /// With why it could not be prepared, if that was tried, and when to try again.
    Closed(Option<(String, Instant)>),
    Ready(Stock),
    Lent(Arc<UnixStream>),
}

impl Pool {
    /// Checks the devices, and opens none yet. What does not fit in `log` is dropped.
    pub fn new(options: Options, log: SyncSender<(Address, Event)>) -> Result<Self, Error> {
        let mut groups = BTreeMap::<u32, Vec<Address>>::new();
        for text in &options.addresses {
            let refuse = |problem: &dyn std::fmt::Display| {
                Error::setting("pool", format!("{text}: {problem}"))
            };
            let host =
                text.parse().and_then(HostDevice::inspect).map_err(|error| refuse(&error))?;
            let members = groups.entry(host.group).or_default();
            if members.contains(&host.address) {
                return Err(refuse(&"it is given twice"));
            } else if !host.can_reset {
                return Err(refuse(
                    &"it cannot be reset, so it would keep one VM's state for the next",
                ));
            }
            members.push(host.address);
        }
        // What it has lent stays on its own account.
        let pinned = options.ram_bytes.unwrap_or(0).saturating_mul(groups.len() as u64);
        memlock::check(pinned).map_err(|problem| Error::setting("--memory", problem))?;
        let unit = |(number, addresses)| Unit {
            number,
            addresses,
            state: Mutex::new(State::Closed(None)),
        };
        let units = groups.into_iter().map(unit).collect();
        Ok(Self { units, options, ready: AtomicUsize::new(0), log })
    }

    /// Fills itself, and serves in the background until the process ends.
    pub fn serve(self, listener: UnixListener) -> io::Result<()> {
        let (pool, (activity, activities)) = (Arc::new(self), mpsc::channel());
        let refiller = Arc::clone(&pool);
        sys::spawn("refill".into(), move || refiller.keep_filled(&activities))?;
        sys::spawn("accept".into(), move || {
            loop {
                let Ok((vm, _)) = listener.accept().inspect_err(|_| thread::sleep(LULL)) else {
                    continue;
                };
                // Before it costs a thread.
                let Some(peer) = pool.admit(&vm) else { continue };
                let (pool, activity) = (Arc::clone(&pool), activity.clone());
                // Whatever fails, the VM sees the connection close, and goes the slow way.
                let _ =
                    sys::spawn("lease".into(), move || pool.lend(&Arc::new(vm), peer, &activity));
            }
        })
        .map(drop)
    }

    fn admit(&self, vm: &UnixStream) -> Option<UCred> {
        let peer = socket_peercred(vm).ok()?;
        let uid = peer.uid.as_raw();
        if peer.uid.is_root() || peer.uid == geteuid() || self.options.allowed.contains(&uid) {
            return Some(peer);
        }
        let _ =
            wire::send_reply(vm, &Reply::Refused(format!("it was not given --allow {uid}")), &[]);
        None
    }

    fn lend(&self, vm: &Arc<UnixStream>, peer: UCred, activity: &Sender<()>) -> io::Result<()> {
        let answer = |reply| wire::send_reply(vm, &reply, &[]);
        vm.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        if protocol::receive::<u32>(&**vm, LIMIT)? != VERSION {
            return answer(Reply::Refused("it is another version of Turnstile; restart it".into()));
        }
        let request: Request = protocol::receive(&**vm, LIMIT)?;
        vm.set_read_timeout(None)?;
        let has_it =
            |unit: &&Unit| unit.addresses.iter().any(|it| it.to_string() == request.address);
        let Some(unit) = self.units.iter().find(has_it) else { return answer(Reply::Unknown) };
        let _ = activity.send(());

        let mut state = sys::lock(&unit.state);
        let before = match &*state {
            State::Lent(other) if !has_hung_up(other) => return answer(Reply::Taken),
            _ => std::mem::replace(&mut *state, State::Lent(Arc::clone(vm))),
        };
        drop(state);
        let sent = match before {
            State::Ready(stock) => {
                self.ready.fetch_sub(1, Relaxed);
                stock.hand_over(vm, request.ram_bytes)
            }
            // The borrower may have no way of its own to the group.
            _ => match Stock::prepare(unit.number, &[], None) {
                Ok(group_alone) => group_alone.hand_over(vm, None),
                Err(_) => answer(Reply::Unready),
            },
        };
        if sent.is_ok() {
            self.announce(unit, &Event::Lent(peer.pid.as_raw_nonzero().get()));
            // A VM says no more, so this returns when it has gone.
            let _ = (&**vm).read(&mut [0]);
            self.announce(unit, &Event::Returned);
        }
        let mut state = sys::lock(&unit.state);
        if matches!(&*state, State::Lent(borrower) if Arc::ptr_eq(borrower, vm)) {
            *state = State::Closed(None);
        }
        let _ = activity.send(());
        sent
    }

    fn keep_filled(&self, activities: &Receiver<()>) {
        loop {
            if self.fill() && activities.recv().is_err() {
                return;
            }
            // A pool that is never left in peace must refill all the same.
            let latest = Instant::now() + 10 * LULL;
            while activities.recv_timeout(LULL) != Err(RecvTimeoutError::Timeout)
                && Instant::now() < latest
            {}
        }
    }

    /// Returns whether nothing is left to try again.
    fn fill(&self) -> bool {
        let next = AtomicUsize::new(0);
        let work = || {
            let units = std::iter::from_fn(|| self.units.get(next.fetch_add(1, Relaxed)));
            units.filter(|unit| !self.prepare(unit)).count() == 0
        };
        thread::scope(|scope| {
            let helpers = (1..PREPARED_AT_ONCE.min(self.options.ready).min(self.units.len()))
                .filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok());
            let helpers: Vec<_> = helpers.collect();
            helpers
                .into_iter()
                .fold(work(), |is_done, helper| helper.join().unwrap_or(false) & is_done)
        })
    }

    /// Returns false if it should have been prepared, and could not be.
    fn prepare(&self, unit: &Unit) -> bool {
        let mut state = sys::lock(&unit.state);
        let State::Closed(last_failure) = &mut *state else { return true };
        if last_failure.as_ref().is_some_and(|(_, retry_at)| Instant::now() < *retry_at) {
            return false;
        }
        let one_more = |ready| (ready < self.options.ready).then_some(ready + 1);
        if self.ready.fetch_update(Relaxed, Relaxed, one_more).is_err() {
            return true;
        }
        let start = Instant::now();
        match Stock::prepare(unit.number, &unit.addresses, self.options.ram_bytes) {
            Ok(stock) => {
                *state = State::Ready(stock);
                self.announce(unit, &Event::Ready(start.elapsed()));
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
                    self.announce(unit, &Event::Failed(reason));
                }
                false
            }
        }
    }

    fn announce(&self, unit: &Unit, event: &Event) {
        unit.addresses
            .iter()
            .for_each(|address| drop(self.log.try_send((*address, event.clone()))));
    }
}

fn has_hung_up(vm: &UnixStream) -> bool {
    poll(&mut [PollFd::new(vm, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
}
