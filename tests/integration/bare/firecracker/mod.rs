//! Turnstile in Firecracker's place.

mod client;
mod devices;
mod metrics;
mod snapshots;

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::{env, fs};

use client::Client;
use serde_json::{Value, json};
use turnstile_bare::line::Completed;
use turnstile_bare::step::{Check, Load, Provocation, Provoke};
use turnstile_bare::{Step, command_line};
use turnstile_lab::{Process, Signal};

use crate::pick;
use crate::support::*;

fn serve(scratch: &Scratch, command: Command) -> (Process, Client) {
    client::serve_in(scratch.dir(), command)
}

/// Starts a [`configured`] VM, and returns once its guest has reached its first wait.
fn serve_until_waiting(scratch: &Scratch, command: Command) -> (Process, Client) {
    let (mut vm, client) = serve(scratch, command);
    vm.wait_for("waiting\n");
    (vm, client)
}

/// Lets a waiting guest go on to its next wait.
fn advance(vm: &mut Process) {
    vm.send("\n");
    vm.wait_for("waiting\n");
}

/// A VM with a root drive that takes these steps, and has what `more` has.
fn configured(scratch: &Scratch, steps: &[Step], more: Value) -> Command {
    let mut config = json!({
        "boot-source": { "kernel_image_path": KERNEL, "boot_args": command_line(steps) },
        "drives": [{ "drive_id": "root", "path_on_host": DISK, "is_root_device": true }],
    });
    config.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap());
    scratch.write("vm.json", config.to_string());
    let mut command = scratch.turnstile();
    command.args(["--config-file", "vm.json"]);
    command
}

fn go_through_the_list(program: Command, failures_change_nothing: bool) {
    let scratch = Scratch::new();
    for name in ["other.img", "pmem.img"] {
        scratch.resize(name, 2 << 20);
    }
    let (_process, mut client) = serve(&scratch, program);
    for line in include_str!("requests.txt").lines().skip(1) {
        let mut words = line.splitn(4, ' ');
        let [status, method, path, body] = [(); 4].map(|()| words.next().unwrap_or_default());
        let before = client.get("/vm/config");
        let (given, answer) = client.ask(method, path, body);
        if given == 400 && failures_change_nothing {
            assert_eq!(client.get("/vm/config"), before, "{line}");
        }
        assert_eq!(given.to_string(), status, "{line}: {answer}");
        assert_eq!(answer["fault_message"].is_string(), given == 400, "{line}: {answer}");
    }
}

#[test]
fn good_and_bad_requests_get_firecrackers_statuses_and_bad_ones_change_nothing() {
    go_through_the_list(Command::new(env!("CARGO_BIN_EXE_turnstile")), true);
}

#[test]
#[ignore = "it checks the list against the program that $FIRECRACKER names"]
fn firecracker_gives_those_statuses() {
    let program = env::var_os("FIRECRACKER").expect("FIRECRACKER is set");
    go_through_the_list(Command::new(program), false);
}

#[test]
fn a_file_boots_with_firecrackers_defaults_and_leaves_a_log_and_metrics() {
    for (flag, transport) in [("--show-level", "Mmio"), ("--enable-pci", "Pci")] {
        let scratch = Scratch::new();
        let steps = [Step::Hello, write(0, 4096, 7), read(0, 512)];
        let mut command =
            configured(&scratch, &steps, json!({ "metrics": { "metrics_path": "metrics" } }));
        let console = run(command.args(["--no-api", "--id", "mine", "--log-path", "log", flag]));
        assert_eq!(format!("{:?}", console.disk().transport), transport);
        assert_eq!((console.completions()[1], console.stderr.as_str()), (read_of(&[7; 512]), ""));
        assert!(console.stdout.contains(" root=/dev/vda rw") && !console.stdout.contains("quiet"));
        assert!(String::from_utf8(scratch.read("log")).unwrap().contains(" [mine:main"));
        let lines = scratch.read("metrics");
        let lines = serde_json::Deserializer::from_slice(&lines).into_iter::<Value>();
        let [at_start, metrics] = lines.map(Result::unwrap).collect::<Vec<_>>().try_into().unwrap();
        assert_eq!(at_start["block"]["read_bytes"], 0);
        assert_eq!(
            [&metrics["block_root"]["write_bytes"], &metrics["block"]["read_bytes"]],
            [4096, 512]
        );
        let block = &metrics["block"];
        assert_eq!([&block["read_count"], &block["write_count"]], [1, 1]);
        let writes = &metrics["turnstile"]["devices"][0]["latency_by_operation"]["write"];
        assert_eq!(block["write_agg"]["sum_us"], writes["total_ns"].as_u64().unwrap() / 1000);
    }
}

