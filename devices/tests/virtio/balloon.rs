//! The memory balloon.

use std::io::Write;
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::Duration;

use turnstile_devices::testing::{Buffer, DriverQueue, Guest, Via, eventually};
use turnstile_devices::virtio::balloon::{
    Balloon, BalloonOptions, Granule, GuestStatistics, Refusal, Size,
};
use turnstile_devices::virtio::{Features, VirtioDevice};
use turnstile_devices::window::Access;
use turnstile_sys::threads::Threads;
use vm_memory::{Address, Bytes, GuestAddress};

use crate::rig::DATA;

const PAGE: usize = 4096;
/// The page frames of the third and the fourth huge page.
const FRAMES: Range<u32> = 1024..2048;
pub const FIRST_FRAME: GuestAddress = GuestAddress(4 << 20);

const MUST_TELL_HOST: u64 = 1 << 0;
const STATS_VQ: u64 = 1 << 1;

fn balloon(granule: Granule) -> Balloon {
    Balloon::new("balloon".into(), granule, Threads::default())
}

/// A guest whose [`FRAMES`] hold ones.
fn guest(granule: Granule, via: Via) -> Guest {
    guest_with(balloon(granule), via)
}

pub fn balloon_with(options: BalloonOptions) -> Balloon {
    Balloon::with_options("balloon".into(), Granule::Page, options, Threads::default())
}

pub fn guest_with(device: Balloon, via: Via) -> Guest {
    let guest = Guest::with_shared_memory(|_, _| device, via);
    guest.memory.write_slice(&vec![1; FRAMES.len() * PAGE], FIRST_FRAME).unwrap();
    guest
}

pub fn discarded_frames(guest: &Guest) -> Vec<u32> {
    let first_byte = |frame| guest.memory.read_obj::<u8>(GuestAddress(u64::from(frame) << 12));
    FRAMES.filter(|&frame| first_byte(frame).unwrap() == 0).collect()
}

fn send_frames(guest: &Guest, queue: &mut DriverQueue, frames: impl IntoIterator<Item = u32>) {
    let list: Vec<u8> = frames.into_iter().flat_map(u32::to_le_bytes).collect();
    guest.memory.write_slice(&list, DATA).unwrap();
    queue.submit(&[Buffer::readable(DATA, list.len().try_into().unwrap())]);
    queue.wait();
}

fn send_statistics(guest: &Guest, queue: &mut DriverQueue, entries: &[(u16, u64)]) -> u16 {
    let mut bytes = Vec::new();
    for (tag, value) in entries {
        bytes.extend(tag.to_le_bytes());
        bytes.extend(value.to_le_bytes());
    }
    guest.memory.write_slice(&bytes, DATA).unwrap();
    queue.submit(&[Buffer::readable(DATA, bytes.len().try_into().unwrap())])
}

#[test]
fn only_the_whole_granules_of_a_report_become_zeroes() {
    let cases = [(Granule::Page, Via::Mmio, 1025..2048), (Granule::HugePage, Via::Pci, 1536..2048)];
    for (granule, via, expected) in cases {
        let guest = guest(granule, via);
        let [_, _, _, mut reporting] = guest.start();
        reporting.submit(&[Buffer::writable(FIRST_FRAME.unchecked_add(100), 4 << 20)]);
        reporting.wait();
        assert_eq!(discarded_frames(&guest), Vec::from_iter(expected));
    }
}

#[test]
fn a_driver_without_statistics_reports_on_the_third_queue() {
    let guest = guest(Granule::Page, Via::Pci);
    let [_, _, mut reporting] = guest.start_with(Features(guest.offered().0 & !STATS_VQ));
    reporting.submit(&[Buffer::writable(FIRST_FRAME, 4096)]);
    reporting.wait();
    assert_eq!(discarded_frames(&guest), [1024]);
}

#[test]
fn a_mapped_file_is_neither_reported_nor_inflated_away() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&[1; PAGE]).unwrap();
    let device = balloon(Granule::Page);
    let counters = device.queue_counters().to_vec();
    let guest = Guest::with_shared_memory(|_, _| device, Via::Pci);
    let access = Access { writable: true, populate: false };
    guest.window.map(0, PAGE as u64, file.as_fd(), 0, access).unwrap();
    let [mut inflate, _, _, mut reporting] = guest.start();

    reporting.submit(&[Buffer::writable(GuestAddress(Guest::WINDOW), 4096)]);
    reporting.wait();
    send_frames(&guest, &mut inflate, [(Guest::WINDOW >> 12).try_into().unwrap()]);

    assert_eq!(std::fs::read(file).unwrap(), [1; PAGE]);
    assert_eq!([counters[0].errors.get(), counters[3].errors.get()], [1, 1]);
}

#[test]
fn small_pages_go_at_once_as_do_those_of_a_driver_that_does_not_tell() {
    for (granule, refused) in [(Granule::Page, 0), (Granule::HugePage, MUST_TELL_HOST)] {
        let guest = guest(granule, Via::Mmio);
        let [mut inflate] = guest.start_with(Features(guest.offered().0 & !refused));
        send_frames(&guest, &mut inflate, [1030, 1026, 1025, 1025]);
        assert_eq!(discarded_frames(&guest), [1025, 1026, 1030]);
    }
}

