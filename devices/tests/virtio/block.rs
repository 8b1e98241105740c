//! What a disk does with requests that a driver may send.

use std::num::NonZeroU64;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use rustix::fs::{Advice, fadvise};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch};
use turnstile_devices::rate_limit::Rate;
use turnstile_devices::testing::{Buffer, DriverQueue, Used, Via, wait_until};
use turnstile_devices::virtio::Features;
use turnstile_devices::virtio::block::{Cache, Engine};
use vm_memory::{Address, GuestAddress};

use crate::rig::*;

const F_RO: u32 = 5;
const F_FLUSH: u32 = 9;

#[derive(Clone, Debug)]
enum Action {
    Read,
    Write(u8),
    Zero { unmap: bool },
    Flush,
    Evict,
}

/// An action on some sectors, with its bytes misaligned and cut into descriptors anyhow.
#[derive(Clone, Debug)]
struct Step {
    action: Action,
    sector: u16,
    sectors: u16,
    misalign: u8,
    cuts: Vec<prop::sample::Index>,
    indirect: bool,
}

fn step() -> impl Strategy<Value = Step> {
    let action = prop_oneof![
        3 => Just(Action::Read),
        3 => any::<u8>().prop_map(Action::Write),
        1 => any::<bool>().prop_map(|unmap| Action::Zero { unmap }),
        1 => Just(Action::Flush),
        1 => Just(Action::Evict),
    ];
    let framing =
        (prop_oneof![Just(0), any::<u8>()], vec(any::<prop::sample::Index>(), 0..6), any::<bool>());
    (action, 0..1000_u16, prop_oneof![1..16_u16, 1..1000_u16], framing).prop_map(
        |(action, sector, sectors, (misalign, cuts, indirect))| Step {
            action,
            sector,
            sectors,
            misalign,
            cuts,
            indirect,
        },
    )
}

impl Step {
    fn cut(&self, whole: Buffer) -> impl Iterator<Item = Buffer> {
        let at = |cut: &prop::sample::Index| u32::try_from(cut.index(whole.len as usize)).unwrap();
        let mut ends: Vec<_> = self.cuts.iter().map(at).chain([whole.len]).collect();
        ends.sort_unstable();
        let mut start = 0;
        ends.into_iter().map(move |end| {
            let start = std::mem::replace(&mut start, end);
            Buffer { address: whole.address.unchecked_add(start.into()), len: end - start, ..whole }
        })
    }

    /// Sends the header and `output` as one run of bytes, and takes `input_len` and the status as another.
    fn exchange(&self, rig: &mut Rig, kind: u32, output: &[u8], input_len: u32) -> Vec<u8> {
        let output = [&header(kind, self.sector.into()), output].concat();
        let from = GuestAddress(DATA.0 - 16 + u64::from(self.misalign));
        let to = GuestAddress(2 * DATA.0 + u64::from(self.misalign));
        rig.put(from, &output);
        rig.put(to, &vec![0xff; input_len as usize + 1]);
        let readable = self.cut(Buffer::readable(from, output.len().try_into().unwrap()));
        let chain: Vec<_> = readable.chain(self.cut(Buffer::writable(to, input_len + 1))).collect();
        let head = if self.indirect {
            rig.queue.submit_indirect(TABLE, &chain)
        } else {
            rig.queue.submit(&chain)
        };
        assert_eq!(rig.queue.wait(), Used { head, len: input_len + 1 });
        let mut input = rig.get(to, input_len + 1);
        assert_eq!(input.pop(), Some(OK), "{:?}", rig.counters[0].last_error());
        input
    }

    fn apply(&self, rig: &mut Rig, model: &mut [u8]) {
        let range = &mut model[usize::from(self.sector) * 512..][..usize::from(self.sectors) * 512];
        match self.action {
            Action::Read => {
                assert!(self.exchange(rig, READ, &[], u32::from(self.sectors) * 512) == range)
            }
            Action::Write(salt) => {
                for byte in &mut *range {
                    *byte ^= salt;
                }
                self.exchange(rig, WRITE, range, 0);
            }
            Action::Zero { unmap } => {
                range.fill(0);
                assert_eq!(
                    rig.clear(WRITE_ZEROES, self.sector.into(), self.sectors.into(), unmap.into()),
                    OK
                );
            }
            Action::Flush => drop(self.exchange(rig, FLUSH, &[], 0)),
            Action::Evict => {
                rig.image.as_file().sync_data().unwrap();
                fadvise(&rig.image, 0, None, Advice::DontNeed).unwrap();
            }
        }
    }
}

