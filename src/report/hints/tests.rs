//! Which statistics get which hints. `tests/integration/hints.rs` runs real jobs.

use clap::{Args, Command, FromArgMatches};
use serde_json::{Value, json};
use turnstile::stats::Traffic;

use super::render;
use crate::args::VmArgs;

const MS: u64 = 1_000_000;
const MIB: u64 = 1 << 20;

/// The hints for a guest that has used all of its 128 MiB and 10 s of CPU time, with `changes`.
fn hints(flags: &[&str], changes: Value) -> Vec<String> {
    let stats = json!({
        "format": 1, "host": { "virtualization": "vmx", "emulated": false },
        "elapsed_ns": 10_000 * MS, "memory_bytes": 128 * MIB,
        "exits": { "to_vmm": {} }, "pages": { "4k": 0, "2m": 64, "1g": 0 },
        "threads": [vcpu(0)],
        "vcpus": [], "devices": [], "shares": [], "passthrough": [], "timeline": [], "phases": [],
        "sources": {}, "unavailable": {},
    });
    let stats = serde_json::from_value(merged(stats, changes)).unwrap();
    let command = VmArgs::augment_args(Command::new("turnstile").no_binary_name(true));
    let args = VmArgs::from_arg_matches(&command.get_matches_from(flags)).unwrap();
    render(&stats, &args).lines().map(String::from).collect()
}

fn merged(mut object: Value, changes: Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object
}

fn vcpu(system_ns: u64) -> Value {
    json!({ "name": "vcpu0", "total_ns": 10_000 * MS, "user_ns": 0, "system_ns": system_ns, "guest_ns": 0 })
}

fn latency(count: u64, total_ms: u64) -> Value {
    json!({ "total_ns": total_ms * MS, "buckets": [{ "below_ns": 1 << 20, "count": count }] })
}

fn device(id: &str, counts: Value) -> Value {
    let idle = merged(
        json!(Traffic::default()),
        json!({ "id": id, "register_accesses": 0, "queues": [] }),
    );
    merged(idle, counts)
}

fn flushing(count: u64, total_ms: u64, written_mib: u64) -> Value {
    device(
        "disk0",
        json!({
            "flushes": count, "bytes_written": written_mib * MIB,
            "latency_by_operation": { "flush": latency(count, total_ms) },
        }),
    )
}

fn reading(read_mib: u64, distinct_mib: u64) -> Value {
    device(
        "disk1",
        json!({
            "bytes_read": read_mib * MIB, "working_set_bytes": distinct_mib * MIB,
            "latency_by_operation": { "read": latency(4000, 760) },
        }),
    )
}

/// A share that has taken a second over `count` requests of one kind.
fn share(cache: &str, operation: &str, count: u64, [read_mib, distinct_mib]: [u64; 2]) -> Value {
    json!({
        "id": "fs0", "tag": "data", "register_accesses": 0,
        "operations": { operation: { "count": count, "errors": 0, "latency": latency(count, 1000) } },
        "data": {
            "cache": cache, "bytes_read": read_mib * MIB, "bytes_written": 0,
            "working_set_bytes": distinct_mib * MIB,
        },
    })
}

#[test]
fn hints_say_their_time_and_the_largest_comes_first() {
    let limited = json!({ "requests": 90, "throttled": 70, "throttled_ns": 3500 * MS });
    let registers = json!({ "interrupts": 25_000, "register_accesses": 50_000 });
    let stats = json!({
        "devices": [flushing(1000, 1990, 8), reading(400, 100), device("net0", limited), device("vsock", registers)],
        "shares": [share("never", "read", 20_000, [80, 0])],
        "ept_violations": { "total": 650_000, "by_region": { "ram": 450_000, "dax": 200_000 } },
    });
    let hints = hints(&["--transport", "mmio"], stats);
    let costs: Vec<_> = hints.iter().map(|hint| hint.split(": ").nth(1).unwrap()).collect();
    assert_eq!(
        costs,
        [
            "the rate limit of net0, which held 70 of 90 requests, cost about 3.50 s",
            "1,000 flushes of disk0 cost about 2.00 s",
            "20,000 requests to fs0 (data) for cache=never cost about 1.20 s",
            "450,000 EPT violations on RAM cost about 900 ms",
            "reading 100 MiB of disk1 again and again, 400 MiB in all, cost about 600 ms",
            "200,000 EPT violations in a DAX window cost about 400 ms",
            "50,000 exits on device registers cost about 300 ms",
        ]
    );
    assert!(hints[4].contains("try --memory 256M"), "{hints:?}");
}

