//! A whole job, as an ordinary user does it: from a pull to ten clones.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use turnstile_harness::program;
use turnstile_image::testing::{ImageBuilder, LayerBuilder, Registry};
use turnstile_lab::{Process, eventually};

use crate::unprivileged::{User, busybox, cached, id, ip};

/// The mirror's address, on the test's own network.
const MIRROR: [u8; 4] = [10, 7, 0, 1];

/// apt takes minutes on the emulated host.
const JOB_TIMEOUT: Duration = Duration::from_mins(20);

/// The body of `/` at this port of the host's, once it is served.
pub fn fetch(port: u16) -> String {
    eventually("the guest serves", || {
        let mut server = TcpStream::connect(("127.0.0.1", port)).ok()?;
        server.write_all(b"GET / HTTP/1.0\r\n\r\n").ok()?;
        let mut response = String::new();
        server.read_to_string(&mut response).ok()?;
        Some(response.split_once("\r\n\r\n")?.1.into())
    })
}

#[test]
#[ignore = "it takes minutes; `scripts/test --long` runs it"]
fn a_whole_job_pulls_installs_builds_serves_and_is_cloned() {
    let mut user = User::new();
    let registry = Registry::start();
    debian(&user.path("tree")).write_layout(user.path("layout"));
    let image = registry.push(&user.path("layout"), "team/builder:1");
    user.env.push(("SSL_CERT_FILE", registry.ca_file()));
    user.env.push(("DOCKER_CONFIG", registry.docker_config_dir()));
    let _mirror = start_mirror(&user.path("mirror"));
    start_name_server(&user.path("resolv.conf"));
    fs::write(user.path("work/Makefile"), "index.html:\n\techo built by $(MAKE) > $@\n").unwrap();

    let server = id("server");
    let flags = format!(
        "--image {image} -v .:/src -w /src --net user,allow=10.7.0.0/24:80 -p 8000:8000 -d --id {server} --"
    );
    let script = "apt-get update && apt-get install -y make && make && exec httpd -f -p 8000";
    let started = Process::spawn(&mut user.command(&flags, &["sh", "-c", script]));
    let started = started.timeout(JOB_TIMEOUT).finish().assert_code(0);
    assert!(started.stderr.contains("pulling "), "{started:?}");
    drop(registry);
    let mut log =
        Process::spawn(&mut user.command("logs --follow", &[&server])).timeout(JOB_TIMEOUT);
    log.wait_for("echo built by");
    assert_eq!(fetch(8000), "built by make\n");
    assert_eq!(fs::read_to_string(user.path("work/index.html")).unwrap(), "built by make\n");

    let save = Process::spawn(&mut user.command("snapshot --stop", &[&server, "../saved"]));
    save.timeout(JOB_TIMEOUT).finish().assert_code(0);
    let clones: Vec<_> = (8001..=8010).map(|port| (port, id(&format!("clone{port}")))).collect();
    for (port, id) in &clones {
        user.output(&format!("--restore ../saved -p {port}:8000 --detach --id {id}"), &[]);
        user.output("exec", &[id, "sh", "-c", &format!("echo {port} > /own")]);
    }
    for (port, id) in &clones {
        assert_eq!(fetch(*port), "built by make\n");
        let script = "cat /own; make --version | head -c 8; wget -qO- http://mirror.test/Packages | head -c 7";
        assert_eq!(
            user.output("exec", &[id, "sh", "-c", script]),
            format!("{port}\nGNU MakePackage")
        );
    }
    user.output("stop", &clones.iter().map(|(_, id)| id.as_str()).collect::<Vec<_>>());
}

