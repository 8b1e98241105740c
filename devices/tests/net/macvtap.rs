//! A macvtap, on one end of a veth pair.

use turnstile_devices::testing::{Buffer, Via, wait_until};
use turnstile_devices::virtio::net::{Pairs, Tap};

use super::host::run;
use super::rig::*;

fn make_macvtap() {
    enter_namespace();
    ip("link add near up type veth peer name far");
    ip("link set far up");
    // All namespaces share /dev, where the index names the device.
    let index = 1_000_000 + rustix::thread::gettid().as_raw_pid();
    ip(&format!("link add link near name tap0 index {index} address 2:0:0:0:0:1 type macvtap"));
}

fn on_macvtap() -> NetRig {
    make_macvtap();
    let tap = Tap::open("tap0", Pairs::UpTo(2)).unwrap();
    let mut rig = NetRig::on(tap, Via::Pci, |options| options.mac = [2; 6]);
    rig.wire = Wire::on("far");
    rig.start::<5>(&[]);
    wait_until(|| ip("link show up").matches("state UP").count() == 3);
    rig
}

#[test]
fn the_guest_takes_its_address_and_frames_pass() {
    let mut rig = on_macvtap();
    assert_eq!(rig.guest.config(0), MAC);
    rig.assert_works();
}

#[test]
fn an_adopted_queue_tells_its_address() {
    make_macvtap();
    let tap = super::open::adopt_in_sandbox(Tap::open_queue("tap0", false).unwrap());
    assert_eq!(tap.required_mac(), Some(MAC));
}

#[test]
fn a_congested_link_holds_the_guest_up_without_spinning_or_loss() {
    let mut rig = on_macvtap();
    run("tc", "qdisc add dev near root tbf rate 8bit burst 100k limit 100m");
    let len = rig.stage(&Frame::new(1, 60_000).unsegmented());
    for _ in 0..200 {
        rig.queues[TRANSMIT].submit(&[Buffer::readable(OUTGOING, len)]);
    }
    rig.queues[TRANSMIT].wait();
    crate::support::assert_comes_to_rest(&rig.threads);
    assert!(rig.counters[TRANSMIT].requests.get() < 200);

    run("tc", "qdisc delete dev near root");
    for _ in 1..200 {
        rig.queues[TRANSMIT].wait();
    }
    assert_eq!(rig.counters[TRANSMIT].bytes_written.get(), 200 * 60_000);
}
