//! What a nanosecond of the host's clock stands for.

use crate::metric::Metric;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Clock {
    Real,
    /// A nanosecond is one instruction of the emulated host, or of a guest on it.
    Instructions,
}

impl Clock {
    pub fn nanoseconds(self) -> Metric {
        self.metric("Nanoseconds", "Instructions")
    }

    pub fn milliseconds(self) -> Metric {
        self.metric("Milliseconds", "Million instructions")
    }

    pub fn p99(self) -> Metric {
        self.metric("p99 ns", "p99 instructions")
    }

    fn metric(self, real: &'static str, instructions: &'static str) -> Metric {
        Metric::cost(match self {
            Self::Real => real,
            Self::Instructions => instructions,
        })
    }
}