#[test]
fn a_drive_changes_its_image_and_its_limit_under_a_running_guest() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("allowed")).unwrap();
    for name in ["allowed/new.img", "secret.img"] {
        scratch.write(name, vec![9; 2 * DISK_BYTES]);
    }
    let load = Load { depth: 16, millis: 300, check: Check::Nothing, ..Load::default() };
    let steps = [
        read(0, 512),
        Step::Wait,
        Step::Load(load),
        Step::Wait,
        read(DISK_SECTORS, 512),
        read(0, 512),
        Step::Wait,
    ];
    let mut command = configured(&scratch, &steps, json!({}));
    command.args(["--drive-dir", "allowed"]);
    let (mut vm, mut client) = serve(&scratch, command);
    vm.wait_for("waiting\n");
    let change = |path| json!({ "drive_id": "root", "path_on_host": path });
    let (status, refusal) = client.ask("PATCH", "/drives/root", change("secret.img"));
    assert!(status == 400 && refusal.to_string().contains("--drive-dir"), "{refusal}");

    scratch.evict_disk();
    vm.send("\n");
    for it in [DISK, "allowed/new.img"] {
        client.tell("PATCH", "/drives/root", change(it));
    }
    vm.wait_for("waiting\n");
    let limit = json!({ "ops": { "size": 1, "refill_time": 500 } });
    client.tell("PATCH", "/drives/root", json!({ "drive_id": "root", "rate_limiter": limit }));
    vm.send("\n");
    vm.wait_for("waiting\n");
    let disk = client.ask("GET", "/stats", "").1["devices"][0].take();
    assert_eq!([&disk["throttled"], &disk["errors"]], [1, 0]);
    assert_eq!(resume(vm).completions()[1..], [read_of(&[9; 512]); 2]);
}

#[test]
fn shares_and_the_serial_port_are_set_by_their_routes() {
    let scratch = Scratch::new();
    let (mut vm, mut client) = serve(&scratch, scratch.turnstile());
    let script = command_line(&[Step::Mount(Default::default()), Step::Flood]);
    client.tell("PUT", "/boot-source", json!({ "kernel_image_path": KERNEL, "boot_args": script }));
    client.tell(
        "PUT",
        "/shares/tag",
        json!({ "tag": "tag", "path_on_host": ".", "read_only": true }),
    );
    let limit = json!({ "size": 1000, "refill_time": 3_600_000_000_u64 });
    client.tell("PUT", "/serial", json!({ "serial_out_path": "serial", "rate_limiter": limit }));
    client.tell("PUT", "/actions", json!({ "action_type": "InstanceStart" }));
    turnstile_lab::eventually("the guest has printed far more", || {
        let exits = client.ask("GET", "/stats", "").1["exits"]["to_vmm"]["io"].as_u64();
        (exits > Some(10_000)).then_some(())
    });
    client.tell("PATCH", "/vm", json!({ "state": "Paused" }));
    assert_eq!(client.ask("GET", "/", "").1["state"], "Paused");
    let printed = String::from_utf8(scratch.read("serial")).unwrap();
    assert!(printed.len() == 1000 && printed.contains("mounted"), "{printed}");
    vm.signal(Signal::TERM);
    assert_eq!(vm.finish().assert_code(143).stdout, "");
}

