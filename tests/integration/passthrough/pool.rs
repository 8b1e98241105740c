//! `turnstile pool`: lending, refilling, and what is left when either side dies.

use std::io;
use std::os::fd::AsRawFd;

use turnstile_lab::TestDevice::{FirstOfPair, SecondOfPair};
use turnstile_lab::{Signal, wants_iommufd};

use crate::support::{Guest, NO_NVME_DRIVER, NVME, OPEN_BARS, Pool, Turn, Vm, procfs};

/// Checks that the guest has a working disk that no pool gave it, and that it says so.
#[track_caller]
fn assert_starts_the_slow_way(vm: Vm) {
    let mut guest = vm.boot();
    assert_eq!(guest.stats()["passthrough"][0]["pooled"], false);
    guest.assert_disk_works("nvme0n1");
    let stderr = guest.finish().stderr;
    assert!(stderr.contains("pool"), "{stderr}");
}

#[test]
fn a_pool_lends_to_one_vm_at_a_time_keeps_nothing_of_the_loan_and_refills() {
    let turn = Turn::take();
    let vf = turn.vf(0);
    let mut pool = Pool::start(&[], vf, &[]);
    let prepared = procfs::files(&pool.process);
    assert!(!procfs::vfio_descriptors(&pool.process).is_empty());

    let mut guest = pool.lend(vf, Vm::new().device(vf));
    let (_, ram) = procfs::ram(&guest.process);
    assert!(prepared.contains(&ram) && !procfs::files(&pool.process).contains(&ram));
    assert_eq!(procfs::vfio_descriptors(&pool.process), [""; 0]);
    procfs::assert_uses_iommufd(&guest.process, wants_iommufd());
    // The pins belong to neither address space, but to one that has ended.
    assert_eq!([&pool.process, &guest.process].map(procfs::pinned_mib), [0, 0]);

    Vm::new().device(vf).flag("--pool", &pool.socket).assert_fails_with(&[vf, "another VM"]);
    guest.verify_disk(0..1);
    assert_eq!(guest.finish().stderr, "");

    pool.wait_until_refilled(vf);
    pool.process.signal(Signal::TERM);
    let events = pool.process.finish().assert_code(0).stdout;
    assert_eq!(events.matches("lent to").count(), 1, "{events}");
}

#[test]
fn after_a_vm_is_killed_the_next_sees_neither_its_memory_nor_its_device_state() {
    const MARKER: &str = "what the first guest knew";
    let turn = Turn::take();
    let vf = turn.vf(0);
    let mut pool = Pool::start(&[], vf, &[]);

    let mut first = pool.lend(vf, Vm::new().device(vf).flag("--cmdline", OPEN_BARS));
    first.run(&format!("yes {MARKER} | head -c 8000000 > /dev/shm/marker"));
    assert!(procfs::ram_contains(&first.process, MARKER));
    assert!(controller_is_enabled(&mut first));
    first.process.signal(Signal::KILL);
    pool.wait_until_refilled(vf);

    let untouched = Vm::new().device(format!("{vf},timeout=0")).flag("--cmdline", NO_NVME_DRIVER);
    let mut second = pool.lend(vf, untouched);
    assert!(!procfs::ram_contains(&second.process, MARKER));
    assert!(!controller_is_enabled(&mut second));
    second.finish();
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn a_group_is_not_ready_again_while_a_copy_of_one_of_its_devices_is_open() {
    let _turn = Turn::take();
    let [first, second] = [FirstOfPair.address(), SecondOfPair.address()];
    let mut pool = Pool::start(&[], first, &[second]);
    let guest = pool.lend(first, Vm::new().device(first).device(second));
    let copy = procfs::copy_last_device(&guest.process);
    guest.finish();
    pool.process.wait_for(&format!("{second} returned\n"));
    pool.process.wait_for_stderr("another process has its IOMMU group");
    Vm::new().device(first).assert_fails_with(&[first, "in use"]);

    drop(copy);
    pool.wait_until_ready(first);
}

/// iommufd unpins memory when its last device is detached, and pins the same addresses again for
/// the next. Type 1 has no such requests.
#[test]
fn a_borrower_that_attaches_its_device_again_gets_none_of_the_next_vms_memory() {
    const ATTACH: libc::Ioctl = libc::_IO(b';' as u32, 119);
    const DETACH: libc::Ioctl = libc::_IO(b';' as u32, 120);
    const FIRST_OBJECT: u32 = 1;
    let turn = Turn::take();
    let [lent, next] = [turn.vf(0), turn.vf(1)];
    let mut pool = Pool::start(&["--ready", "1"], lent, &[next]);
    let guest = pool.lend(lent, Vm::new().device(lent));
    pool.wait_until_ready(next);

    let device = procfs::copy_last_device(&guest.process);
    let request = |request, words: &mut [u32]| {
        // SAFETY: each request updates no more bytes than its first word says.
        let result = unsafe { libc::ioctl(device.as_raw_fd(), request, words.as_mut_ptr()) };
        if result == 0 { None } else { io::Error::last_os_error().raw_os_error() }
    };
    let errors = [request(DETACH, &mut [8, 0]), request(ATTACH, &mut [12, 0, FIRST_OBJECT])];
    let expected =
        if wants_iommufd() { [None, Some(libc::EFAULT)] } else { [Some(libc::ENOTTY); 2] };
    assert_eq!(errors, expected);
}

fn controller_is_enabled(guest: &mut Guest) -> bool {
    const CONFIGURATION: u64 = 0x14;
    let function = guest.functions(NVME).remove(0);
    guest.run(&format!("test -e {function}/driver || echo 1 > {function}/enable"));
    let registers = guest.bar(&function, 0).start;
    guest.peek(registers + CONFIGURATION) & 1 == 1
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn a_vm_outlives_its_pool_and_the_next_starts_the_slow_way() {
    let turn = Turn::take();
    let vf = turn.vf(0);
    let mut pool = Pool::start(&[], vf, &[]);
    let mut guest = pool.lend(vf, Vm::new().device(vf));
    pool.process.signal(Signal::KILL);
    pool.process.finish();
    guest.assert_disk_works("nvme0n1");
    guest.finish();
    assert_starts_the_slow_way(Vm::new().device(vf).flag("--pool", &pool.socket));
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn a_device_that_the_pool_has_not_got_ready_starts_the_slow_way() {
    let turn = Turn::take();
    let pool = Pool::start(&["--ready", "1"], turn.vf(0), &[turn.vf(1)]);
    assert_starts_the_slow_way(Vm::new().device(turn.vf(1)).flag("--pool", &pool.socket));
}

#[test]
fn a_pool_lends_to_a_user_that_it_allows_and_to_no_other() {
    let turn = Turn::take();
    let vf = turn.vf(0);
    let mut pool = Pool::start(&["--allow", "1001"], vf, &[]);
    // Both users may open any file, so that only the pool's own check tells them apart.
    let as_user = |uid| {
        let inherited = "--inh-caps=+dac_override";
        let ambient = "--ambient-caps=+dac_override";
        Vm::under(&["setpriv", "--reuid", uid, inherited, ambient]).device(vf)
    };
    as_user("1002").flag("--pool", &pool.socket).assert_fails_with(&["--allow"]);

    let mut guest = as_user("1001").flag("--pool", &pool.socket).boot();
    pool.wait_until_lent(vf, &guest);
    guest.assert_disk_works("nvme0n1");
    assert_eq!(guest.finish().stderr, "");
}
