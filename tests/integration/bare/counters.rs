//! The statistics on whichever KVM this is, and the flags that change how memory is backed.

use turnstile::stats::Latency;
use turnstile::{Disk, End, Virtualization, Vm};
use turnstile_bare::step::{Load, Provocation, Provoke};
use turnstile_bare::{Step, command_line};
use turnstile_lab::eventually;

use crate::support::*;

fn load(count: u64) -> Step {
    Step::Load(Load { count, phase: true, ..Load::default() })
}

#[test]
fn a_phase_holds_its_own_requests_and_no_others() {
    for transport in TRANSPORTS {
        let scratch = Scratch::new();
        run(scratch
            .vm_with("disk.img,poll=off", &[read(0, 512), load(300), load(7)])
            .args(["--transport", transport]));
        let stats = scratch.typed_stats();
        assert_eq!(stats.phases.len(), 2);
        for (phase, requests) in stats.phases.iter().zip([300, 7]) {
            let disk = &phase.stats.devices[0];
            assert_eq!((disk.total.requests, disk.total.bytes_read), (requests, 4096 * requests));
            assert_eq!((disk.register_accesses, phase.stats.exits.to_vmm["io"]), (0, 0));
            assert_eq!(
                disk.total.exits_per_request,
                Some(disk.total.notifications as f64 / requests as f64)
            );
        }
        let disk = &stats.devices[0];
        assert_eq!(disk.total.latency.buckets.iter().map(|bucket| bucket.count).sum::<u64>(), 308);
        assert!(disk.register_accesses > 10);
    }
}

#[test]
fn a_guest_that_marks_phases_without_end_has_only_the_last_kept() {
    let scratch = Scratch::new();
    run(&mut scratch.vm(&[Step::Provoke(Provoke { count: 3, ..Provoke::default() }); 40]));
    let phases = scratch.typed_stats().phases;
    assert_eq!(
        phases.iter().map(|phase| phase.number).collect::<Vec<_>>(),
        (8..40).collect::<Vec<_>>()
    );
    assert!(phases.iter().all(|phase| phase.stats.exits.to_vmm["io"] == 3));
}

#[test]
fn every_figure_has_a_source_or_else_is_null_with_a_reason() {
    for level in ["basic", "reasons", "timed"] {
        let scratch = Scratch::new();
        run(scratch.vm(&[Step::Hello]).args(["--counters", level]));
        let json = scratch.stats();
        let stats = scratch.typed_stats();
        let is_null =
            |key: &String| json.pointer(&format!("/{}", key.replace('.', "/"))).unwrap().is_null();
        assert!(
            stats.unavailable.keys().all(is_null) && !stats.sources.keys().any(is_null),
            "{json:#}"
        );
        assert_eq!(stats.unavailable.len() + stats.sources.len(), 13);

        if level == "basic" || stats.host.virtualization == Virtualization::Software {
            assert_eq!((stats.exits.by_reason, stats.ept_violations), (None, None));
        }
        assert!(
            stats.exits.total >= Some(stats.exits.to_vmm["io"])
                && stats.kvm.unwrap()["pf_taken"] > 0
        );
        let stages: Vec<_> = stats.timeline.iter().map(|stage| stage.stage.as_str()).collect();
        assert_eq!(
            stages,
            ["files", "memory", "kvm", "devices", "kernel", "vcpus", "counters", "first_output"]
        );
        assert!(
            stats
                .threads
                .unwrap()
                .iter()
                .any(|thread| thread.name == "vcpu0" && thread.total_ns > 0)
        );
    }
}

#[test]
fn the_library_takes_snapshots_at_any_time_and_subtracts_them() {
    let scratch = Scratch::new();
    let (keys, mut keyboard) = std::io::pipe().unwrap();
    let script = command_line(&[read(0, 512), Step::Wait, write(0, 1024, 1), flush()]);
    let builder = Vm::builder().kernel(scratch.path(KERNEL)).disk(Disk::new(scratch.path(DISK)));
    let vm = builder.cmdline(script).console_input(keys).start().unwrap();
    let before = eventually("the first read", || {
        Some(vm.stats()).filter(|stats| stats.devices[0].total.requests == 1)
    });
    std::io::Write::write_all(&mut keyboard, b"\n").unwrap();
    assert_eq!(vm.wait(), End::Reboot);

    let span = vm.stats().since(&before);
    let disk = &span.devices[0].total;
    assert_eq!([disk.requests, disk.bytes_read, disk.bytes_written, disk.flushes], [2, 0, 1024, 1]);
    let timed = ["read", "write", "flush"].map(|name| &disk.latency_by_operation[name]);
    assert_eq!(timed.map(Latency::count), [0, 1, 1]);
    assert_eq!(
        span.exits.total.unwrap() + before.exits.total.unwrap(),
        vm.stats().exits.total.unwrap()
    );
    assert_eq!((before.end, vm.stats()), (None, vm.stats()));
}

#[test]
fn prefault_makes_all_of_the_memory_resident() {
    for flags in [&["--prefault"][..], &["--prefault", "--shared-memory"]] {
        let scratch = Scratch::new();
        let vm =
            start_until_waiting(scratch.vm(&[Step::Wait]).args(["--memory", "65M"]).args(flags));
        assert!(memory_kib(&vm, "Rss") > 65 << 10, "{flags:?}");
    }
}

#[test]
fn shared_memory_gets_huge_pages_where_it_is_used_even_if_no_tmpfs_can_be_mounted() {
    for forbidden in [&[][..], &[libc::SYS_fsopen]] {
        let scratch = Scratch::new();
        let touch = Step::Provoke(Provoke {
            by: Provocation::FirstTouch,
            count: 4096,
            ..Provoke::default()
        });
        let mut command = scratch.vm(&[touch, Step::Wait]);
        fail_system_calls(
            command.args(["--memory", "2G", "--shared-memory"]),
            forbidden,
            libc::EPERM,
        );
        let vm = start_until_waiting(&mut command);
        let huge_mib = || memory_kib(&vm, "ShmemPmdMapped") >> 10;
        eventually("the 16 MiB that were touched are in huge pages", || {
            (huge_mib() >= 16).then_some(())
        });
        assert!(huge_mib() < 32, "{} MiB", huge_mib());
    }
}