#[test]
fn a_console_that_nobody_reads_does_not_hold_the_guest_up() {
    let scratch = Scratch::new();
    rustix::fs::mkfifoat(rustix::fs::CWD, scratch.path("fifo"), 0o600.into()).unwrap();
    let serial = json!({ "serial": { "serial_out_path": "fifo" } });
    let (_vm, mut client) = serve(&scratch, configured(&scratch, &[Step::Flood], serial));
    let beyond_the_pipe = (80 << 10) * turnstile_bare::PORT_ACCESSES_PER_BYTE;
    turnstile_lab::eventually("the guest has printed more than fits", || {
        let exits = client.ask("GET", "/stats", "").1["exits"]["to_vmm"]["io"].as_u64();
        (exits > Some(beyond_the_pipe)).then_some(())
    });
}

#[test]
fn the_version_is_that_of_the_api_as_clients_parse_it() {
    let scratch = Scratch::new();
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_turnstile"), scratch.path("firecracker"))
        .unwrap();
    let printed = run(Command::new(scratch.path("firecracker")).arg("--version")).stdout;
    assert_eq!(printed.lines().next(), Some("Firecracker v1.16.1"));
    assert!(printed.contains(concat!("Turnstile ", env!("CARGO_PKG_VERSION"))), "{printed}");
}

#[test]
fn the_start_of_a_guest_that_ends_at_once_is_answered() {
    let scratch = Scratch::new();
    let boot = json!({ "kernel_image_path": KERNEL, "boot_args": command_line(&[]) });
    for _ in 0..20 {
        let (vm, mut client) = serve(&scratch, scratch.turnstile());
        client.tell("PUT", "/boot-source", boot.clone());
        client.tell(
            "PUT",
            "/machine-config",
            json!({ "vcpu_count": 2, "mem_size_mib": 16, "smt": true }),
        );
        client.act("InstanceStart");
        vm.finish().assert_code(0);
    }
}

#[test]
fn a_failed_start_names_the_key_and_can_be_mended() {
    let scratch = Scratch::new();
    scratch.resize("odd.img", 1 << 20);
    let (mut vm, mut client) = serve(&scratch, scratch.turnstile());
    let start = json!({ "action_type": "InstanceStart" });
    let boot =
        |path| json!({ "kernel_image_path": path, "boot_args": command_line(&[Step::Wait]) });
    let machine = |mib: u64| json!({ "vcpu_count": 1, "mem_size_mib": mib });
    let pmem = |is_ro| json!({ "id": "p", "path_on_host": "odd.img", "read_only": is_ro });
    for (path, bad, good, key) in [
        ("/boot-source", boot(DISK), boot(KERNEL), "kernel_image_path"),
        ("/machine-config", machine(1 << 40), machine(16), "mem_size_mib"),
        ("/pmem/p", pmem(false), pmem(true), "read_only"),
    ] {
        client.tell("PUT", path, bad);
        let reason = client.refused("PUT", "/actions", &start, key);
        assert!(!reason.contains("--") && !reason.contains("`,ro"), "{reason}");
        client.tell("PUT", path, good);
    }
    client.act("InstanceStart");
    vm.wait_for("waiting\n");
}

#[test]
fn metadata_comes_from_a_file_and_keeps_to_its_limit() {
    let scratch = Scratch::new();
    scratch.write("data.json", "\u{feff}{\r\n\"a\": \"1\", \"b\": \"2\"}");
    let mut command = scratch.turnstile();
    command.args(["--metadata", "data.json", "--mmds-size-limit", "20"]);
    let (_process, mut client) = serve(&scratch, command);
    client.tell("PATCH", "/mmds", json!({ "a": null, "c": "3" }));
    assert_eq!(client.ask("PATCH", "/mmds", json!({ "d": "4" })).0, 413);
    assert_eq!(client.get("/mmds"), json!({ "b": "2", "c": "3" }));
}