proptest! {
    #![proptest_config(crate::support::seeded(48))]

    #[test]
    fn a_disk_behaves_as_an_array_of_bytes_under_any_framing(
        steps in vec(step(), 1..24),
        direct: bool,
        engine in prop_oneof![Just(Engine::Auto), Just(Engine::Threads)],
    ) {
        let mut rig = Rig::with(Via::Pci, |open, options| (open.direct, options.engine) = (direct, engine));
        let mut model = original();
        for step in &steps { step.apply(&mut rig, &mut model); }
        prop_assert!(rig.contents() == model);
    }
}

#[test]
fn bad_requests_fail_one_by_one_and_change_nothing() {
    let mut rig = Rig::new(Via::Mmio);
    assert_eq!(rig.read(SECTORS - 1, 1024), Err(IOERR));
    assert_eq!(rig.send(WRITE, SECTORS, &[0; 512]), IOERR);
    assert_eq!(rig.send(WRITE, 1 << 55, &[0; 512]), IOERR);
    assert_eq!(rig.send(WRITE, u64::MAX, &[0; 512]), IOERR);
    assert_eq!(rig.send(WRITE, 0, &[0; 511]), IOERR);
    assert_eq!(rig.send(READ, 0, &[0; 512]), IOERR);
    assert_eq!(rig.request(READ, 0, &[Buffer::writable(GuestAddress(1 << 40), 512)]), IOERR);
    assert_eq!(rig.clear(WRITE_ZEROES, SECTORS - 1, 2, 0), IOERR);
    assert_eq!(rig.clear(DISCARD, 0, 8, 1), UNSUPP);
    assert_eq!(rig.request(99, 0, &[]), UNSUPP);

    assert_eq!(rig.read(SECTORS - 1, 512).unwrap(), original().last_chunk::<512>().unwrap());
    assert!(rig.contents() == original());
    assert_eq!(rig.counters[0].errors.get(), 10);
}

#[test]
fn a_read_only_disk_refuses_every_change_but_answers_the_rest() {
    let mut rig = Rig::with(Via::Pci, |open, options| {
        (open.read_only, options.serial) = (true, b"abc".into())
    });
    assert!(rig.guest.offered().has(F_RO));
    assert_eq!(rig.send(WRITE, 0, &[0; 512]), IOERR);
    assert_eq!([DISCARD, WRITE_ZEROES].map(|kind| rig.clear(kind, 0, 8, 0)), [IOERR; 2]);
    assert_eq!(rig.request(FLUSH, 0, &[]), OK);
    rig.put(DATA, &[0xff; 20]);
    assert_eq!(rig.request(GET_ID, 0, &[Buffer::writable(DATA, 20)]), OK);
    assert_eq!(rig.get(DATA, 20), [b"abc".as_slice(), &[0; 17]].concat());
    assert!(rig.contents() == original());
}

#[test]
fn a_discard_gives_space_back() {
    let mut rig = Rig::new(Via::Pci);
    assert_eq!(rig.clear(DISCARD, 0, 1024, 0), OK);
    let metadata = rig.image.as_file().metadata().unwrap();
    assert_eq!(metadata.len(), SECTORS * 512);
    assert!(metadata.blocks() < SECTORS * 3 / 4, "{} blocks", metadata.blocks());
}

#[test]
fn what_was_cut_off_the_image_fails_and_is_not_grown_back() {
    for direct in [false, true] {
        let mut rig = Rig::with(Via::Pci, |open, _| open.direct = direct);
        rig.image.as_file().set_len(8192).unwrap();
        assert_eq!(rig.read(8, 8192), Err(IOERR));
        assert_eq!(rig.send(WRITE, 64, &[1; 4096]), IOERR);
        assert_eq!(rig.read(0, 8192).unwrap(), rig.contents());
    }
}

#[test]
fn flush_is_offered_unless_the_cache_is_unsafe() {
    assert!(Rig::new(Via::Pci).guest.offered().has(F_FLUSH));
    assert!(
        !Rig::with(Via::Pci, |_, options| options.cache = Cache::Unsafe)
            .guest
            .offered()
            .has(F_FLUSH)
    );
}

/// Makes `fdatasync` fail in the threads that this one starts from now on.
fn fail_flushes() {
    let failure = SeccompAction::Errno(libc::EIO.cast_unsigned());
    let filter = SeccompFilter::new(
        [(libc::SYS_fdatasync, Vec::new())].into(),
        SeccompAction::Allow,
        failure,
        TargetArch::x86_64,
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

#[test]
fn a_driver_that_cannot_flush_has_each_write_made_stable() {
    fail_flushes();
    let mut rig = Rig::new(Via::Pci);
    assert_eq!(rig.send(WRITE, 0, &[1; 512]), OK);
    [rig.queue] = rig.guest.start_with(Features(rig.guest.offered().0 & !(1 << F_FLUSH)));
    assert_eq!(rig.send(WRITE, 0, &[1; 512]), IOERR);
}

#[test]
fn after_one_failed_flush_none_succeeds() {
    let mut rig = Rig::new(Via::Pci);
    assert_eq!(rig.request(FLUSH, 0, &[]), OK);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            fail_flushes();
            [rig.queue] = rig.guest.start();
        });
    });
    assert_eq!(rig.request(FLUSH, 0, &[]), IOERR);
    [rig.queue] = rig.guest.start();
    assert_eq!(rig.request(FLUSH, 0, &[]), IOERR);
}

