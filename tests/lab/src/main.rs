//! `turnstile-lab`: runs a command on the emulated host, among this machine's files.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use turnstile_lab::{Devices, Host};

/// Tools for Turnstile's tests and benchmarks.
#[derive(Parser)]
enum Lab {
    /// Run a command as root on an emulated host that has KVM and sees this machine's files.
    ///
    /// What it writes is thrown away. It can read all that you can, so run only what you trust.
    Host {
        /// Processors of the emulated host.
        #[arg(long, value_name = "N", default_value_t = Host::default().cpus)]
        #[arg(value_parser = clap::value_parser!(u32).range(1..=64))]
        cpus: u32,
        /// Memory for the command, such as 512M or 4G [default: 8G, taken only as it is used].
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        memory: Option<u64>,
        /// Let writes in this directory reach this machine. May be repeated.
        #[arg(long, value_name = "DIR")]
        writable: Vec<PathBuf>,
        /// Add an IOMMU and this many NVMe virtual functions, listed in $TURNSTILE_LAB_VFS.
        #[arg(long, value_name = "N", default_value_t = 0)]
        vfs: u8,
        /// Add an IOMMU and the devices that the tests of passthrough use, such as an e1000e.
        #[arg(long)]
        test_devices: bool,
        /// Advance the clock one nanosecond for each instruction, so that times repeat.
        #[arg(long, conflicts_with = "cpus")]
        instruction_clock: bool,
        /// Boot the kernel of `resources/kernels/build --host`, which has iommufd.
        #[arg(long)]
        iommufd: bool,
        /// The command and its arguments.
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    turnstile_lab::serve_if_inside();
    let Lab::Host {
        cpus,
        memory,
        writable,
        vfs,
        test_devices,
        instruction_clock,
        iommufd,
        command,
    } = Lab::parse();
    let host = Host {
        cpus,
        memory_bytes: memory.unwrap_or(Host::default().memory_bytes),
        writable,
        devices: Devices { virtual_functions: vfs, test_devices, ..Devices::default() },
        instruction_clock,
        iommufd,
        ..Host::default()
    };
    ExitCode::from(host.run(command, io::stdin()).unwrap_or_else(|error| {
        eprintln!("turnstile-lab: {error}");
        Host::FAILURE
    }))
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit_bytes = match text[digits.len()..].to_lowercase().as_str() {
        "" | "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        _ => None,
    };
    let size = digits.parse::<u64>().ok().zip(unit_bytes);
    size.and_then(|(count, unit)| count.checked_mul(unit))
        .ok_or("expected a whole number of M or G, such as 512M")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_in_mebibytes_unless_they_say_otherwise() {
        assert_eq!(["512", "512m", "512MiB"].map(parse_size), [Ok(512 << 20); 3]);
        assert_eq!(parse_size("4G"), Ok(4 << 30));
        for bad in ["", "G", "4T", "-1", "99999999999G"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }
}