#[test]
fn each_of_the_users_filters_binds_its_own_threads() {
    // Classic BPF: load the call's number, and trap if it is `call`.
    let forbid = |call: libc::c_long| {
        let give = |action: u32| u64::from(action) << 32 | 0x06;
        let compare = call.cast_unsigned() << 32 | 1 << 24 | 0x15;
        vec![0x20, compare, give(libc::SECCOMP_RET_TRAP), give(libc::SECCOMP_RET_ALLOW)]
    };
    for (category, call, status) in [
        ("vcpu", libc::SYS_ioctl, 148),
        ("vmm", libc::SYS_ppoll, 148),
        ("api", libc::SYS_accept4, 148),
        ("vcpu", libc::SYS_accept4, 0),
    ] {
        let scratch = Scratch::new();
        let mut filters =
            BTreeMap::from(["vmm", "api", "vcpu"].map(|it| (it, forbid(libc::SYS_mount))));
        filters.insert(category, forbid(call));
        scratch.write("filters", bitcode::serialize(&filters).unwrap());
        let last = if status == 0 { Step::Hello } else { Step::Idle };
        let mut command = configured(&scratch, &[read(0, 512), last], json!({}));
        Process::run(command.args(["--api-sock", "api", "--seccomp-filter", "filters"]))
            .assert_code(status);
    }
}

#[test]
fn the_broker_goes_with_its_vm_and_a_guest_outlives_the_broker() {
    let scratch = Scratch::new();
    let broker_of = |vm: &Process| {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", vm.id())).unwrap();
        rustix::process::Pid::from_raw(children.trim().parse().unwrap()).unwrap()
    };
    let (mut vm, _) = serve_until_waiting(&scratch, configured(&scratch, &[Step::Wait], json!({})));
    rustix::process::kill_process(broker_of(&vm), Signal::KILL).unwrap();
    vm.wait_for_stderr("the guest runs on");
    resume(vm);

    let (mut vm, mut client) =
        serve_until_waiting(&scratch, configured(&scratch, &[Step::Wait], json!({})));
    client.get("/");
    vm.signal(Signal::KILL);
    assert_eq!(std::io::Read::read(&mut client.0, &mut [0]).unwrap(), 0);
}

#[test]
fn the_socket_is_its_owners_and_no_client_holds_up_another_or_the_guest() {
    let scratch = Scratch::new();
    let (mut vm, mut stalled) =
        serve(&scratch, configured(&scratch, &[Step::Wait, read(0, 512), Step::Wait], json!({})));
    assert_eq!(scratch.path("api0").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    stalled.send("PATCH /vm HTTP/1.1\r\nContent-Length: 19\r\n\r\n{\"state\"");
    let (status, refusal) =
        Client::connect(&scratch.path("api0")).ask("PATCH", "/vm", " ".repeat(51_201));
    assert!(status == 400 && refusal.to_string().contains("51200"), "{refusal}");
    let padded = format!("{:51200}", r#"{"state": "Resumed"}"#);
    assert_eq!(Client::connect(&scratch.path("api0")).ask("PATCH", "/vm", padded).0, 204);
    vm.wait_for("waiting\n");
    vm.send("\n");
    vm.wait_for("waiting\n");
    assert_eq!(stalled.answer(), (400, json!({ "fault_message": "the request is not complete" })));
    assert_eq!(resume(vm).all(pick!(Completed))[0].status, Completed::OK);
}

#[test]
fn the_boot_timer_logs_when_the_guest_says_so() {
    let scratch = Scratch::new();
    let signal = Provoke { by: Provocation::BootTimer, count: 2, address: 0xc000_0000 };
    let mut command = configured(&scratch, &[Step::Provoke(signal)], json!({}));
    run(command.args(["--no-api", "--boot-timer", "--log-path", "log"]));
    assert_eq!(
        String::from_utf8(scratch.read("log")).unwrap().matches("Guest-boot-time =").count(),
        1
    );
}
