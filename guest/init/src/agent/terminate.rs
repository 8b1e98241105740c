//! Ends a command that has run out of time, with all that it has started.

use std::collections::BTreeSet;
use std::time::Duration;
use std::{fs, thread};

use anyhow::Context;
use turnstile_init::signals;

use crate::console::best_effort;
use crate::{children, sysfs};

/// A process, as `/proc/PID/stat` describes it.
#[derive(Debug, PartialEq, Eq)]
struct Process {
    id: i32,
    parent: i32,
    session: i32,
}

/// Sends SIGTERM now, and SIGKILL after `grace`. Every process counts as a main command's, and the
/// agent kills those as that command ends.
pub fn start(leader: i32, is_main: bool, grace: Duration) {
    if is_main {
        children::signal(children::EVERY_PROCESS, libc::SIGTERM);
        children::signal(children::EVERY_PROCESS, libc::SIGCONT);
        return;
    }
    let mut sessions = BTreeSet::from([leader]);
    signal_all(&mut sessions, &[libc::SIGTERM, libc::SIGCONT]);
    let kill_later = move || {
        thread::sleep(grace);
        signal_all(&mut sessions, &[libc::SIGKILL]);
    };
    best_effort(thread::Builder::new().spawn(kill_later).context("cannot start a thread"));
}

fn signal_all(sessions: &mut BTreeSet<i32>, numbers: &[i32]) {
    let stats = sysfs::entries("/proc").filter_map(|entry| fs::read(entry.join("stat")).ok());
    let processes: Vec<_> =
        stats.filter_map(|stat| parse(&String::from_utf8_lossy(&stat))).collect();
    for id in members(&processes, sessions) {
        for number in numbers {
            // The process may have ended since it was listed.
            let _ = signals::kill(id, *number);
        }
    }
}

/// The processes of `sessions`, to which the sessions that their descendants have started are added.
fn members(processes: &[Process], sessions: &mut BTreeSet<i32>) -> BTreeSet<i32> {
    let mut members = BTreeSet::new();
    loop {
        let known = members.len();
        for process in processes {
            if sessions.contains(&process.session) || members.contains(&process.parent) {
                members.insert(process.id);
                sessions.insert(process.session);
            }
        }
        if members.len() == known {
            return members;
        }
    }
}

/// The second field is the program's name, which may hold anything.
fn parse(stat: &str) -> Option<Process> {
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some(Process {
        id: stat.split_once(' ')?.0.parse().ok()?,
        parent: fields.nth(1)?.parse().ok()?,
        session: fields.nth(1)?.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_in_a_session_of_its_own_counts_with_its_orphans_and_other_commands_do_not() {
        let stats = [
            "9 (orphan) S 1 8 8 0",
            "8 (a) b) S 5 8 8 0",
            "5 (sh) S 1 5 5 0",
            "7 (other) S 1 7 7 0",
        ];
        let processes = stats.map(|stat| parse(stat).unwrap());
        assert_eq!(members(&processes, &mut BTreeSet::from([5])), BTreeSet::from([5, 8, 9]));
    }
}