#[test]
fn a_huge_page_goes_once_all_of_it_is_in_the_balloon() {
    let guest = guest(Granule::HugePage, Via::Pci);
    let [mut inflate, mut deflate] = guest.start();
    send_frames(&guest, &mut inflate, 1025..1600);
    send_frames(&guest, &mut deflate, [1100]);
    send_frames(&guest, &mut inflate, [1024]);
    assert_eq!(discarded_frames(&guest), [0; 0]);

    guest.handle.suspend().unwrap();
    guest.handle.resume().unwrap();
    send_frames(&guest, &mut inflate, [1100]);
    assert_eq!(discarded_frames(&guest), Vec::from_iter(1024..1536));

    // A new driver uses the pages that the last one had in the balloon.
    let [mut inflate] = guest.start();
    send_frames(&guest, &mut inflate, 1600..2048);
    assert_eq!(discarded_frames(&guest), Vec::from_iter(1024..1536));
}

#[test]
fn the_size_reaches_both_sides_and_a_restored_device() {
    let guest = guest(Granule::Page, Via::Mmio);
    let [_] = guest.start();
    guest.handle.update(|balloon: &mut Balloon| balloon.set_target(300)).unwrap();
    assert_eq!(guest.config(0), 300_u32.to_le_bytes());
    guest.write_config(4, &200_u32.to_le_bytes());
    guest.write_config(0, &1_u32.to_le_bytes());

    guest.handle.suspend().unwrap();
    let state = guest.handle.update(|balloon: &mut Balloon| balloon.save()).unwrap().unwrap();
    let mut restored = balloon(Granule::Page);
    restored.restore("damaged".into()).unwrap_err();
    restored.restore(state).unwrap();
    let size = restored.status().lock().unwrap().size;
    assert_eq!(size, Size { target_pages: 300, actual_pages: 200 });
}

#[test]
fn statistics_are_asked_for_again_also_after_a_suspension() {
    let device = balloon(Granule::Page);
    let status = device.status();
    let guest = Guest::new(device, Via::Pci);
    let [_, _, mut queue] = guest.start();
    let take_figures = || eventually(|| status.lock().unwrap().guest.take());

    let head = send_statistics(&guest, &mut queue, &[(5, 1000), (999, 1), (4, 600)]);
    let expected =
        GuestStatistics { total_bytes: Some(1000), free_bytes: Some(600), ..Default::default() };
    assert_eq!(take_figures(), expected);

    guest.handle.suspend().unwrap();
    guest.handle.resume().unwrap();
    assert_eq!(queue.wait().head, head);
    send_statistics(&guest, &mut queue, &[(4, 500)]);
    eventually(|| take_figures().free_bytes.filter(|bytes| *bytes == 500));
}

#[test]
fn the_options_decide_the_features_the_queues_and_the_first_target() {
    let bare = BalloonOptions {
        target_pages: 77,
        deflate_on_oom: false,
        statistics_interval: None,
        free_page_hinting: false,
        free_page_reporting: false,
    };
    let hinting = BalloonOptions { free_page_hinting: true, ..bare };
    for (options, features, queues) in
        [(bare, 0b1, 2), (hinting, 0b1001, 3), (BalloonOptions::default(), 0b10_0111, 4)]
    {
        let device = balloon_with(options);
        assert_eq!((device.features().0, device.queue_counters().len()), (features, queues));
        assert_eq!(device.config()[..4], options.target_pages.to_le_bytes());
    }
}

#[test]
fn a_new_interval_asks_at_once_for_all_sixteen_figures_and_is_saved() {
    let hours = Duration::from_hours;
    let options = BalloonOptions { statistics_interval: Some(hours(1)), ..Default::default() };
    let device = balloon_with(options);
    let status = device.status();
    let guest = Guest::new(device, Via::Pci);
    let [_, _, mut queue] = guest.start();
    let entries: Vec<_> = (0..16).map(|tag| (tag, 100 + u64::from(tag))).collect();
    let head = send_statistics(&guest, &mut queue, &entries);
    let figures = eventually(|| status.lock().unwrap().guest);
    let newer = [
        figures.hugetlb_allocations,
        figures.hugetlb_failures,
        figures.oom_kills,
        figures.allocation_stalls,
        figures.async_scanned_bytes,
        figures.direct_scanned_bytes,
        figures.async_reclaimed_bytes,
        figures.direct_reclaimed_bytes,
    ];
    assert_eq!(newer, [108, 109, 110, 111, 112, 113, 114, 115].map(Some));

    let set = |interval| {
        guest.handle.update(|device: &mut Balloon| device.set_statistics_interval(interval))
    };
    assert_eq!(set(Duration::ZERO).unwrap(), Err(Refusal::StatisticsAreFixed));
    set(hours(2)).unwrap().unwrap();
    assert_eq!(queue.wait().head, head);

    guest.handle.suspend().unwrap();
    let state = guest.handle.update(|device: &mut Balloon| device.save()).unwrap().unwrap();
    let mut restored = balloon_with(options);
    restored.restore(state).unwrap();
    assert_eq!(restored.status().lock().unwrap().statistics_interval, Some(hours(2)));

    let mut without = balloon_with(BalloonOptions { statistics_interval: None, ..options });
    assert_eq!(without.set_statistics_interval(hours(1)), Err(Refusal::StatisticsAreFixed));
}

#[test]
fn a_state_that_has_only_the_size_is_restored() {
    let mut device = balloon(Granule::Page);
    device.restore(serde_json::json!({"target_pages": 3, "actual_pages": 2})).unwrap();
    let status = *device.status().lock().unwrap();
    assert_eq!(status.size, Size { target_pages: 3, actual_pages: 2 });
    assert_eq!(status.statistics_interval, Some(Duration::from_secs(1)));
}
