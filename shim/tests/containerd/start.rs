//! The `start` command, called as containerd calls it. No VM boots.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use containerd_shim::api::ShutdownRequest;
use containerd_shim::protos::ttrpc::context::Context;
use containerd_shim::protos::{Client, TaskClient};
use serde_json::json;

use crate::daemon::{SHIM, wait_for_shim_processes};

/// Starts a shim for the container `id` of the pod `pod`.
fn start(containerd: &Path, id: &str) -> Child {
    let bundle = containerd.with_file_name(id);
    let annotations = json!({ "io.kubernetes.cri.sandbox-id": "pod" });
    let spec = json!({ "root": {}, "linux": {}, "annotations": annotations });
    fs::create_dir_all(&bundle).unwrap();
    fs::write(bundle.join("config.json"), spec.to_string()).unwrap();
    fs::write(bundle.join("log"), "").unwrap();
    let mut command = Command::new(SHIM);
    command.current_dir(bundle).env("TTRPC_ADDRESS", containerd).stdout(Stdio::piped());
    command.args(["-namespace", "test", "-id", id, "-address"]).arg(containerd).arg("start");
    command.spawn().unwrap()
}

#[test]
fn of_two_shims_that_start_on_one_socket_one_stays_and_serves_it() {
    let dir = tempfile::tempdir().unwrap();
    let containerd = dir.path().join("containerd");
    let _events = UnixListener::bind(&containerd).unwrap();
    let address = containerd_shim::socket_address(containerd.to_str().unwrap(), "test", "pod");
    let socket = Path::new(address.strip_prefix("unix://").unwrap());
    fs::create_dir_all(socket.parent().unwrap()).unwrap();

    for has_dead_shims_socket in [false, true] {
        if has_dead_shims_socket {
            drop(UnixListener::bind(socket).unwrap());
        }
        for shim in [start(&containerd, "pod"), start(&containerd, "member")] {
            let output = shim.wait_with_output().unwrap();
            assert!(output.status.success(), "{output:?}");
            assert_eq!(output.stdout, address.as_bytes());
        }
        wait_for_shim_processes(1);

        let client = TaskClient::new(Client::connect(&address).unwrap());
        // The shim may be gone before its response is out. Its end shows that it has got the
        // request.
        let _ = client.shutdown(Context::default(), &ShutdownRequest::new());
        drop(client);
        wait_for_shim_processes(0);
        assert!(!socket.exists());
    }
}
