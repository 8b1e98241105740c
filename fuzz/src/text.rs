//! What users write: the values of flags, Firecracker's JSON, and HTTP.

#[path = "../../src/args/disk.rs"]
mod disk;
#[path = "../../src/args/fields.rs"]
mod fields;
#[path = "../../src/args/net.rs"]
mod net;
#[path = "../../src/args/share.rs"]
mod share;
#[path = "../../src/args/size.rs"]
mod size;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use turnstile_api::firecracker::{Action, SERVER};
use turnstile_api::http::{Parsed, Request};

use crate::Input;

const ROUTES: &str = "actions boot-source machine-config drives/a pmem/a network-interfaces/a vsock \
                      entropy serial logger metrics shares/a devices/a vm vm/config \
                      balloon balloon/statistics balloon/hinting/start cpu-config hotplug/memory \
                      mmds mmds/config snapshot/create snapshot/load";

/// Gives the same bytes to each parser. Only a panic is a finding, so the results are ignored.
pub fn text(bytes: &[u8]) {
    flags(bytes);
    let _ = Action::of_file(bytes);
    let mut input = Input::new(bytes);
    let path = input.one_of(&ROUTES.split_whitespace().collect::<Vec<_>>()).into();
    let method = input.one_of(&["PUT", "PATCH", "GET", "DELETE"]).into();
    let _ = Action::of_request(&Request { method, path, body: input.rest().into() });

    let mut unread = bytes.to_vec();
    let mut left = bytes.len();
    while let Ok(Parsed::Whole { request, .. }) = SERVER.parse(&mut unread) {
        assert!(unread.len() + request.body.len() < left);
        left = unread.len();
        let _ = Action::of_request(&request);
    }
}

fn flags(bytes: &[u8]) {
    let word = || OsString::from_vec(bytes.into());
    let text = String::from_utf8_lossy(bytes);
    let _ = share::parse_rootfs(word());
    let _ = (disk::parse(word()), net::parse(&text), net::parse_vsock(word()));
    let _ =
        (share::parse_directory(word()), share::parse_socket(word()), share::parse_pmem(word()));
    let _ = (
        size::parse_mib(&text),
        size::parse_interval(&text),
        turnstile_api::control::parse_id(&text),
    );
}
