//! TCP through `--net user`, beside QEMU with passt. Both guests boot one kernel and one initramfs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, anyhow, ensure};
use turnstile_harness::markdown::{cell, table};
use turnstile_harness::program::{self, Program, output_of};
use turnstile_harness::rounds::{Series, in_turn};
use turnstile_initramfs::{Archive, CachedKernel};
use turnstile_sys::ChildGuard;

use crate::Bench;

/// The gateway's address stands for the host's loopback in both networks.
const GUEST_SCRIPT: &str = "#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /tmp
ip link set eth0 mtu 65520 up
ip address add 10.0.2.15/24 dev eth0
for direction in '' --reverse; do
    iperf3 --client 10.0.2.2 --bytes 16M $direction > /dev/null
    iperf3 --client 10.0.2.2 --bytes 256M --interval 0 --format m $direction | grep receiver
done
reboot -f
";

const CONTENDERS: [&str; 2] = ["turnstile --net user", "QEMU with passt"];

pub fn stream(bench: &Bench<'_>) -> Result<String> {
    enter_network()?;
    let kernel = CachedKernel::find().map_err(|dir| anyhow!("{} has no kernel", dir.display()))?;
    let initramfs = pack(bench, &kernel)?;
    let mut server = Program::IPERF3.command()?;
    server.args(["--server", "--interval", "0", "--bind", "127.0.0.1"]).stdout(Stdio::null());
    let _server = ChildGuard::spawn(server, &[])?;

    let mut series = CONTENDERS.map(Series::new);
    for round in 0..bench.options.rounds {
        for series in in_turn(round, &mut series) {
            series.measure(|name| {
                let run = if *name == CONTENDERS[0] { run_turnstile } else { run_qemu };
                rates(&run(bench, kernel.image(), &initramfs)?)
            });
        }
    }
    let mut rows = Vec::new();
    for series in series {
        ensure!(series.failure.is_none(), "{}: {:?}", series.contender, series.failure);
        let [send, receive] = [0, 1].map(|index| cell(series.spread(|it| Some(it[index]))));
        rows.push(vec![series.contender.into(), send, receive]);
    }
    Ok(table(&["TCP", "From the guest, Mbit/s", "To the guest"], 1, rows))
}

/// passt does not start without a default route. This one ends in a tap that nobody reads.
fn enter_network() -> Result<()> {
    turnstile_lab::enter_network_namespace();
    for words in [
        "link set lo up",
        "tuntap add tap0 mode tap",
        "address add 192.0.2.2/24 dev tap0",
        "link set tap0 up",
        "route add default via 192.0.2.1",
    ] {
        output_of(Program::IP.command()?.args(words.split(' ')))?;
    }
    Ok(())
}

fn pack(bench: &Bench<'_>, kernel: &CachedKernel) -> Result<PathBuf> {
    let mut archive = Archive::with_init(Some(kernel.modules()), &["virtio_pci", "virtio_net"])?;
    archive.file("/stage2", 0o755, GUEST_SCRIPT.as_bytes());
    let files = output_of(
        Command::new("find").current_dir(&bench.tree).args(["-type", "f", "-printf", "%P\\n"]),
    )?;
    for file in files.lines() {
        archive.file(file, 0o755, &fs::read(bench.tree.join(file))?);
    }
    let path = bench.dir.join("initramfs");
    fs::write(&path, archive.finish())?;
    Ok(path)
}

fn run_turnstile(bench: &Bench<'_>, kernel: &Path, initramfs: &Path) -> Result<String> {
    let mut command = bench.turnstile();
    command.arg("--kernel").arg(kernel).arg("--initrd").arg(initramfs);
    output_of(command.args(["--net", "user,allow=127.0.0.1"]))
}

fn run_qemu(_: &Bench<'_>, kernel: &Path, initramfs: &Path) -> Result<String> {
    // passt makes its socket as nobody.
    let dir = tempfile::tempdir_in("/dev/shm")?;
    fs::set_permissions(&dir, std::os::unix::fs::PermissionsExt::from_mode(0o777))?;
    let socket = dir.path().join("passt");
    let mut passt = Command::new(program::find("passt")?);
    passt
        .args(["--foreground", "--quiet", "--ipv4-only", "--mtu", "65520", "--socket"])
        .arg(&socket);
    passt.args(["--address", "10.0.2.15", "--netmask", "24", "--gateway", "10.0.2.2"]);
    let _passt = ChildGuard::spawn(passt, &[])?;
    turnstile_lab::eventually("passt listens", || socket.exists().then_some(()));

    let mut qemu = Command::new(program::find("qemu-system-x86_64")?);
    qemu.args(["-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"]);
    qemu.args(["-machine", "q35,accel=kvm", "-cpu", "host", "-m", "512"]);
    qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(initramfs);
    qemu.args(["-append", &turnstile::default_cmdline()]);
    let backend = format!("stream,id=net,server=off,addr.type=unix,addr.path={}", socket.display());
    output_of(qemu.args(["-netdev", &backend, "-device", "virtio-net-pci,netdev=net,romfile="]))
}

/// The rates from and to the guest, in the two lines that its iperf3 has printed.
fn rates(console: &str) -> Result<[f64; 2]> {
    let rate = |line: &str| line.split_once(" Mbits/sec")?.0.rsplit(' ').next()?.parse().ok();
    let rates: Vec<f64> = console.lines().filter_map(rate).collect();
    rates.try_into().map_err(|_| anyhow!("the guest said: {console}"))
}
