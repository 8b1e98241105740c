//! The parts of Firecracker's API that take root: taps and page-fault handlers.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::thread;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde_json::{Value, json};
use turnstile_bare::{Step, command_line};
use turnstile_lab::{Process, enter_network_namespace};

use crate::client::{Client, load, serve_in};
use crate::support::*;

fn serve(scratch: &Scratch) -> (Process, Client) {
    let mut command = scratch.turnstile();
    command.arg("--enable-pci");
    serve_in(scratch.dir(), command)
}

fn start(vm: &mut Process, client: &mut Client, steps: &[Step]) {
    let boot = json!({ "kernel_image_path": KERNEL, "boot_args": command_line(steps) });
    client.tell("PUT", "/boot-source", boot);
    client.tell("PUT", "/machine-config", json!({ "vcpu_count": 1, "mem_size_mib": 8 }));
    client.act("InstanceStart");
    vm.wait_for("waiting\n");
}

fn has_link(name: &str) -> bool {
    Command::new("ip").args(["link", "show", name]).output().unwrap().status.success()
}

#[test]
fn a_missing_tap_is_created_by_its_request_and_goes_with_its_interface() {
    enter_network_namespace();
    let scratch = Scratch::new();
    let interface = |id: &str, tap: &str| json!({ "iface_id": id, "host_dev_name": tap });
    let (mut vm, mut client) = serve(&scratch);
    client.tell("PUT", "/network-interfaces/a", interface("a", "early"));
    assert!(has_link("early"));
    client.refused("PUT", "/network-interfaces/b", interface("b", "early"), "early");
    start(&mut vm, &mut client, &[Step::Wait]);
    client.tell("PUT", "/network-interfaces/b", interface("b", "late"));
    assert_eq!(client.ask("DELETE", "/network-interfaces/a", "").0, 204);
    assert!(has_link("late") && !has_link("early"));
    client.snapshot("Full", "memory");

    let (clone, mut second) = serve(&scratch);
    let mut body = load("File", "memory");
    second.refused("PUT", "/snapshot/load", &body, "network_overrides");
    body["network_overrides"] = json!([interface("b", "other")]);
    second.tell("PUT", "/snapshot/load", body);
    assert!(has_link("other"));
    resume(clone);
}

/// Takes the regions and the userfaultfd, as Firecracker's handlers do.
fn receive_handshake(vm: &UnixStream) -> (Vec<Value>, OwnedFd) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut bytes = [0; 1024];
    let parts = &mut [IoSliceMut::new(&mut bytes)];
    let len = recvmsg(vm, parts, &mut control, RecvFlags::CMSG_CLOEXEC).unwrap().bytes;
    let Some(RecvAncillaryMessage::ScmRights(mut fds)) = control.drain().next() else {
        panic!("no descriptor has come");
    };
    (serde_json::from_slice(&bytes[..len]).unwrap(), fds.next().unwrap())
}

/// Fills every region with one UFFDIO_COPY, and lets go of the userfaultfd.
fn supply_all(listener: &UnixListener, memory: &[u8]) {
    const COPY: libc::Ioctl = libc::_IOWR::<[u64; 5]>(0xaa, 3);
    let (regions, faults) = receive_handshake(&listener.accept().unwrap().0);
    for region in regions {
        let [address, offset, size, page] = ["base_host_virt_addr", "offset", "size", "page_size"]
            .map(|key| region[key].as_u64().unwrap());
        assert_eq!((offset + size, page), (memory.len() as u64, 4096));
        let mut copy = [address, memory.as_ptr() as u64 + offset, size, 0, 0];
        // SAFETY: the request reads `size` bytes of `memory`, and writes to `copy`.
        assert_eq!(unsafe { libc::ioctl(faults.as_raw_fd(), COPY, &raw mut copy) }, 0);
    }
}

#[test]
fn a_handler_supplies_the_memory_of_a_restored_guest() {
    let scratch = Scratch::new();
    let (mut vm, mut client) = serve(&scratch);
    let root = json!({ "drive_id": "a", "path_on_host": DISK, "is_root_device": true });
    client.tell("PUT", "/drives/a", root);
    start(&mut vm, &mut client, &[write(0, 512, 3), Step::Wait, read(0, 512)]);
    client.snapshot("Full", "memory");

    let listener = UnixListener::bind(scratch.path("handler")).unwrap();
    let memory = scratch.read("memory");
    let (clone, mut client) = serve(&scratch);
    thread::scope(|scope| {
        scope.spawn(|| supply_all(&listener, &memory));
        client.tell("PUT", "/snapshot/load", load("Uffd", "handler"));
    });
    assert_eq!(resume(clone).completions(), [read_of(&[3; 512])]);
}
