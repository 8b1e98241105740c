//! Volumes as the kubelet lays them out.

use std::fs;

use turnstile_lab::{Process, load_modules};

use crate::daemon::Daemon;
use crate::network::host;

const IN_POD: &str = "--annotation=io.kubernetes.cri.sandbox-id=pod";

#[test]
#[ignore = "it starts a pod of four containers; `scripts/test --long` runs it"]
fn a_config_map_raises_events_an_empty_dir_is_the_guests_and_a_block_volume_keeps_its_data() {
    let daemon = Daemon::start();
    daemon.detach("pod", &[IN_POD], "sleep 10000");
    a_config_map_raises_the_kubelets_events(&daemon);
    an_empty_dir_in_memory_outlasts_its_containers(&daemon);
    daemon.remove("pod");
    daemon.assert_nothing_is_left();
}

fn bind(source: &str, destination: &str, mode: &str) -> String {
    format!("--mount=type=bind,src={source},dst={destination},options=rbind:{mode}")
}

fn a_config_map_raises_the_kubelets_events(daemon: &Daemon) {
    let dir = daemon.path("config").display().to_string();
    let publish = |version: &str| {
        host(&format!(
            "mkdir -p {dir}/..{version}; cd {dir}; echo {version} > ..{version}/key
             chown 0:77 ..{version}/key; chmod 640 ..{version}/key
             ln -s ..{version} ..data_tmp; mv -T ..data_tmp ..data; ln -sfT ..data/key key"
        ))
    };
    publish("one");
    // The calls are inotify_init and inotify_add_watch, for IN_MOVED_TO.
    let script = "stat -Lc '%g %a' /config/key; cat /config/key; ! touch /config/new 2> /dev/null
        perl -e '$| = 1; $path = q(/config); $fd = syscall(253); syscall(254, $fd, $path, 0x80);
                 print qq(watching\\n); open(EVENTS, qq(<&=$fd)); sysread(EVENTS, $event, 99);
                 print unpack(q(x16 Z*), $event), q( )'
        cat /config/key";
    let mount = bind(&dir, "/config", "ro");
    let flags = [&[IN_POD, "--rm", &mount][..], &crate::daemon::HOST_PROGRAMS].concat();
    let mut watcher = Process::spawn(&mut daemon.run("watcher", &flags, script));
    watcher.wait_for("watching");
    publish("two");
    assert_eq!(watcher.finish().assert_code(0).stdout, "77 640\none\nwatching\n..data two\n");
}

/// The second container also has a raw block volume.
fn an_empty_dir_in_memory_outlasts_its_containers(daemon: &Daemon) {
    let [dir, part, image] = ["kubernetes.io~empty-dir/cache", "part", "image"]
        .map(|name| daemon.path(name).display().to_string());
    load_modules(&["loop"]);
    let device = host(&format!(
        "mkdir -p {dir} {part}; mount -t tmpfs -o size=8m,mode=2770,gid=77 tmpfs {dir}
         mkdir {dir}/sub; mount --bind {dir}/sub {part}
         truncate -s 1M {image}; losetup --find --show {image}"
    ));
    let device = device.trim();
    let run = |flags: &[&str], script: &str| {
        let flags = [&[IN_POD, "--rm"], flags].concat();
        Process::run(&mut daemon.run("member", &flags, script)).assert_code(0).stdout
    };
    run(&[&bind(&part, "/part", "rw")], "echo kept > /part/file");
    let script = format!(
        "stat -fc '%T %b' /cache; stat -c '%g %a' /cache /cache/sub; cat /cache/sub/file > {device}"
    );
    assert_eq!(
        run(&[&bind(&dir, "/cache", "rw"), "--device", device], &script),
        "tmpfs 2048\n77 2770\n77 2770\n"
    );
    assert!(!fs::exists(format!("{part}/file")).unwrap());
    host(&format!("umount {part} {dir}; losetup --detach {device}"));
    assert!(fs::read(image).unwrap().starts_with(b"kept\n"));
}
