//! Starting, counting, idling and ending.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};
use turnstile_fsd::{Cache, Options, Server};

use crate::guest::*;
use crate::site::{Site, eventually, status};

#[test]
fn bad_options_are_refused_by_name() {
    let site = Site::new();
    let refusal = |dir: &str, adjust: fn(&mut Options)| {
        let mut options = Options::new(site.path(dir));
        adjust(&mut options);
        Server::spawn(&options).err().unwrap().to_string()
    };
    assert!(refusal("missing", |_| ()).contains("missing: No such file"));
    assert!(refusal("file", |_| ()).contains("file: Not a directory"));
    assert!(refusal("", |it| it.queues = 0).contains("1 to 64 request queues"));
    assert!(refusal("", |it| it.dax_window = 4096).contains("multiple of 2 MiB"));
    assert!(refusal("", |it| (it.writeback, it.cache) = (true, Cache::Never)).contains("cache"));
}

#[test]
fn a_directory_whose_name_is_not_utf_8_is_served() {
    let site = Site::new();
    let dir = site.path(OsStr::from_bytes(b"caf\xe9"));
    fs::create_dir(&dir).unwrap();
    fs::write(dir.join("inside"), "").unwrap();
    let (_server, mut guest) = site.serve_with(|options| options.dir = dir);
    assert!(guest.lookup(ROOT, "inside").is_ok());
}

#[test]
fn the_child_ends_with_its_socket_and_its_counts_remain() {
    let site = Site::new();
    let (server, mut guest) = site.serve_with(|options| options.queues = 2);
    guest.node("file");
    guest.queue = 2;
    assert!(guest.lookup(ROOT, "missing").is_err());
    guest.send(&guest.message(999, ROOT, &[]));
    let operations = server.operations();
    let counts: Vec<_> = operations.iter().map(|it| (it.name, it.count, it.errors)).collect();
    assert_eq!(counts, [("unknown", 1, 1), ("lookup", 2, 1), ("init", 1, 0)]);
    let init = &operations[2];
    assert_eq!(init.latency[init.total_ns.ilog2() as usize + 1], 1);

    let process = format!("/proc/{}", server.id());
    drop(guest);
    eventually("the child ends", || status(&process, "State").starts_with('Z').then_some(()));
    assert_eq!(server.operations(), operations);
    assert!(!server.cpu_time().unwrap().total.is_zero());
    drop(server);
    assert!(!Path::new(&process).exists());
}

#[test]
fn a_terminals_signals_do_not_end_it_but_a_drop_does() {
    let site = Site::new();
    let (server, mut guest) = site.serve();
    let id = server.id();
    for signal in [Signal::INT, Signal::QUIT, Signal::HUP, Signal::TSTP] {
        kill_process(Pid::from_raw(id.cast_signed()).unwrap(), signal).unwrap();
    }
    assert!(guest.lookup(ROOT, "file").is_ok());
    drop(server);
    assert!(!Path::new(&format!("/proc/{id}")).exists());
}

#[test]
fn every_thread_sleeps_when_the_guest_is_idle() {
    let site = Site::new();
    let (server, mut guest) = site.serve();
    for _ in 0..100 {
        guest.node("file");
    }
    for thread in fs::read_dir(format!("/proc/{}/task", server.id())).unwrap() {
        let thread = thread.unwrap().path();
        eventually("it sleeps", || status(&thread, "State").starts_with('S').then_some(()));
    }
}
