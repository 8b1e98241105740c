//! What an image settles, what it keeps, and its life in the store.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use serde_json::Value;
use turnstile_image::testing::{ImageBuilder, LayerBuilder};
use turnstile_lab::{Process, eventually};

use crate::unprivileged::{NOBODY, User, busybox, cached, id};

fn application() -> ImageBuilder {
    let files = LayerBuilder::new()
        .file("etc/passwd", "root:x:0:0::/root:/bin/sh\nweb:x:33:34::/srv:/bin/sh\n")
        .file("etc/group", "web:x:34:\nlog:x:4:web\n")
        .file("etc/hosts", "10.9.9.9 builder\n")
        .file("opt/kept", "data")
        .owner(100_000, 200_000)
        .mode(0o4755)
        .hard_link("opt/twin", "opt/kept")
        .char_device("opt/zero", 1, 5);
    ImageBuilder::new()
        .layer(busybox())
        .layer(files)
        .entrypoint(&["/bin/sh", "-c"])
        .cmd(&["echo $A $B $HOME $PWD $PATH; id"])
        .env(&["A=image", "B=image", "PATH=/bin:/opt"])
        .user("web")
        .workdir("/made/here")
        .stop_signal("SIGUSR1")
}

#[test]
fn an_image_runs_by_dockers_rules_and_from_then_on_out_of_the_boot_cache() {
    let user = User::new();
    application().write_layout(user.path("work/app"));
    let run =
        |flags: &str, script: &[&str]| user.output(&format!("--image ./app {flags} --"), script);

    let defaults =
        "image image /srv /made/here /bin:/opt\nuid=33(web) gid=34(web) groups=4(log),34(web)\n";
    assert_eq!(run("", &[]), defaults);
    let replaced = "image flag / /other /bin:/opt\nuid=1000 gid=0 groups=0\n";
    assert_eq!(run("-e B=flag -u 1000 -w /other", &[]), replaced);
    assert!(run("-u web:log", &[]).ends_with("uid=33(web) gid=4(log) groups=4(log)\n"));
    assert_eq!(run("--entrypoint /bin/busybox", &["echo", "one"]), "one\n");
    assert_eq!(run("--entrypoint=", &["/bin/busybox", "echo", "two"]), "two\n");
    let stderr = user.run("--image ./app --entrypoint=", &[]).assert_code(125).stderr;
    assert!(stderr.contains("no entry point and no command"), "{stderr}");

    let look =
        "stat -c '%u %g %a %h' /opt/kept; head -c 2 /opt/zero | wc -c; grep -c localhost /etc/hosts
                touch /tmp/new; ls /sys/class/net";
    assert_eq!(run("", &[look]), "100000 200000 4755 2\n2\n2\nlo\n");

    assert_eq!(run("", &["httpd -p 80 && echo bound"]), "bound\n");

    // More than the guest's memory is written, and the next guest has none of it.
    let fill = "echo changed > /opt/kept; dd if=/dev/zero of=/large bs=1M count=150 2> /dev/null; cat /opt/kept";
    assert_eq!(run("--memory 128M -u 0", &[fill]), "changed\n");
    let random = "cat /opt/kept /proc/sys/kernel/random/boot_id; test ! -e /large";
    let [first, second] = [(); 2].map(|()| run("--memory 128M", &[random]));
    assert!(first.starts_with("data") && first != second, "{first}{second}");
    let log = user.run("--image ./app --log-level debug -- true", &[]).assert_code(0).stderr;
    assert!(log.contains("the guest is restored from"), "{log}");

    stays_and_outlives_its_image(&user);
}

