//! What Turnstile sets out to achieve.

use crate::contender::{Contender, Role};
use crate::metric::{Better, Metric, figure};
use crate::results::{Results, Row};
use crate::vmm::Vmm;

/// Medians of the same program differ by this much from run to run.
pub const LEVEL: f64 = 0.95;

/// A least value for a gain, or a greatest value for a cost.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub metric: Metric,
    /// A multiple of the rival's figure, or the figure itself if there is no rival.
    pub bound: f64,
    pub rival: Option<Rival>,
    pub subject: Role,
}

/// Whoever among these has the best median of the target's own metric.
#[derive(Clone, Copy, Debug)]
pub enum Rival {
    AnyPeer,
    Firecracker,
    Host,
}

pub struct Verdict {
    pub wanted: String,
    /// `None` if Turnstile or all of its rivals were not measured.
    pub outcome: Option<Outcome>,
}

pub struct Outcome {
    pub own: f64,
    pub rival: Option<(&'static str, f64)>,
    pub met: bool,
}

impl Target {
    pub const fn relative(metric: Metric, bound: f64, rival: Rival) -> Self {
        Self { metric, bound, rival: Some(rival), subject: Role::Subject }
    }

    pub const fn absolute(metric: Metric, bound: f64) -> Self {
        Self { metric, bound, rival: None, subject: Role::Subject }
    }

    pub const fn with_mmap(self) -> Self {
        Self { subject: Role::Mapped, ..self }
    }

    pub fn judge(&self, results: &Results<'_>) -> Verdict {
        let sign = if self.metric.better == Better::Higher { '≥' } else { '≤' };
        let times = (self.bound * 100.0).round() / 100.0;
        let bound = match self.rival {
            Some(Rival::AnyPeer) => format!("{times}× the best peer"),
            Some(Rival::Firecracker) => format!("{times}× Firecracker's best"),
            Some(Rival::Host) => format!("{times}× the host"),
            None => figure(self.bound),
        };
        let engine = if self.subject == Role::Mapped { ", with mmap" } else { "" };
        let wanted = format!("{} {sign} {bound}{engine}", self.metric.heading);
        Verdict { wanted, outcome: self.outcome(&results.rows) }
    }

    fn outcome(&self, rows: &[Row<'_>]) -> Option<Outcome> {
        let median = |row: &Row<'_>| Some((row.contender.name, row.summary(self.metric)?.median));
        let merit = |value: f64| if self.metric.better == Better::Higher { value } else { -value };
        let (_, own) = median(rows.iter().find(|row| row.contender.role == self.subject)?)?;
        let rival = match self.rival {
            None => None,
            Some(rival) => {
                let rivals = rows.iter().filter(|row| rival.includes(row.contender));
                Some(rivals.filter_map(median).max_by(|a, b| merit(a.1).total_cmp(&merit(b.1)))?)
            }
        };
        let limit = self.bound * rival.map_or(1.0, |(_, value)| value);
        Some(Outcome { own, rival, met: merit(own) >= merit(limit) })
    }
}

impl Rival {
    fn includes(self, contender: &Contender) -> bool {
        match self {
            Self::AnyPeer => contender.role == Role::Peer,
            Self::Host => contender.program.is_none(),
            Self::Firecracker => {
                matches!(contender.program.as_ref().map(|it| it.vmm), Some(Vmm::Firecracker(..)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rival_is_the_best_peer_and_never_a_reference() {
        let (speed, cost) = (Metric::gain("speed"), Metric::cost("cost"));
        let field = [
            ("own", Role::Subject, 10.0),
            ("low", Role::Peer, 2.0),
            ("high", Role::Peer, 5.0),
            ("shown", Role::Reference, 50.0),
        ];
        let field =
            field.map(|(name, role, value)| (Contender { name, role, program: None }, value));
        let rows = field.each_ref().map(|(contender, value)| {
            let mut row = Row::new(contender);
            row.record(Ok(vec![(speed, *value), (cost, *value)]));
            row
        });
        let judge = |target: Target| target.outcome(&rows).map(|it| (it.rival, it.met));

        let peers = |metric, bound| judge(Target::relative(metric, bound, Rival::AnyPeer));
        assert_eq!(peers(speed, 2.0), Some((Some(("high", 5.0)), true)));
        assert_eq!(peers(speed, 2.1), Some((Some(("high", 5.0)), false)));
        assert_eq!(peers(cost, 4.0), Some((Some(("low", 2.0)), false)));
        assert_eq!(judge(Target::absolute(cost, 10.0)), Some((None, true)));
        assert_eq!(judge(Target::relative(speed, 1.0, Rival::Firecracker)), None);
    }
}
