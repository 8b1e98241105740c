//! A command cannot tell Turnstile from runc.

use std::fs;

use turnstile_lab::Process;

use crate::daemon::{Daemon, RUNC, TURNSTILE};

const COMMANDS: [&str; 30] = [
    "true",
    "exit 3",
    "echo out; echo err >&2",
    "printf 'a\\0b' | od -An -c",
    "nothing-of-this-name",
    "/etc/passwd",
    "sh -c 'kill -TERM $$'",
    "env | sort",
    "pwd",
    "id",
    "umask",
    "stat -c '%a %u %F' / /bin/sh /tmp /dev/null",
    "ulimit -n",
    "grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status",
    "ls /",
    "ls /dev",
    "ls /sys/firmware; wc -c < /proc/timer_list",
    "echo 1 > /proc/sys/kernel/sysrq",
    "touch /new",
    "mount -t tmpfs none /tmp",
    "chown 1 /etc/passwd",
    "unshare -U true",
    "mknod /dev/disk b 254 0; head -c1 /dev/disk",
    "cat /read-only/note /file; touch /read-only/new",
    "echo written > /volume/out; ln -s out /volume/link; cat /volume/link; rm /volume/link",
    "echo x > /scratch/x; stat -f -c %T /scratch /dev/shm",
    "head -c 1000000 /dev/zero | md5sum",
    "ip -o link | cut -d: -f2; ping -qc1 127.0.0.1 | grep -c transmitted",
    "tr '\\0' '\\n' < /proc/1/cmdline | head -2; echo $PPID",
    "echo via > /dev/stdout; cat; tty",
];

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn thirty_commands_give_the_same_output_and_status() {
    let daemon = Daemon::start();
    let volume = daemon.path("volume");
    fs::create_dir(&volume).unwrap();
    fs::write(volume.join("note"), "note\n").unwrap();
    let bind = |source: &str, target, mode| {
        format!("type=bind,src={}{source},dst={target},options=rbind:{mode}", volume.display())
    };
    let mounts = [
        bind("", "/volume", "rw"),
        bind("", "/read-only", "ro"),
        bind("/note", "/file", "ro"),
        "type=tmpfs,src=tmpfs,dst=/scratch".into(),
    ];
    let mut flags = vec!["--rm", "--read-only", "--seccomp", "--cap-drop", "CAP_CHOWN"];
    flags.extend(["--env", "A=b c", "--cwd", "/etc"]);
    flags.extend(mounts.iter().flat_map(|mount| ["--mount", mount]));
    let each = COMMANDS.map(|it| {
        format!(
            "sh -c '{}' < /dev/null; echo \"status $?\"; echo next >&2",
            it.replace('\'', "'\\''")
        )
    });
    let script = each.join("\n") + "\nexit 9";

    let [runc, turnstile] = [RUNC, TURNSTILE].map(|runtime| {
        let output =
            Process::run(&mut daemon.run_under(runtime, "table", &flags, &script)).assert_code(9);
        assert_eq!(fs::read_to_string(volume.join("out")).unwrap(), "written\n");
        fs::remove_file(volume.join("out")).unwrap();
        let stdout = output.stdout.split_inclusive("status ").map(String::from);
        stdout.zip(output.stderr.split("next\n").map(String::from)).collect::<Vec<_>>()
    });
    assert_eq!((runc.len(), turnstile.len()), (COMMANDS.len() + 1, COMMANDS.len() + 1));
    let differing: Vec<_> =
        runc.iter().zip(&turnstile).filter(|(runc, turnstile)| runc != turnstile).collect();
    assert!(differing.is_empty(), "{differing:#?}");
    daemon.assert_nothing_is_left();
}
