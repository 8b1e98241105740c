//! A node with AppArmor.

use std::fs;
use std::path::{Path, PathBuf};

use turnstile_lab::Process;

use crate::engine::Docker;
use crate::network::host;
use crate::node::{Mount, SERVER, assert_published, is_turnstile, vcpu_threads};

const CUSTOM_PROFILE: &str = "no-writes-to-tmp";

/// Lets daemons and clients find AppArmor, which the emulated host's kernel always has.
pub fn enable() -> Mount {
    let parser = Path::new("/sbin/apparmor_parser");
    assert!(parser.exists(), "{} is missing; it is in the package apparmor", parser.display());
    Mount::new("securityfs", "/sys/kernel/security")
}

pub fn the_default_profile_confines_and_a_custom_one_is_not_ignored(docker: &Docker) {
    docker.detach("confined", "-p 8084:80", SERVER);
    assert_published(8084, "confined");
    let pid = docker.inspect("confined", ".State.Pid");
    // These are the threads of the host that run the container's code.
    let threads =
        if is_turnstile() { vcpu_threads(&pid) } else { vec![PathBuf::from("/proc").join(&pid)] };
    assert!(!threads.is_empty(), "the process {pid} has no vCPU");
    for thread in threads {
        let label = fs::read_to_string(thread.join("attr/current")).unwrap();
        assert_eq!(label, "docker-default (enforce)\n", "{}", thread.display());
    }
    docker.ok("rm --force confined");

    let rules = "file, signal, unix, deny /tmp/** w,";
    let profile = format!("profile {CUSTOM_PROFILE} flags=(attach_disconnected) {{ {rules} }}");
    host(&format!("echo '{profile}' | apparmor_parser --replace --skip-cache"));
    let flags = format!("--rm --security-opt apparmor={CUSTOM_PROFILE}");
    let output = Process::run(&mut docker.run("custom", &flags, "echo started; touch /tmp/file"));
    if is_turnstile() {
        assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
        assert!(output.stderr.contains(CUSTOM_PROFILE), "{output:?}");
    } else {
        assert_eq!(output.assert_code(1).stdout, "started\n");
    }
}
