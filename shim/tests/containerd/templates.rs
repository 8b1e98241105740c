//! Pods that start from a snapshot of a booted guest.

use std::fs;
use std::path::PathBuf;

use turnstile_lab::Process;

use crate::daemon::Daemon;

/// The snapshot that the VM's process maps, if any.
fn template_of(daemon: &Daemon, id: &str) -> Option<PathBuf> {
    let maps = fs::read_to_string(format!("/proc/{}/maps", daemon.task(id).0)).unwrap();
    let file = maps.split_whitespace().find(|word| word.ends_with("/snapshot/memory"))?;
    Some(PathBuf::from(file).parent()?.into())
}

#[test]
fn containers_share_a_template_and_no_random_numbers() {
    let daemon = Daemon::start();
    daemon.detach("first", &[], "sleep 1000");
    daemon.detach("second", &[], "sleep 1000");
    let template = template_of(&daemon, "first").expect("the VM has a template");
    assert_eq!(template_of(&daemon, "second"), Some(template));

    let script = "cd /proc/sys/kernel/random; cat boot_id uuid";
    let [first, second] = ["first", "second"].map(|id| daemon.exec(id, script).assert_code(0));
    assert_eq!(first.stdout.lines().count(), 2);
    assert!(first.stdout.lines().all(|line| !second.stdout.contains(line)), "{second:?}");
    daemon.remove("first");
    daemon.remove("second");
    daemon.assert_nothing_is_left();
}

#[test]
#[ignore = "it boots three guests; `scripts/test --long` runs it"]
fn a_damaged_template_is_made_anew_and_none_is_used_if_the_host_says_so() {
    let mut daemon = Daemon::start();
    daemon.detach("first", &[], "sleep 1000");
    let template = template_of(&daemon, "first").unwrap();
    fs::write(template.join("state"), "damaged").unwrap();

    let output = Process::run(&mut daemon.run("booted", &["--rm"], "echo works"));
    assert_eq!(output.assert_code(0).stdout, "works\n");
    daemon.wait_for_log("the VM boots without a template");
    daemon.detach("third", &[], "sleep 1000");
    assert_eq!(template_of(&daemon, "third"), Some(template));
    daemon.exec("first", "true").assert_code(0);

    fs::write(daemon.path("shim.toml"), "templates = 0").unwrap();
    daemon.detach("alone", &[], "sleep 1000");
    assert_eq!(template_of(&daemon, "alone"), None);
    for id in ["first", "third", "alone"] {
        daemon.remove(id);
    }
    daemon.assert_nothing_is_left();
}
