//! Which interfaces open, with how many queues, and what is said of the others.

use std::os::fd::OwnedFd;

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use turnstile_devices::testing::{Via, eventually, wait_until};
use turnstile_devices::virtio::net::{self, Pairs, Tap, TapError};
use turnstile_sys::sandbox::{Policy, Role, Sandbox};

use super::rig::*;

fn refusal(name: &str, pairs: Pairs) -> String {
    Tap::open(name, pairs).unwrap_err().to_string()
}

#[test]
fn a_tap_has_as_many_queues_as_it_can_and_was_asked_for() {
    let cases = [
        ("", Pairs::Exactly(1), 1),
        ("", Pairs::UpTo(4), 1),
        ("multi_queue", Pairs::Exactly(1), 1),
        ("multi_queue", Pairs::Exactly(2), 2),
        ("multi_queue", Pairs::UpTo(4), 4),
    ];
    for (flag, asked, pairs) in cases {
        enter_namespace();
        ip(&format!("tuntap add tap0 mode tap {flag}"));
        let mut rig = NetRig::on(Tap::open("tap0", asked).unwrap(), Via::Mmio, |_| {});
        assert_eq!(u16::from_le_bytes(rig.guest.config(8)), pairs);
        assert_eq!(rig.guest.offered().has(F_MQ), pairs > 1);
        rig.start::<2>(&[]);
        rig.assert_works();
    }
}

#[test]
fn each_refusal_says_what_to_do_and_makes_no_interface() {
    enter_namespace();
    ip("tuntap add tap0 mode tap");
    ip("tuntap add tun0 mode tun");
    let before = ip("link");
    let cases = [
        ("tap1", Pairs::UpTo(1), "no such interface; make it with `sudo ip tuntap add tap1 "),
        ("tap%d", Pairs::UpTo(1), "no such interface"),
        ("", Pairs::UpTo(1), "1 to 15 bytes"),
        ("sixteen-letters!", Pairs::UpTo(1), "1 to 15 bytes"),
        ("lo", Pairs::UpTo(1), "not a tap"),
        ("tun0", Pairs::UpTo(1), "not a tap"),
        ("tap0", Pairs::Exactly(2), "ip tuntap add tap0 mode tap multi_queue"),
        ("tap0", Pairs::Exactly(0), "from 1 to 64"),
    ];
    for (name, pairs, advice) in cases {
        assert!(refusal(name, pairs).contains(advice), "{}", refusal(name, pairs));
    }
    assert_eq!(ip("link"), before);
}

#[test]
fn a_tap_is_busy_until_it_is_closed() {
    for flag in ["", "multi_queue"] {
        enter_namespace();
        ip(&format!("tuntap add tap0 mode tap {flag}"));
        let tap = Tap::open("tap0", Pairs::UpTo(2)).unwrap();
        assert!(refusal("tap0", Pairs::UpTo(2)).contains("in use"));
        drop(tap);
        // Another test's child has our descriptors until it runs its program.
        eventually(|| Tap::open("tap0", Pairs::UpTo(2)).ok());
    }
}

#[test]
fn its_owner_needs_no_privilege_and_anyone_else_is_refused() {
    enter_namespace();
    let user = rustix::process::geteuid().as_raw();
    ip(&format!("tuntap add mine mode tap multi_queue user {user}"));
    ip(&format!("tuntap add theirs mode tap user {}", user + 1));
    let unprivileged = || {
        let mut sets = capabilities(None).unwrap();
        sets.effective = CapabilitySet::empty();
        set_capabilities(None, sets).unwrap();
        assert_eq!(Tap::open("mine", Pairs::UpTo(2)).unwrap().pairs(), 2);
        assert!(refusal("theirs", Pairs::UpTo(1)).contains("add theirs mode tap user $USER"));
        assert!(matches!(Tap::open_queue("new", true), Err(TapError::CannotCreate(_))));
    };
    std::thread::spawn(unprivileged).join().unwrap();
}

#[test]
fn an_unusual_mtu_is_offered() {
    assert!(!NetRig::new(Via::Pci).guest.offered().has(F_MTU));
    enter_namespace();
    ip("tuntap add tap0 mode tap");
    ip("link set tap0 mtu 9000");
    let rig = NetRig::on(Tap::open("tap0", Pairs::UpTo(1)).unwrap(), Via::Pci, |_| {});
    assert!(rig.guest.offered().has(F_MTU));
    assert_eq!(u16::from_le_bytes(rig.guest.config(10)), 9000);
}

/// Adopts `queue` on a thread that may do only what a hot-plug may.
pub fn adopt_in_sandbox(queue: OwnedFd) -> Tap {
    let policy = Policy { devices: vec![&net::POLICY], ..Policy::default() };
    let sandbox = Sandbox::new(Some(policy), &[]).unwrap();
    let adopt = move || {
        sandbox.enter(Role::Plug).unwrap();
        Tap::adopt(queue).unwrap()
    };
    std::thread::spawn(adopt).join().unwrap()
}

#[test]
fn a_missing_tap_is_made_on_request_and_lasts_while_it_is_open() {
    enter_namespace();
    assert!(matches!(Tap::open_queue("tap0", false), Err(TapError::NotFound(_))));
    let queue = Tap::open_queue("tap%d", true).unwrap();
    assert!(matches!(Tap::open_queue("tap0", true), Err(TapError::Busy)));
    ip("link set tap0 mtu 9000");
    let mut rig = NetRig::on(adopt_in_sandbox(queue), Via::Pci, |_| {});
    assert_eq!((rig.guest.config(0), u16::from_le_bytes(rig.guest.config(10))), (MAC, 9000));
    rig.start::<2>(&[]);
    rig.assert_works();
    drop(rig);
    wait_until(|| !ip("link").contains("tap0"));
}

#[test]
fn one_queue_of_any_tap_is_adopted_and_no_other_file() {
    enter_namespace();
    ip("tuntap add tap0 mode tap multi_queue");
    let queue = Tap::open_queue("tap0", true).unwrap();
    assert!(matches!(Tap::open_queue("tap0", true), Err(TapError::Busy)));
    let mut rig = NetRig::on(adopt_in_sandbox(queue), Via::Pci, |_| {});
    rig.start::<2>(&[]);
    rig.assert_works();
    assert!(matches!(Tap::adopt(tempfile::tempfile().unwrap().into()), Err(TapError::NotATap)));
}
