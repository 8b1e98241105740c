//! Slow SQLite jobs get the hint that explains them, and following it helps.
//!
//! These tests run on any machine, through `--emulate` where KVM cannot run Linux. `--nocapture`
//! shows each run's table.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

#[path = "linux/support/mod.rs"]
#[allow(dead_code, unused_imports, reason = "these tests use a part")]
mod guests;

use std::fs;
use std::process::Command;

use guests::{Image, Tree, run, tool};
use tempfile::TempDir;
use turnstile::Stats;
use turnstile::stats::Traffic;
use turnstile_lab::Process;

const SCAN: &str = "select sum(length(padding)) from rows;\n";

/// A database with a page for each row, in a directory and on a disk.
struct Database {
    dir: TempDir,
    disk: Image,
}

/// What `--stats` said of a job.
struct Report {
    hints: Vec<String>,
    stats: Stats,
}

impl Database {
    fn with_rows(rows: u32) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let sql = format!(
            "create table rows as select zeroblob(4000) as padding from generate_series(1, {rows})"
        );
        run(tool("sqlite3").arg(dir.path().join("db")).arg(sql));
        let disk = Image::blank(160 << 20);
        let options = ["-q", "-t", "ext4", "-b", "4096", "-E", "lazy_itable_init=0", "-d"];
        run(tool("mke2fs").args(options).arg(dir.path()).arg(&disk));
        Self { dir, disk }
    }

    fn run_on_disk(&self, options: &str, flags: &[&str], sql: &str) -> Report {
        let disk = format!("{}{options}", self.disk.path().display());
        let script = "mount -t ext4 /dev/vdb /mnt && sqlite3 -bail /mnt/db </job && umount /mnt";
        Report::of(&[&["--disk", &disk], flags].concat(), script, sql)
    }

    fn run_on_share(&self, options: &str, sql: &str) -> Report {
        let share = format!("data={}{options}", self.dir.path().display());
        Report::of(&["--share", &share], "sqlite3 -bail /mnt/data/db </job", sql)
    }
}

impl Report {
    /// Runs `script` in a root that has this machine's SQLite, and `sql` in the file `/job`.
    fn of(flags: &[&str], script: &str, sql: &str) -> Self {
        let tree = Tree::new();
        let lend =
            "p=$(which sqlite3); cp $p $0/bin && cp --parents $(ldd $p | grep -o '/[^ ]*') $0";
        run(tool("sh").args(["-c", lend]).arg(tree.path()));
        fs::write(tree.path().join("job"), sql).unwrap();
        let root = tree.ext4();
        let json = tree.path().join("stats.json");
        let mut command = Command::new(env!("CARGO_BIN_EXE_turnstile"));
        command.arg("--rootfs").arg(&root).arg("--stats").arg("--stats-json").arg(&json);
        command.args(flags).args(["--", "sh", "-c", script]);
        let table = Process::run(&mut command).assert_code(0).stderr;
        println!("{flags:?}\n{table}");
        Self {
            hints: table
                .lines()
                .filter_map(|line| line.strip_prefix("Hint: "))
                .map(String::from)
                .collect(),
            stats: serde_json::from_slice(&fs::read(json).unwrap()).unwrap(),
        }
    }

    /// Returns the advice of the first hint, which must have `cause` in it.
    #[track_caller]
    fn first_advice(&self, cause: &str) -> &str {
        let first = self.hints.first().and_then(|hint| hint.split_once(": "));
        match first {
            Some((cost, advice)) if cost.contains(cause) && cost.contains(" cost about ") => advice,
            _ => panic!("`{cause}` is not first in {:?}", self.hints),
        }
    }

    #[track_caller]
    fn assert_healthy(self) -> Self {
        assert_eq!(self.hints, [""; 0]);
        self
    }

    fn disk(&self) -> &Traffic {
        &self.stats.devices.iter().find(|device| device.id == "disk1").unwrap().total
    }

    fn share_requests(&self) -> u64 {
        self.stats.shares[0].total().unwrap().count
    }
}

fn inserts(count: usize) -> String {
    "insert into rows values (randomblob(100));\n".repeat(count)
}

fn in_one_transaction(sql: &str) -> String {
    format!("begin;\n{sql}commit;\n")
}

#[test]
fn a_hint_comes_out_of_the_emulated_host_with_basic_counters() {
    let flags = ["--emulate", "always", "--counters", "basic"];
    let slow = Database::with_rows(1).run_on_disk("", &flags, &inserts(100));
    slow.first_advice(&format!("{} flushes of disk1", slow.disk().flushes));
}

#[test]
#[ignore = "it boots three guests; `scripts/test --long` runs it"]
fn many_commits_are_told_to_be_fewer_or_to_use_a_log() {
    let commit = |sql: &str| Database::with_rows(1).run_on_disk("", &[], sql);
    let slow = commit(&inserts(300));
    let advice = slow.first_advice("flushes of disk1");
    assert!(advice.contains("fewer, larger transactions") && advice.contains("journal_mode=WAL"));

    let batched = commit(&in_one_transaction(&inserts(300))).assert_healthy();
    assert!(batched.disk().flushes <= slow.disk().flushes / 20);
    let logged = commit(&format!("pragma journal_mode=WAL;\n{}", inserts(300)));
    // Each commit is still flushed, so the log has cost no durability.
    assert!((300..slow.disk().flushes * 2 / 3).contains(&logged.disk().flushes));
}

#[test]
#[ignore = "it boots two guests; `scripts/test --long` runs it"]
fn a_throttled_disk_is_told_to_raise_its_limit() {
    let database = Database::with_rows(1);
    let slow = database.run_on_disk(",iops=20", &[], &inserts(15));
    assert!(slow.first_advice("the rate limit of disk1").starts_with("raise its iops"));
    assert!(slow.disk().throttled > 0);

    let raised = database.run_on_disk(",iops=2000", &[], &inserts(15)).assert_healthy();
    assert_eq!((raised.disk().throttled, raised.disk().throttled_ns), (0, 0));
}

#[test]
#[ignore = "it reads 500 MB in two guests; `scripts/test --long` runs it"]
fn scans_that_outgrow_the_memory_are_told_a_size_that_holds_them() {
    let database = Database::with_rows(25_000);
    let scan = |memory| database.run_on_disk("", &["--memory", memory], &SCAN.repeat(4));
    let slow = scan("128M");
    let advice = slow.first_advice("of disk1 again and again");
    let (size, _) = advice.strip_prefix("try --memory ").unwrap().split_once(',').unwrap();

    let roomy = scan(size).assert_healthy();
    assert!(roomy.disk().bytes_read < slow.disk().bytes_read / 2);
}

#[test]
#[ignore = "it boots two guests; `scripts/test --long` runs it"]
fn an_uncached_share_is_told_to_cache() {
    let database = Database::with_rows(1500);
    let slow = database.run_on_share(",cache=never", &SCAN.repeat(4));
    assert!(slow.first_advice("fs0 (data) for cache=never").starts_with("try cache=always"));
    let threads = slow.stats.threads.as_ref().unwrap();
    assert!(threads.iter().any(|thread| thread.name == "fs0-server" && thread.total_ns > 0));

    let cached = database.run_on_share(",cache=always", &SCAN.repeat(4)).assert_healthy();
    assert!(cached.share_requests() < slow.share_requests() / 10);
}
