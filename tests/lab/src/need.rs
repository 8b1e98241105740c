//! Runs a test binary where its tests can run, so that none is ever skipped.

use std::fs::File;
use std::{env, io, process};

use turnstile_emulator::{Devices, Host, is_emulated_host, kvm_module, open_kvm, serve_if_inside};

/// Set this to use the emulated host even where this machine would do.
const FORCE_VARIABLE: &str = "TURNSTILE_LAB_EMULATE";
/// Set this to run the tests of passthrough on a kernel that has iommufd.
const IOMMUFD_VARIABLE: &str = "TURNSTILE_LAB_IOMMUFD";

/// Whether the tests that need [`Need::Passthrough`] were asked to run on a kernel with iommufd.
pub fn wants_iommufd() -> bool {
    env::var_os(IOMMUFD_VARIABLE).is_some()
}

/// Says what the tests of this binary need: `needs!(Kvm)`, or another variant of [`Need`].
///
/// Where this machine falls short, the binary runs itself on the emulated host before `main`, with
/// the same arguments, and ends with that run's status. All of its tests share the one start.
#[macro_export]
macro_rules! needs {
    ($need:ident) => {
        const _: () = {
            extern "C" fn before_main() {
                $crate::Need::$need.satisfy();
            }
            // SAFETY: the C library calls each pointer in this section as a C function, after it
            // and the standard library have set themselves up.
            #[used]
            #[unsafe(link_section = ".init_array")]
            static BEFORE_MAIN: extern "C" fn() = before_main;
        };
    };
}

/// What tests can need of the machine that runs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Any KVM. A software one will do, so the guests must be bare-metal ones.
    Kvm,
    /// A KVM that runs Linux guests.
    LinuxKvm,
    /// The emulated host itself: root, loop devices and tracefs on a machine that is thrown away.
    EmulatedHost,
    /// The emulated host with an IOMMU, four [`virtual_functions`](crate::virtual_functions) and
    /// every [`TestDevice`](crate::TestDevice).
    Passthrough,
    /// The emulated host with its [instruction clock](Host::instruction_clock).
    InstructionClock,
    /// The emulated host with [SELinux](Host::selinux).
    Selinux,
}

impl Need {
    /// Returns if this machine meets the need. Otherwise runs this executable again on the emulated
    /// host, and exits as it does. [`needs!`] calls this; a `main` of one's own can too.
    pub fn satisfy(self) {
        serve_if_inside();
        // Test runners list tests often, and that needs no guest.
        if is_emulated_host() || env::args_os().any(|arg| arg == "--list") {
            return;
        }
        let reason = match self.shortfall(Kvm::probe()) {
            Some(reason) => reason,
            None if env::var_os(FORCE_VARIABLE).is_some() => "it was asked for",
            None => return,
        };
        eprintln!("turnstile-lab: running on the emulated host, because {reason}");
        exit_with(run_again(&self.host()));
    }

    fn host(self) -> Host {
        let devices = match self {
            Self::Passthrough => Devices { virtual_functions: 4, test_devices: true, nic: true },
            _ => Devices::default(),
        };
        Host {
            devices,
            instruction_clock: self == Self::InstructionClock,
            selinux: self == Self::Selinux,
            iommufd: self == Self::Passthrough && wants_iommufd(),
            ..Host::default()
        }
    }

    fn shortfall(self, kvm: Kvm) -> Option<&'static str> {
        match (self, kvm) {
            (
                Self::EmulatedHost | Self::Passthrough | Self::InstructionClock | Self::Selinux,
                _,
            ) => Some("these tests need it"),
            (_, Kvm::Absent) => Some("/dev/kvm cannot be opened"),
            (Self::LinuxKvm, Kvm::Software) => Some("this machine's KVM cannot run Linux"),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
enum Kvm {
    Absent,
    Software,
    Hardware,
}

impl Kvm {
    fn probe() -> Self {
        match (open_kvm(), kvm_module()) {
            (Err(_), _) => Self::Absent,
            (Ok(_), None) => Self::Software,
            (Ok(_), Some(_)) => Self::Hardware,
        }
    }
}

#[expect(clippy::exit, reason = "this runs before `main`, which must then not run")]
fn exit_with(result: io::Result<u8>) -> ! {
    let status = result.unwrap_or_else(|error| {
        eprintln!("turnstile-lab: {error}");
        Host::FAILURE
    });
    process::exit(status.into())
}

fn run_again(host: &Host) -> io::Result<u8> {
    let command = [env::current_exe()?.into_os_string()].into_iter().chain(env::args_os().skip(1));
    host.run(command.collect(), File::open("/dev/null")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_need_is_met_by_its_own_kind_of_kvm_or_a_better_one() {
        let met = |need: Need| {
            [Kvm::Absent, Kvm::Software, Kvm::Hardware].map(|kvm| need.shortfall(kvm).is_none())
        };
        assert_eq!(met(Need::Kvm), [false, true, true]);
        assert_eq!(met(Need::LinuxKvm), [false, false, true]);
        assert_eq!(met(Need::EmulatedHost), [false, false, false]);
        assert_eq!(met(Need::Passthrough), [false, false, false]);
    }
}
