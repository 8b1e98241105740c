//! One load, and so one table of the report.

use anyhow::Result;

use crate::bench::Bench;
use crate::contender::{Contender, Group};
use crate::metric::{Metric, Readings};
use crate::target::Target;
use crate::task::Task;

/// What `--loads` calls an experiment, and its title.
pub type Label = (&'static str, &'static str);

pub struct Experiment {
    pub name: &'static str,
    pub title: &'static str,
    pub group: Group,
    /// The table's columns. Remedies are judged by the first.
    pub metrics: Vec<Metric>,
    pub targets: Vec<Target>,
    /// Whether [`Bench::image`] must be filled.
    pub uses_image: bool,
    pub needs: Vec<Need>,
    /// Which contenders of the group can take part. By default, all but `host`.
    pub admits: Box<dyn Fn(&Contender) -> bool>,
    /// More than one, if trials are short and vary much.
    pub trials_per_round: usize,
    pub method: Method,
}

/// How an experiment is measured once.
pub enum Method {
    /// The function puts the host in a known state, and measures.
    Alone(Box<dyn Fn(Trial<'_>) -> Result<Readings>>),
    /// A Linux guest does the task, in the same boot as the other tasks of its kind.
    InLinux(Task),
}

/// What an experiment cannot run without.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Kernel,
    Rootfs,
    Root,
}

#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub bench: &'a Bench,
    pub contender: &'a Contender,
    /// The same for all contenders in a round, and never 0.
    pub seed: u64,
}

impl Experiment {
    pub fn new(
        label: Label,
        group: Group,
        metrics: &[Metric],
        trial: impl Fn(Trial<'_>) -> Result<Readings> + 'static,
    ) -> Self {
        Self {
            uses_image: matches!(group, Group::Disk | Group::Share),
            ..Self::with_method(label, group, metrics, Method::Alone(Box::new(trial)))
        }
    }

    pub fn in_linux(label: Label, group: Group, metrics: &[Metric], task: Task) -> Self {
        Self {
            needs: vec![Need::Kernel, Need::Root],
            ..Self::with_method(label, group, metrics, Method::InLinux(task))
        }
    }

    pub fn task(&self) -> Option<Task> {
        if let Method::InLinux(task) = self.method { Some(task) } else { None }
    }

    pub fn includes(&self, contender: &Contender) -> bool {
        contender.group() == self.group && (self.admits)(contender)
    }

    pub fn shares_a_boot_with(&self, other: &Self) -> bool {
        self.task().zip(other.task()).is_some_and(|(own, other)| own.kind() == other.kind())
    }

    fn with_method((name, title): Label, group: Group, metrics: &[Metric], method: Method) -> Self {
        Self {
            name,
            title,
            group,
            metrics: metrics.into(),
            targets: Vec::new(),
            uses_image: false,
            needs: Vec::new(),
            admits: Box::new(|contender| !contender.is_host()),
            trials_per_round: 1,
            method,
        }
    }
}
