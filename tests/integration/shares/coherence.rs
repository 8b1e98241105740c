//! Two guests and the host use one directory at once, in the default cache mode.

use std::fs::{self, File};

use rustix::fs::{FlockOperation, flock};
use turnstile_lab::Process;

use crate::guests::{Guest, run, tool};
use crate::support::{Dir, Tools, mount, power_off, vm};

const ROUNDS: usize = 25;

/// Waits until the last job is in `flock`, which is system call 73.
const AWAIT_BLOCKED: &str = "until grep -q '^73 ' /proc/$!/syscall; do sleep 0.1; done";

fn assert_changes_are_seen_at_once(guest: &mut Guest, dir: &Dir) {
    // The guest keeps looking, so that anything it may cache is fresh when the host makes a change.
    guest.run("(while ! test -e stop; do read x <file; read x <sub/file; done 2>/dev/null &)");
    fs::create_dir(dir.join("sub")).unwrap();
    for contents in ["1", "123456789", "987654321", "2"] {
        dir.write("file", contents);
        assert_eq!(guest.run("cat file"), contents);
        dir.write("new", format!("new {contents}"));
        fs::rename(dir.join("new"), dir.join("file")).unwrap();
        assert_eq!(guest.run("cat file"), format!("new {contents}"));
        fs::rename(dir.join("sub"), dir.join(contents)).unwrap();
        fs::create_dir(dir.join("sub")).unwrap();
        dir.write("sub/file", contents);
        assert_eq!(guest.run("cat sub/file"), contents);
    }
    fs::remove_file(dir.join("file")).unwrap();
    guest.run("! test -e file && touch stop");
}

/// Each writer copies the count of rows into its new row, so a stale read leaves a duplicate.
fn assert_one_database_takes_three_writers(guests: &mut [Guest; 2], dir: &Dir) {
    let sql = |text: &str| run(tool("sqlite3").arg(dir.join("db")).arg(text));
    sql("create table rows(number, padding)");
    let insert = "begin immediate; insert into rows select count(*), randomblob(3000) from rows; \
                  commit;\n";
    dir.write("script", format!(".timeout 170000\n{}", insert.repeat(ROUNDS)));
    for guest in &mut *guests {
        guest.run("(sqlite3 -bail db <script; echo $? >/tmp/status) & true");
        guest.run("until test $(sqlite3 -cmd '.timeout 170000' db 'select count(*) from rows') != 0; do sleep 0.1; done");
    }
    let mut on_host = tool("sqlite3");
    Process::run(on_host.current_dir(dir.path()).args(["-bail", "db", ".read script"]))
        .assert_code(0);
    for guest in guests {
        guest.run("wait");
        assert_eq!(guest.run("cat /tmp/status"), "0");
    }
    let summary = sql("pragma integrity_check; select count(*), count(distinct number) from rows");
    assert_eq!(summary, format!("ok\n{0}|{0}\n", 3 * ROUNDS));
}

#[test]
fn changes_and_locks_are_shared_between_two_guests_and_the_host() {
    let dir = Dir::new();
    let tools = Tools::installed(&["sqlite3", "flock"]);
    let mut guests = [(); 2].map(|()| {
        let mut guest = tools.boot(vm().flag("--share", dir.share("data", "")));
        mount(&mut guest, "data", "rw");
        guest.run("cd /tmp/data");
        guest
    });
    assert_changes_are_seen_at_once(&mut guests[0], &dir);
    assert_one_database_takes_three_writers(&mut guests, &dir);

    let [mut holder, mut waiter] = guests;
    holder.run("exec 9>lock && flock 9");
    let lock = File::open(dir.join("lock")).unwrap();
    assert!(flock(&lock, FlockOperation::NonBlockingLockShared).is_err());
    waiter.run("! flock -n lock true");
    assert_eq!(waiter.run("flock -w 0.5 -E 7 lock true; echo $?"), "7");
    waiter.run("flock lock touch taken & true");
    waiter.run(AWAIT_BLOCKED);
    waiter.run("kill -9 $!; wait $!; test $? = 137");
    waiter.run("flock lock touch taken & true");
    waiter.run(AWAIT_BLOCKED);
    waiter.run("! test -e taken");
    drop(holder);
    waiter.run("wait; test -e taken");
    power_off(waiter);
}
