//! The sandboxes' networks, in namespaces that end with the study.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::thread;

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use turnstile_harness::program::{Program, output_of};

use crate::stack::Stack;

pub const PREFIX: u8 = 30;

/// A network of two: a sandbox, and the study's side.
pub struct Link {
    number: u16,
    pub own_address: Ipv4Addr,
    pub sandbox_address: Ipv4Addr,
    pub own_side: Namespace,
    /// A VM has none, but a tap or a NIC.
    pub sandbox_side: Option<Namespace>,
}

pub struct Namespace(File);

impl Link {
    /// Puts a veth or a tap on a bridge, as Docker and the hypervisors' manuals do. The stack
    /// `host` has no bridge. Each `number` has its own addresses.
    pub fn new(own_side: &Namespace, stack: &Stack, number: u16) -> Result<Self> {
        if turnstile_emulator::is_emulated_host() {
            turnstile_emulator::load_pod_network_modules()?;
        }
        // From the range for benchmarks, RFC 2544.
        let address = |last| Ipv4Addr::from_bits(0xc612_0000 + 4 * u32::from(number) + last);
        let link = Self {
            number,
            own_address: address(1),
            sandbox_address: address(2),
            own_side: Namespace(own_side.0.try_clone()?),
            sandbox_side: if stack.is_vm() { None } else { Some(Namespace::new()?) },
        };
        let port = link.port();
        let bridge = format!("bridge{number}");
        let mut steps = vec![match &link.sandbox_side {
            Some(it) => format!("link add {port} type veth peer eth0 netns {}", it.path()),
            None => format!("tuntap add {port} mode tap"),
        }];
        let own = if *stack == Stack::Host { &port } else { &bridge };
        if *own == bridge {
            steps.push(format!("link add {bridge} type bridge"));
            steps.push(format!("link set {port} master {bridge} up"));
        }
        own_side.run_ip(&steps)?;
        own_side.bring_up(own, link.own_address, PREFIX)?;
        if let Some(side) = &link.sandbox_side {
            side.bring_up("eth0", link.sandbox_address, PREFIX)?;
        }
        Ok(link)
    }

    /// The link of the NIC `number`, which is on the host's own network.
    pub fn of_nic(number: u16, own_address: Ipv4Addr, sandbox_address: Ipv4Addr) -> Result<Self> {
        let own_side = Namespace::current()?;
        Ok(Self { number, own_address, sandbox_address, own_side, sandbox_side: None })
    }

    /// The tap, or the study's end of the veth.
    pub fn port(&self) -> String {
        format!("port{}", self.number)
    }
}

impl Namespace {
    pub fn new() -> Result<Self> {
        let make = || {
            // SAFETY: the table of descriptors is not what is unshared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            Self::current()
        };
        let namespace =
            on_own_thread(make).context("cannot make a network namespace, which takes root")?;
        namespace.run_ip(&["link set lo up".into()])?;
        Ok(namespace)
    }

    pub fn current() -> Result<Self> {
        Ok(Self(File::open("/proc/thread-self/ns/net")?))
    }

    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd())
    }

    pub fn start_inside(&self, command: &mut Command) -> Result<()> {
        let namespace = Self(self.0.try_clone()?);
        // SAFETY: the closure only makes a system call.
        unsafe { command.pre_exec(move || namespace.enter()) };
        Ok(())
    }

    pub fn run_inside<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            self.enter()?;
            work()
        })
    }

    fn enter(&self) -> io::Result<()> {
        Ok(move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))?)
    }

    pub fn bring_up(&self, interface: &str, address: Ipv4Addr, prefix: u8) -> Result<()> {
        self.run_ip(&[
            format!("address replace {address}/{prefix} dev {interface}"),
            format!("link set {interface} up"),
        ])
    }

    fn run_ip(&self, steps: &[String]) -> Result<()> {
        let batch = tempfile::NamedTempFile::new()?;
        std::fs::write(&batch, steps.join("\n"))?;
        let mut ip = Program::IP.command()?;
        self.start_inside(&mut ip)?;
        output_of(ip.arg("-batch").arg(batch.path())).map(drop)
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|it| std::panic::resume_unwind(it))
}