fn stays_and_outlives_its_image(user: &User) {
    let id = id("stays");
    let script = "trap 'echo stopping; exit 4' USR1; echo ready; while :; do sleep 0.2; done";
    user.output(&format!("--image ./app --detach --id {id} --"), &[script]);
    eventually("it is ready", || user.output("logs", &[&id]).contains("ready").then_some(()));
    assert_eq!(
        user.output("exec", &[&id, "sh", "-c", "echo $A $PWD; whoami"]),
        "image /made/here\nweb\n"
    );

    user.run("exec --workdir /mistyped", &[&id, "/bin/busybox", "true"]).assert_code(125);

    let as_root =
        |words: &[&str]| Process::run(Command::new(env!("CARGO_BIN_EXE_turnstile")).args(words));
    for words in [&["ps"][..], &["top", "--once", "--interval", "10ms"]] {
        let listed = as_root(words).assert_code(0).stdout;
        assert!(listed.contains(&format!("{NOBODY}/{id} ")), "{listed}");
    }
    assert!(!as_root(&["ps", "--quiet"]).stdout.contains(&id));
    let mut stranger = user.command("exec", &[&id, "true"]);
    let stranger = std::os::unix::process::CommandExt::uid(&mut stranger, NOBODY - 1);
    assert!(Process::run(stranger).assert_code(125).stderr.contains("no running VM"));

    let images: Value = serde_json::from_str(&user.output("image list --json", &[])).unwrap();
    let image = images[0]["id"].as_str().unwrap();
    assert!(user.output("image list", &[]).contains(&image["sha256:".len()..][..12]));
    assert!(user.output("image remove", &[image]).contains("Deleted"));
    assert_eq!(user.output("image list --quiet", &[]), "");
    user.run("image remove", &[image]).assert_code(1);
    assert_eq!(user.output("exec", &[&id, "sh", "-c", "cat /opt/twin"]), "data");

    user.output("stop", &[&id]);
    assert_eq!(user.output("logs", &[&id]), "ready\nstopping\n");
}

#[test]
#[ignore = "it boots Linux four times; `scripts/test --long` runs it"]
fn volumes_belong_to_the_images_user_and_show_the_hosts_changes_in_every_run() {
    let user = User::new();
    application().write_layout(user.path("app"));
    let flags = "--image ../app -v .:/src -w /src --";
    assert_eq!(user.output(flags, &["echo one > made; stat -c %u:%g . made"]), "33:34\n33:34\n");
    assert_eq!(user.path("work/made").metadata().unwrap().uid(), NOBODY);
    // The second run saves the snapshot, and the third is a clone of it.
    for text in ["two", "three"] {
        fs::write(user.path("work/made"), text).unwrap();
        let output = user.run(&format!("--log-level debug {flags}"), &["cat made; rm made"]);
        assert!(output.stdout == text && output.stderr.contains("is restored from"), "{output:?}");
    }
    assert_eq!(user.path("work").read_dir().unwrap().count(), 0);

    fs::write(user.path("work/config"), "three").unwrap();
    let flags = "--image ../app -v config:/config:ro -v .:/a -v .:/a/b -u 0 --";
    assert_eq!(
        user.output(flags, &["cat /config /a/b/config; ! echo 2> /dev/null > /config"]),
        "threethree"
    );
    assert!(user.path("work/b").is_dir(), "another VM may have a volume mounted on it");
    let script = "grep -c ' / overlay' /proc/mounts; ls /dev/pmem0";
    assert_eq!(
        user.output("--image ../app --no-boot-cache --transport mmio --", &[script]),
        "1\n/dev/pmem0\n"
    );
}

#[test]
#[ignore = "it boots Linux twice; `scripts/test --long` runs it"]
fn an_image_needs_no_shell_no_etc_and_no_tmp_and_may_be_far_larger_than_the_memory() {
    let user = User::new();
    let program = LayerBuilder::new().host_path("cat", cached("root/tree/bin/busybox"));
    ImageBuilder::new().layer(program).entrypoint(&[""]).write_layout(user.path("work/bare"));
    let output = user
        .run("--image ./bare --net user -- /cat /etc/resolv.conf /etc/hosts", &[])
        .assert_code(0);
    assert!(output.stdout.contains("nameserver 10.0.2.3") && output.stdout.contains("localhost"));

    fs::File::create(user.path("zeroes")).unwrap().set_len(1100 << 20).unwrap();
    let large = busybox().host_path("zeroes", user.path("zeroes"));
    ImageBuilder::new().layer(large).write_layout(user.path("work/large"));
    let script = "stat -c %s /zeroes; test ! -e /dev/pmem0";
    assert_eq!(user.output("--image ./large --memory 128M -- sh -c", &[script]), "1153433600\n");
}
