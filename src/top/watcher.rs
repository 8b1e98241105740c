//! Asks the VMs for their statistics, and works out what each has done since it was last asked.

use std::collections::BTreeMap;

use turnstile::{ExitWatch, Stats};
use turnstile_api::control::{Answer, fetch_all_stats};

/// The most VMs whose exits `top` counts itself. Each slows all of the host's exits a little.
const MAX_WATCHES: usize = 8;

/// What a VM did over the last interval, or since its start if it is new.
pub struct Reading {
    pub id: String,
    /// The VM's uptime and its counts over the interval, unless it did not answer.
    pub span: Option<(u64, Stats)>,
}

/// Remembers each VM that has answered, by its ID.
#[derive(Default)]
pub struct Watcher(BTreeMap<String, Watched>);

struct Watched {
    last: Stats,
    /// Counts the exits by reason for a VM that does not do so itself.
    exits: Option<ExitWatch>,
}

impl Watcher {
    /// Reads all VMs. If not all can have their exits counted by reason, `shown` comes first.
    pub fn read(&mut self, shown: Option<&str>) -> Vec<Reading> {
        let mut answers: Vec<_> = fetch_all_stats().into_iter().collect();
        answers.sort_by_key(|(id, _)| Some(id.as_str()) != shown);
        let mut before = std::mem::take(&mut self.0);
        let mut readings = Vec::new();
        for (id, answer) in answers {
            let span = answer.map(|answer| {
                (answer.stats.elapsed_ns, self.update(&id, answer, before.remove(&id)))
            });
            readings.push(Reading { id, span });
        }
        readings
    }

    /// Remembers a VM's answer, and returns its counts since the one `before`.
    fn update(&mut self, id: &str, answer: Answer, before: Option<Watched>) -> Stats {
        let Answer { stats: mut now, process } = answer;
        let watches = self.0.values().filter(|vm| vm.exits.is_some()).count();
        let may_watch = watches < MAX_WATCHES;

        // Another VM may have taken the ID since, and it has another timeline.
        let before = before.filter(|vm| vm.last.timeline.first() == now.timeline.first());
        let mut exits = None;
        let span = match before {
            Some(before) => {
                if may_watch && let Some(watch) = before.exits {
                    now = watch.add_to(now);
                    exits = Some(watch);
                }
                now.since(&before.last)
            }
            None => now.clone(),
        };

        if may_watch
            && now.exits.by_reason.is_none()
            && let Some(process) = process
        {
            match ExitWatch::attach(process, &now) {
                Ok(watch) => {
                    now = watch.add_to(now);
                    exits = Some(watch);
                }
                Err(reason) => log::debug!("cannot count the exits of the VM {id}: {reason}"),
            }
        }
        self.0.insert(id.into(), Watched { last: now, exits });
        span
    }
}