#[test]
fn nothing_touches_memory_once_a_reset_has_returned() {
    for engine in [Engine::Auto, Engine::Threads] {
        let mut rig =
            Rig::with(Via::Pci, |open, options| (open.direct, options.engine) = (true, engine));
        rig.put(HEADER, &header(READ, 0));
        let chain = [Buffer::readable(HEADER, 16), Buffer::writable(DATA, (1 << 20) + 1)];
        for _ in 0..100 {
            rig.queue.submit(&chain);
        }
        wait_until(|| rig.counters[0].deferred.get() > 50);
        rig.guest.reset();

        rig.put(DATA, &[0xff; 1 << 20]);
        // A direct read of our own queues behind any that are left.
        [rig.queue] = rig.guest.start();
        assert_eq!(
            rig.request(READ, 0, &[Buffer::writable(GuestAddress(2 * DATA.0), 1 << 20)]),
            OK
        );
        assert!(rig.get(DATA, 1 << 20) == [0xff; 1 << 20]);
    }
}

#[test]
fn zeroes_are_charged_by_their_length_and_a_guest_cannot_pile_up_requests() {
    let limit = Rate::new(NonZeroU64::new(4096).unwrap(), Duration::from_secs(3600));
    let mut rig = Rig::with(Via::Pci, |_, options| options.write_limits.bytes = Some(limit));
    rig.put(HEADER, &[header(WRITE_ZEROES, 0), [0, 1024].map(u64::to_le_bytes).concat()].concat());
    let head = rig.queue.submit(&[Buffer::readable(HEADER, 32), Buffer::writable(STATUS, 1)]);
    for held in 1..=u64::from(DriverQueue::SIZE) {
        wait_until(|| rig.counters[0].throttled.get() == held);
        rig.queue.offer(head);
    }
    wait_until(|| rig.guest.needs_reset());
    assert!(rig.counters[0].last_error().unwrap().contains("more requests in flight"));
    assert!(rig.contents() == original());
}

#[test]
fn reads_overtake_a_throttled_write_and_a_reset_drops_it() {
    let one_an_hour = Rate::new(NonZeroU64::MIN, Duration::from_secs(3600));
    let mut rig =
        Rig::with(Via::Pci, |_, options| options.write_limits.operations = Some(one_an_hour));
    assert_eq!(rig.send(WRITE, 0, &original()[..512]), OK);
    rig.put(TABLE, &header(WRITE, 1));
    rig.queue.submit(&[Buffer::readable(TABLE, 16 + 512), Buffer::writable(STATUS, 1)]);

    assert_eq!(rig.read(1, 512).unwrap(), original()[512..1024]);
    rig.guest.reset();
    assert_eq!(rig.counters[0].throttled.get(), 1);
    assert!(rig.contents() == original());
}

#[test]
fn each_queue_serves_and_counts_its_own_requests() {
    let mut rig = Rig::with(Via::Pci, |_, options| options.queues = 3);
    assert_eq!(u16::from_le_bytes(rig.guest.config(34)), 3);
    for (queue, sectors) in rig.guest.start::<3>().into_iter().zip(1..) {
        rig.queue = queue;
        rig.read(0, sectors * 512).unwrap();
    }
    rig.guest.reset();
    let bytes: Vec<_> = rig.counters.iter().map(|queue| queue.bytes_read.get()).collect();
    assert_eq!(bytes, [512, 1024, 1536]);
}

#[test]
fn no_request_is_lost_while_the_ring_wraps_and_the_device_naps() {
    const EVENT_IDX: u64 = 1 << 29;
    for declined in [0, EVENT_IDX] {
        let mut rig = Rig::new(Via::Mmio);
        [rig.queue] = rig.guest.start_with(Features(rig.guest.offered().0 & !declined));
        rig.put(HEADER, &header(READ, 0));
        for _ in 0..700 {
            for _ in 0..100 {
                rig.queue.submit(&[Buffer::readable(HEADER, 16), Buffer::writable(DATA, 513)]);
            }
            assert!((0..100).all(|_| rig.queue.wait().len == 513));
        }
    }
}
