//! How a COMMAND ended: its status, and the cause for stderr and for the statistics.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::OnceLock;

use turnstile::stats::CommandEnd;
use turnstile::{Stats, Usage};

use crate::failure;
use crate::output::say;
use crate::units::counted;

/// A shell's status for a child that got SIGKILL.
pub const KILLED: u8 = 128 + 9;

/// A command that has ended.
pub struct CommandOutcome {
    pub status: ExitStatus,
    pub usage: Option<Usage>,
    /// Whether it was signalled because its `--timeout` had run out.
    pub has_timed_out: bool,
    /// Whether the signal that killed it is one that the user sent through Turnstile.
    pub was_signalled_by_user: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Exit,
    Signal,
    Timeout,
    OutOfMemory,
    NotStarted,
}

impl Cause {
    /// The statistics of a command of which no more than this is known.
    pub fn to_stats(self) -> CommandEnd {
        let mut end = CommandEnd::default();
        end.cause = String::from(match self {
            Self::Exit => "exit",
            Self::Signal => "signal",
            Self::Timeout => "timeout",
            Self::OutOfMemory => "out_of_memory",
            Self::NotStarted => "not_started",
        });
        end
    }
}

impl CommandOutcome {
    pub fn exit_status(&self) -> u8 {
        // A command that leaves on SIGTERM with status 0 has still not done its work.
        if self.has_timed_out {
            return KILLED;
        }
        let code = self.status.code().or(self.status.signal().map(|signal| 128 + signal));
        code.and_then(|code| code.try_into().ok()).unwrap_or(failure::HOST_FAILED)
    }

    fn cause(&self) -> Cause {
        let was_killed = self.status.signal() == Some(libc::SIGKILL);
        // A shell passes the death of its child on in this way.
        let reports_a_kill = self.status.code() == Some(KILLED.into());
        match self.usage {
            Some(usage) if was_killed && usage.was_oom_killed => Cause::OutOfMemory,
            Some(usage) if reports_a_kill && usage.oom_kills > 0 => Cause::OutOfMemory,
            _ if self.has_timed_out => Cause::Timeout,
            _ if self.status.signal().is_some() => Cause::Signal,
            _ => Cause::Exit,
        }
    }

    pub fn message(&self) -> String {
        match self.cause() {
            Cause::Timeout => "the command was killed, because its --timeout ran out".into(),
            Cause::OutOfMemory => {
                let peak_mib = self.usage.map_or(0, |usage| usage.peak_memory_bytes >> 20);
                format!(
                    "the command was killed, because the guest ran out of memory; it had reached \
                     {peak_mib} MiB, and --memory gives more"
                )
            }
            Cause::Signal => format!("the command was killed by {}", self.status),
            Cause::Exit | Cause::NotStarted => {
                format!("the command ended with status {}", self.exit_status())
            }
        }
    }

    /// Says on stderr how the command ended. A shell too is silent about an exit, a key and a closed pipe.
    pub fn print_notices(&self) {
        let is_routine = self.was_signalled_by_user
            || matches!(self.status.signal(), Some(libc::SIGINT | libc::SIGPIPE));
        let cause = self.cause();
        if let Some(Usage { oom_kills: kills @ 1.., .. }) = self.usage
            && cause != Cause::OutOfMemory
        {
            let programs = counted(kills.into(), "program");
            log::warn!("the guest ran out of memory, and killed {programs}");
        }
        match cause {
            Cause::Exit => {}
            Cause::Signal if is_routine => {}
            _ => say!("{}", self.message()),
        }
    }

    pub fn to_stats(&self) -> CommandEnd {
        let mut end = self.cause().to_stats();
        end.code = self.status.code();
        end.signal = self.status.signal();
        end.peak_memory_bytes = self.usage.map(|usage| usage.peak_memory_bytes);
        end.oom_kills = self.usage.map(|usage| usage.oom_kills);
        end
    }
}

/// What the statistics are to say of the command, once that is known.
#[derive(Default)]
pub struct CommandRecord(OnceLock<(CommandEnd, String)>);

impl CommandRecord {
    /// The first call stands.
    pub fn set(&self, end: CommandEnd, message: String) {
        self.0.get_or_init(|| (end, message));
    }

    /// A VM that `is_disposable` is stopped, not shut down, at the end of its command.
    pub fn add_to(&self, mut stats: Stats, is_disposable: bool) -> Stats {
        if let Some(end) = &mut stats.end
            && let Some((command, message)) = self.0.get()
        {
            end.command = Some(command.clone());
            let has_ended = command.code.or(command.signal).is_some();
            if end.reason == "poweroff" || is_disposable && end.reason == "signal" && has_ended {
                end.reason = "command".into();
                end.message.clone_from(message);
            }
        }
        stats
    }
}

#[cfg(test)]
mod tests {
    use turnstile::stats::Ending;

    #[test]
    fn an_end_that_was_stored_without_a_command_still_opens() {
        let stored = r#"{"reason": "command", "message": "the command ended with status 3"}"#;
        let end: Ending = serde_json::from_str(stored).unwrap();
        assert_eq!((end.reason.as_str(), end.command), ("command", None));
    }
}
