//! The lines of metrics.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

use super::*;

/// The lines that wait in `fifo`, each of which must be whole.
fn take_lines(mut fifo: &File) -> Vec<Value> {
    let mut bytes = Vec::new();
    assert_eq!(fifo.read_to_end(&mut bytes).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    let text = String::from_utf8(bytes).unwrap();
    assert!(text.ends_with('\n'));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_full_fifo_gets_whole_lines_or_none_and_no_count_is_lost() {
    let scratch = Scratch::new();
    rustix::fs::mkfifoat(rustix::fs::CWD, scratch.path("fifo"), 0o600.into()).unwrap();
    let fifo = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(scratch.path("fifo"));
    let fifo = fifo.unwrap();
    let metrics = json!({ "metrics_path": "fifo", "emit_id": true, "properties": { "zone": "a" } });
    let steps = [Step::Wait, read(0, 512), Step::Wait];
    let command = configured(&scratch, &steps, json!({ "metrics": metrics }));
    let (mut vm, mut client) = serve_until_waiting(&scratch, command);

    let flush = json!({ "action_type": "FlushMetrics" });
    let written = (0..1000).take_while(|_| client.ask("PUT", "/actions", &flush).0 == 204).count();
    advance(&mut vm);
    client.refused(
        "PATCH",
        "/drives/root",
        json!({ "drive_id": "root", "path_on_host": "no" }),
        "no",
    );
    client.set_state("Paused");
    client.refused("PUT", "/actions", &flush, "full");
    assert_eq!(take_lines(&fifo).len(), 1 + written);

    client.act("FlushMetrics");
    let [line] = take_lines(&fifo).try_into().unwrap();
    assert_eq!([&line["id"], &line["properties"]["zone"]], ["anonymous-instance", "a"]);
    for (group, key, count) in [
        ("block", "read_bytes", 512),
        ("block_root", "update_fails", 1),
        ("logger", "missed_metrics_count", 2),
        ("put_api_requests", "actions_count", 3),
        ("put_api_requests", "actions_fails", 2),
        ("patch_api_requests", "drive_fails", 1),
        ("net", "rx_bytes_count", 0),
        ("mmds", "rx_count", 0),
        ("balloon", "inflate_count", 0),
    ] {
        assert_eq!(line[group][key], count, "{group}.{key}");
    }
    assert!(line["vcpu"]["exit_io_out"].as_u64() > Some(0), "{line}");
    assert!(line["latencies_us"]["pause_vm"].as_u64() > Some(0), "{line}");
}