#[test]
fn flushes_that_are_few_or_quick_or_large_get_no_hint() {
    for disk in [flushing(99, 5000, 1), flushing(1000, 100, 8), flushing(1000, 5000, 4000)] {
        assert_eq!(hints(&[], json!({ "devices": [disk] })), [""; 0]);
    }
}

#[test]
fn idle_time_hides_no_hint_and_no_hint_is_longer_than_the_run() {
    let after = |elapsed_ms: u64| {
        hints(&[], json!({ "elapsed_ns": elapsed_ms * MS, "devices": [flushing(1000, 1990, 8)] }))
    };
    assert!(after(86_400_000)[0].contains("about 2.00 s"));
    assert!(after(1500)[0].contains("about 1.50 s"));
}

#[test]
fn more_memory_is_advised_only_for_a_full_guest_that_reads_again() {
    let roomy = json!({ "memory_bytes": 512 * MIB, "devices": [reading(400, 100)] });
    assert_eq!(hints(&["--balloon"], roomy.clone()).len(), 1);
    for stats in [roomy, json!({ "devices": [reading(11_000, 9000)] })] {
        assert_eq!(hints(&[], stats), [""; 0]);
    }
}

#[test]
fn a_share_gets_the_advice_that_suits_its_cache_mode() {
    let advice = |share| {
        let hints = hints(&[], json!({ "shares": [share] }));
        hints.iter().map(|hint| hint.split(": ").nth(2).unwrap()).collect::<String>()
    };
    assert!(
        advice(share("never", "read", 9000, [400, 100]))
            .ends_with("only this guest changes the directory")
    );
    assert!(advice(share("auto", "getattr", 9000, [0, 0])).starts_with("try cache=always"));
    assert!(advice(share("always", "read", 9000, [400, 100])).starts_with("try --memory"));
    assert!(advice(share("auto", "read", 9000, [400, 100])).starts_with("try --memory"));
    assert_eq!(advice(share("auto", "fsync", 900, [0, 0])), "commit fewer, larger transactions");
    // No cache spares the large reads of one pass, and no memory those after each open.
    assert_eq!(advice(share("never", "read", 9000, [9000, 9000])), "");
    assert_eq!(advice(share("auto", "read", 9000, [400, 10])), "");
    assert_eq!(advice(share("always", "lookup", 9000, [0, 0])), "");
}

#[test]
fn violations_get_their_time_at_every_level_of_counters() {
    let basic = json!({
        "exits": { "total": 100_000, "to_vmm": {} }, "threads": [vcpu(3000 * MS)],
        "kvm": { "pf_fixed": 50_000, "halt_poll_success_ns": 1500 * MS, "halt_poll_fail_ns": 500 * MS },
    });
    let regions = json!({ "total": 80_000, "by_region": { "ram": 40_000 } });
    let reasons = merged(basic.clone(), json!({ "ept_violations": regions }));
    let times = json!({ "time_ns_by_reason": { "ept_violation": 1400 * MS }, "to_vmm": {} });
    let timed = merged(reasons.clone(), json!({ "exits": times }));
    assert_eq!(hints(&["--pmem", "image"], basic.clone()), [""; 0]);
    assert_eq!(
        [basic, reasons, timed].map(|stats| hints(&[], stats).concat()),
        [
            "Hint: 50,000 EPT violations on RAM cost about 500 ms: try --prefault",
            "Hint: 40,000 EPT violations on RAM cost about 400 ms: try --prefault",
            "Hint: 40,000 EPT violations on RAM cost about 700 ms: try --prefault",
        ]
    );
}
