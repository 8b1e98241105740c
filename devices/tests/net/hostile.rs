//! Whatever a guest writes, the device answers or asks for a reset, and works after one.

use proptest::collection::vec;
use proptest::prelude::*;
use turnstile_devices::testing::{Via, wait_until};
use turnstile_devices::virtio::net::{Pairs, Tap};
use vm_memory::Bytes;

use crate::rig::{F_MRG_RXBUF, Frame, NetRig, enter_namespace, ip};
use crate::support::{HEADER, descriptor, head, lay_out, seeded};

#[test]
fn any_descriptors_on_any_network_queue_get_an_answer_or_a_demand_for_reset() {
    enter_namespace();
    ip("tuntap add tap0 mode tap multi_queue");
    let tap = Tap::open("tap0", Pairs::Exactly(2)).unwrap();
    let rig = std::cell::RefCell::new(NetRig::on(tap, Via::Mmio, |_| {}));
    let receive = 0;
    let transmit = 1;
    let control = 4;
    proptest!(seeded(300), |(
        index in prop::sample::select(vec![receive, transmit, control]),
        merges in any::<bool>(),
        contents in vec(prop_oneof![0..5_u8, any::<u8>()], 64),
        table in vec(descriptor(), 8),
        indirect in vec(descriptor(), 8),
        heads in vec(head(), 1..8),
    )| {
        let rig = &mut *rig.borrow_mut();
        rig.start::<5>(if merges { &[] } else { &[F_MRG_RXBUF] });
        rig.guest.memory.write_slice(&contents, HEADER).unwrap();
        lay_out(&rig.guest, &rig.queues[index], &table, &indirect);
        for head in heads {
            let errors = rig.counters[index].errors.get();
            rig.queues[index].offer(head);
            if index == receive {
                // With these, even the smallest buffer is room enough for the frame.
                for _ in 0..5 { rig.queues[index].offer(head); }
                rig.wire.send(&Frame::new(1, 60));
            }
            wait_until(|| {
                let answered = std::iter::from_fn(|| rig.queues[index].poll()).count() > 0;
                let dropped = rig.counters[index].errors.get() > errors;
                answered || dropped || rig.guest.needs_reset()
            });
        }
        rig.start::<5>(&[]);
        assert!(rig.counters.iter().all(|queue| !queue.last_error().unwrap_or_default().contains("panicked")));
        assert!(!rig.guest.needs_reset());
        rig.assert_works();
    });
}
