//! What Turnstile sets out to achieve.

use std::fmt;

use turnstile_harness::stats::figure;
use turnstile_harness::vmm::Vmm;

use crate::contender::{Contender, Role, Runtime};
use crate::metric::{IDLE, Metric, Row};

/// Medians of the same program differ by this much from run to run.
pub const LEVEL: f64 = 0.95;

/// A least value for a gain, or a greatest value for a cost.
#[derive(Clone, Copy)]
pub struct Target {
    metric: Metric,
    /// A multiple of the rival's figure, or the figure itself if there is no rival.
    bound: f64,
    rival: Option<Rival>,
    subject: Role,
}

/// Whoever among these has the best median of the target's own metric.
#[derive(Clone, Copy)]
pub enum Rival {
    AnyPeer,
    Firecracker,
    Host,
    /// Turnstile with default flags.
    Default,
    /// The contender with this name.
    Named(&'static str),
}

#[derive(Clone, Copy)]
pub struct Outcome {
    pub own: f64,
    pub rival: Option<(&'static str, f64)>,
    pub met: bool,
}

impl Target {
    /// Instructions leave out idle time, so a lead in them must not be bought by waiting.
    pub const NO_WAITING: Self = Self::absolute(IDLE, 1.0);

    pub const fn relative(metric: Metric, bound: f64, rival: Rival) -> Self {
        Self { metric, bound, rival: Some(rival), subject: Role::Subject }
    }

    pub const fn absolute(metric: Metric, bound: f64) -> Self {
        Self { metric, bound, rival: None, subject: Role::Subject }
    }

    /// Counting exits by reason may add 3% to `time`.
    pub const fn for_counters(time: Metric) -> [Self; 1] {
        [Self { subject: Role::ExitReasons, ..Self::relative(time, 1.03, Rival::Default) }]
    }

    /// Returns `None` if Turnstile or all of its rivals were not measured.
    pub fn judge(&self, rows: &[Row<'_>]) -> Option<Outcome> {
        let median = |row: &Row<'_>| Some((row.contender.name, self.metric.of(row)?.median));
        let merit = |value: f64| if self.metric.more_is_better { value } else { -value };
        let (_, own) = median(rows.iter().find(|row| row.contender.role == self.subject)?)?;
        let Some(rival) = self.rival else {
            return Some(Outcome { own, rival: None, met: merit(own) >= merit(self.bound) });
        };
        let rivals = rows.iter().filter(|row| rival.includes(row.contender)).filter_map(median);
        let best = rivals.max_by(|a, b| merit(a.1).total_cmp(&merit(b.1)))?;
        Some(Outcome { own, rival: Some(best), met: merit(own) >= merit(self.bound * best.1) })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.metric.more_is_better { '≥' } else { '≤' };
        let times = (self.bound * 100.0).round() / 100.0;
        let bound = match self.rival {
            Some(Rival::AnyPeer) => format!("{times}× the best peer"),
            Some(Rival::Firecracker) => format!("{times}× Firecracker's best"),
            Some(Rival::Host) => format!("{times}× the host"),
            Some(Rival::Default) => format!("{times}× the default"),
            Some(Rival::Named(name)) => format!("{times}× `{name}`"),
            None => figure(self.bound),
        };
        let mode = if self.subject == Role::ExitReasons { ", counting reasons" } else { "" };
        write!(formatter, "{} {sign} {bound}{mode}", self.metric.heading)
    }
}

impl Rival {
    fn includes(self, contender: &Contender) -> bool {
        match self {
            Self::AnyPeer => contender.role == Role::Peer,
            Self::Default => contender.role == Role::Subject,
            Self::Named(name) => contender.name == name,
            Self::Host => contender.is_host(),
            Self::Firecracker => matches!(contender.runtime, Runtime::Vm(Vmm::Firecracker { .. })),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::contender::Attachment;

    #[test]
    fn the_rival_is_the_best_peer_and_never_a_reference() {
        let speed = Metric::gain("speed");
        let cost = Metric::cost("cost");
        let contender = |name, role| Contender::new(name, role, Runtime::Host, Attachment::Disk);
        let contenders = [
            (contender("own", Role::Subject), 10.0),
            (contender("low", Role::Peer), 2.0),
            (contender("high", Role::Peer), 5.0),
            (contender("shown", Role::Reference), 50.0),
        ];
        let rows = contenders.each_ref().map(|(contender, value)| {
            let mut row = Row::new(contender);
            row.measure(|_| Ok(vec![(speed, *value), (cost, *value)]));
            row
        });
        let judge = |target: Target| target.judge(&rows).map(|it| (it.rival, it.met));

        let peers = |metric, bound| judge(Target::relative(metric, bound, Rival::AnyPeer));
        assert_eq!(peers(speed, 2.0), Some((Some(("high", 5.0)), true)));
        assert_eq!(peers(speed, 2.1), Some((Some(("high", 5.0)), false)));
        assert_eq!(peers(cost, 4.0), Some((Some(("low", 2.0)), false)));
        assert_eq!(judge(Target::absolute(cost, 10.0)), Some((None, true)));
        assert_eq!(judge(Target::relative(speed, 1.0, Rival::Firecracker)), None);
    }
}
