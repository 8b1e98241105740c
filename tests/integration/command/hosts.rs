//! `localhost` resolves in a root without `/etc/hosts`, and the root does not gain that file.

use std::fs;

use turnstile_lab::Process;

use crate::guests::Tree;
use crate::shell;

const RESOLVE: &str = "ping -q -c1 -W60 localhost > /dev/null";

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn in_an_image_that_is_writable_or_read_only_or_has_an_empty_one() {
    let tree = Tree::new();
    let writable = tree.ext4();
    let read_only = tree.erofs();
    fs::write(tree.path().join("etc/hosts"), "").unwrap();
    for root in [&writable, &read_only, &tree.ext4()] {
        assert_eq!(Process::run(&mut shell(root, &[], RESOLVE)).assert_code(0).stderr, "");
    }
    assert_eq!(writable.read("/etc/hosts"), "");
    writable.assert_clean_ext4();
}

#[test]
fn in_a_directory_that_gains_the_file_only_if_the_guest_changes_it() {
    let root = Tree::new();
    let hosts = root.path().join("etc/hosts");
    let script = format!("{RESOLVE} && echo ready && read _ && echo 10.0.0.1 db >> /etc/hosts");
    let mut vm = Process::spawn(&mut shell(root.path(), &[], &script));
    vm.wait_for("ready");
    assert!(!hosts.exists());
    vm.send("\n");
    assert_eq!(vm.finish().assert_code(0).stderr, "");
    let saved = fs::read_to_string(hosts).unwrap();
    assert!(saved.contains("localhost") && saved.ends_with("10.0.0.1 db\n"), "{saved}");
}
