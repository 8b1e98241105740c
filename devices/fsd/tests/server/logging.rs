//! A child's messages reach its parent's logger.

use std::sync::Mutex;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::site::{Site, eventually};

struct Recorder(Mutex<Vec<(Level, String)>>);

impl Log for Recorder {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        self.0.lock().unwrap().push((record.level(), record.args().to_string()));
    }

    fn flush(&self) {}
}

static RECORDER: Recorder = Recorder(Mutex::new(Vec::new()));

fn find(child: u32, text: &str) -> Option<Level> {
    let start = format!("file server {child}: {text}");
    let records = RECORDER.0.lock().unwrap();
    Some(records.iter().find(|(_, message)| message.starts_with(&start))?.0)
}

#[test]
fn a_child_logs_at_its_parents_level() {
    log::set_logger(&RECORDER).unwrap();
    let site = Site::new();
    let (quiet, _guest) = site.serve();
    let quiet_id = quiet.id();

    log::set_max_level(LevelFilter::Debug);
    drop(quiet);
    assert_eq!(find(quiet_id, "the guest has mounted"), None);

    let (mut live, _guest) = site.serve();
    assert_eq!(find(live.id(), "confined"), Some(Level::Debug));
    live.forward_log(&Default::default()).unwrap();
    eventually("the mount is logged", || find(live.id(), "the guest has mounted"));

    let (late, _guest) = site.serve();
    let late_id = late.id();
    drop(late);
    assert_eq!(find(late_id, "the guest has mounted"), Some(Level::Debug));
}
