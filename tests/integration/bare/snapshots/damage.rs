//! Snapshots that are damaged, or come from another host, are refused before the guest runs.

use serde_json::{Value, json};
use turnstile::{Disk, Transport};

use super::*;

/// Leaves the snapshot `saved`, and returns its state.
fn save(scratch: &Scratch, transport: Transport) -> Vec<u8> {
    let disk = Disk::new(scratch.path(DISK)).read_only(true);
    let builder = builder(scratch, &[read(0, 512), Step::Wait]).transport(transport);
    Guest::boot(builder.disk(disk)).vm.snapshot(scratch.path("saved")).unwrap();
    scratch.read("saved/state")
}

fn json_of(state: &[u8]) -> Value {
    serde_json::from_str(str::from_utf8(state).unwrap().split_once('\n').unwrap().1).unwrap()
}

fn write_state(scratch: &Scratch, version: u32, state: &Value) {
    let json = state.to_string();
    let checksum = crc32fast::hash(json.as_bytes());
    scratch.write("saved/state", format!("turnstile-snapshot {version} {checksum:08x}\n{json}"));
}

fn start_paused(scratch: &Scratch) -> Result<Vm, turnstile::Error> {
    Vm::restore(scratch.path("saved"))?.working_set_dir(None).prepare()?.start_paused()
}

#[track_caller]
fn assert_refused(scratch: &Scratch, part: &str) {
    let error = start_paused(scratch).unwrap_err();
    let message = error.to_string();
    assert!(error.is_configuration() && message.starts_with("--restore /"), "{message}");
    assert!(message.contains(part), "{part:?} is not in {message:?}");
}

#[test]
fn a_flipped_bit_or_a_cut_anywhere_in_the_state_is_found() {
    let scratch = Scratch::new();
    let state = save(&scratch, Transport::Pci);
    for at in (0..40).chain((40..state.len()).step_by(211)).chain([state.len() - 1]) {
        let mut flipped = state.clone();
        flipped[at] ^= 1 << (at % 8);
        for damaged in [&flipped, &state[..at]] {
            scratch.write("saved/state", damaged);
            assert!(start_paused(&scratch).is_err_and(|error| error.is_configuration()), "{at}");
        }
    }
    assert_refused(&scratch, "its `state` is damaged: the checksum does not match");
    scratch.write("saved/state", &state);
    start_paused(&scratch).unwrap();
}

#[test]
fn a_later_version_and_missing_files_are_named() {
    let scratch = Scratch::new();
    assert_refused(&scratch, "No such file or directory");
    let state = save(&scratch, Transport::Pci);
    write_state(&scratch, 2, &json!({ "all": "new" }));
    assert_refused(&scratch, "version 2 of the format, and this Turnstile reads up to 1");
    scratch.write("saved/state", state);
    scratch.resize("saved/memory", 4096);
    assert_refused(&scratch, "its `memory` is damaged: it has 4096 bytes");
    fs::remove_file(scratch.path("saved/memory")).unwrap();
    assert_refused(&scratch, "cannot open its `memory`");
    fs::remove_file(scratch.path("saved/state")).unwrap();
    assert_refused(&scratch, "it is not a snapshot");
}

#[test]
fn another_processor_is_refused_by_name() {
    const EAX: usize = 3;
    const EDX: usize = 6;
    let scratch = Scratch::new();
    let state = json_of(&save(&scratch, Transport::Pci));
    let with_leaf_1 = |register: usize, bit: u32| {
        let mut state = state.clone();
        let leaves = state["kvm"]["cpuid"].as_array_mut().unwrap();
        let value = &mut leaves.iter_mut().find(|leaf| leaf[0] == 1).unwrap()[register];
        *value = json!(value.as_u64().unwrap() ^ 1 << bit);
        write_state(&scratch, 1, &state);
    };
    with_leaf_1(EAX, 4);
    assert_refused(&scratch, ", and this host has ");
    // No processor has the reserved bit 10.
    with_leaf_1(EDX, 10);
    assert_refused(
        &scratch,
        "a feature that this host lacks: bit 10 of EDX in the CPUID leaf 0x1.0",
    );

    let mut unknown_msr = state.clone();
    unknown_msr["kvm"]["vcpus"][0]["msrs"]["305419896"] = json!(1);
    write_state(&scratch, 1, &unknown_msr);
    assert_refused(&scratch, "this host's KVM refuses 0x1 for the MSR 0x12345678");
}

/// The paths to the values in `value`. Of a long array only the first few are taken.
fn pointers(value: &Value, path: &str, found: &mut Vec<String>) {
    found.push(path.into());
    match value {
        Value::Object(fields) if !path.ends_with("/msrs") => {
            for (name, field) in fields {
                pointers(field, &format!("{path}/{name}"), found);
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate().take(2) {
                pointers(item, &format!("{path}/{index}"), found);
            }
        }
        _ => {}
    }
}

/// The checksum keeps such states out in practice. None may panic all the same.
#[test]
fn any_value_under_a_good_checksum_is_refused_or_restored() {
    let scratch = Scratch::new();
    let mut outcomes = [0, 0];
    for transport in [Transport::Pci, Transport::Mmio] {
        let state = json_of(&save(&scratch, transport));
        let mut paths = Vec::new();
        pointers(&state, "", &mut paths);
        paths.retain(|path| transport == Transport::Pci || path.starts_with("/devices"));
        for (turn, path) in paths.iter().enumerate() {
            let mut changed = state.clone();
            let value = changed.pointer_mut(path).unwrap();
            *value = match &*value {
                Value::Number(_) => json!([0, 255, 65535, u32::MAX.into(), u64::MAX][turn % 5]),
                Value::Array(_) => json!([]),
                Value::Object(_) => json!({}),
                Value::String(_) => json!("../x"),
                _ => continue,
            };
            write_state(&scratch, 1, &changed);
            outcomes[usize::from(start_paused(&scratch).is_ok())] += 1;
        }
        fs::remove_dir_all(scratch.path("saved")).unwrap();
    }
    assert!(outcomes.iter().all(|count| *count > 20), "{outcomes:?}");
}