/// An image with this machine's own apt and dpkg, whose only source is the mirror.
fn debian(tree: &Path) -> ImageBuilder {
    let tools = ["apt-get", "dpkg", "dpkg-deb", "dpkg-split", "tar"]
        .map(|name| program::find(name).unwrap());
    let methods =
        ["http", "store", "copy"].map(|name| Path::new("/usr/lib/apt/methods").join(name));
    for tool in &tools {
        program::install(tool, tree, &Path::new("/usr/bin").join(tool.file_name().unwrap()))
            .unwrap();
    }
    for method in &methods {
        program::install(method, tree, method).unwrap();
    }
    let mut settings = LayerBuilder::new()
        .host_path("usr/share/dpkg", "/usr/share/dpkg")
        .file("etc/passwd", "root:x:0:0::/root:/bin/sh\n")
        .file("etc/group", "root:x:0:\n")
        .file("etc/apt/sources.list", "deb [trusted=yes] http://mirror.test/ ./\n")
        .file("var/lib/dpkg/status", "");
    let directories = "etc/apt/apt.conf.d etc/apt/preferences.d var/cache/apt/archives/partial var/log/apt \
                       var/lib/apt/lists/partial var/lib/dpkg/updates var/lib/dpkg/info";
    for directory in directories.split_whitespace() {
        settings = settings.dir(directory);
    }
    // dpkg checks that these are there.
    for name in ["rm", "diff", "ldconfig", "start-stop-daemon"] {
        settings = settings.symlink(format!("bin/{name}"), "busybox");
    }
    ImageBuilder::new()
        .layer(busybox())
        .layer(LayerBuilder::new().host_path("", tree))
        .layer(settings)
}

/// Serves a repository whose one package has this machine's `make`.
fn start_mirror(dir: &Path) -> Process {
    let package = dir.join("package");
    let control =
        "Package: make\nVersion: 1\nArchitecture: amd64\nMaintainer: tests\nDescription: make\n";
    program::copy_into(&program::find("make").unwrap(), &package, "/usr/bin/make".as_ref())
        .unwrap();
    // Some builds of make link this, which the C library has taken over.
    let extra = PathBuf::from("/lib/x86_64-linux-gnu/libdl.so.2");
    program::copy_into(&extra, &package, &extra).unwrap();
    fs::create_dir(package.join("DEBIAN")).unwrap();
    fs::write(package.join("DEBIAN/control"), control).unwrap();
    let deb = dir.join("make.deb");
    Process::run(Command::new("dpkg-deb").args(["-Zgzip", "--build"]).args([&package, &deb]))
        .assert_code(0);
    let bytes = fs::read(deb).unwrap();
    let digest = turnstile_image::testing::sha256(&bytes).replace("sha256:", "SHA256: ");
    let index = format!("{control}Filename: ./make.deb\nSize: {}\n{digest}\n", bytes.len());
    fs::write(dir.join("Packages"), index).unwrap();

    ip("address add 10.7.0.1/32 dev lo");
    let mut httpd = Command::new(cached("root/tree/bin/busybox"));
    let httpd = Process::spawn(httpd.args(["httpd", "-f", "-p", "10.7.0.1:80", "-h"]).arg(dir));
    eventually("the mirror listens", || {
        TcpStream::connect((std::net::Ipv4Addr::from(MIRROR), 80)).ok()
    });
    httpd
}

/// Gives this thread a stub resolver on loopback, as systemd has, which knows the mirror by any name.
fn start_name_server(resolv_conf: &Path) {
    const HEADER_LEN: usize = 12;
    const TYPE_A: [u8; 2] = [0, 1];
    fs::write(resolv_conf, "nameserver 127.0.0.53\n").unwrap();
    rustix::mount::mount_bind(resolv_conf, "/etc/resolv.conf").unwrap();
    let socket = UdpSocket::bind("127.0.0.53:53").unwrap();
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((_, client)) = socket.recv_from(&mut query) {
            // RFC 1035, 4.1: the question is a name that ends in a zero, a type and a class.
            let name_end =
                HEADER_LEN + query[HEADER_LEN..].iter().position(|byte| *byte == 0).unwrap() + 1;
            let wants_address = query[name_end..][..2] == TYPE_A;
            let mut reply = query[..name_end + 4].to_vec();
            reply[2..HEADER_LEN].copy_from_slice(&[
                0x81,
                0x80,
                0,
                1,
                0,
                wants_address.into(),
                0,
                0,
                0,
                0,
            ]);
            if wants_address {
                reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4].iter().chain(&MIRROR));
            }
            socket.send_to(&reply, client).unwrap();
        }
    });
}
