//! Rules about system calls, and the list of allowed calls that they add up to.

use std::collections::BTreeMap;

use libc::{Ioctl, c_int};
use syscalls::Sysno;

/// Allows some system calls. [`rules`](super::rules) has the ones that many threads need.
#[derive(Clone, Copy, Debug)]
pub enum Rule {
    /// Allows these calls, with any arguments.
    Calls(&'static [Sysno]),
    /// Allows `ioctl`, with one of these requests.
    Ioctls(&'static [Ioctl]),
    /// Allows a call whose argument at this index has one of these values.
    ArgumentIn(Sysno, u8, &'static [c_int]),
    /// Allows a call whose argument at `index` has `value` in the bits of `mask`.
    #[expect(missing_docs, reason = "the variant's comment names every field")]
    Masked { call: Sysno, index: u8, mask: c_int, value: c_int },
    /// Allows a call whose first argument is the ID of this process.
    OnOwnProcess(Sysno),
    /// Applies all of these rules.
    All(&'static [Rule]),
    /// Applies these rules, in a VM that has pmem or a DAX window.
    IfWindows(&'static [Rule]),
}

/// A test that the argument at `index` has `value` in the bits of `mask`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Condition {
    pub(super) index: u8,
    pub(super) mask: u32,
    pub(super) value: u32,
}

/// The calls that one thread may make.
#[derive(Default)]
pub(super) struct Calls {
    /// One of a call's conditions must hold. `None` allows any arguments.
    pub(super) allowed: BTreeMap<Sysno, Option<Vec<Condition>>>,
}

impl Calls {
    pub(super) fn new(rules: &[Rule], has_windows: bool) -> Self {
        let mut calls = Self::default();
        calls.add(rules, has_windows);
        calls
    }

    fn add(&mut self, rules: &[Rule], has_windows: bool) {
        for rule in rules {
            match *rule {
                Rule::Calls(calls) => self.allowed.extend(calls.iter().map(|call| (*call, None))),
                Rule::Ioctls(requests) => {
                    for request in requests {
                        #[expect(clippy::cast_possible_truncation, reason = "Linux takes 32 bits")]
                        self.allow_if(Sysno::ioctl, 1, u32::MAX, *request as u32);
                    }
                }
                Rule::ArgumentIn(call, index, values) => {
                    for value in values {
                        self.allow_if(call, index, u32::MAX, value.cast_unsigned());
                    }
                }
                Rule::Masked { call, index, mask, value } => {
                    self.allow_if(call, index, mask.cast_unsigned(), value.cast_unsigned());
                }
                Rule::OnOwnProcess(call) => self.allow_if(call, 0, u32::MAX, std::process::id()),
                Rule::IfWindows(_) if !has_windows => {}
                Rule::All(rules) | Rule::IfWindows(rules) => self.add(rules, has_windows),
            }
        }
    }

    fn allow_if(&mut self, call: Sysno, index: u8, mask: u32, value: u32) {
        let condition = Condition { index, mask, value };
        if let Some(conditions) = self.allowed.entry(call).or_insert(Some(Vec::new()))
            && !conditions.contains(&condition)
        {
            conditions.push(condition);
        }
    }
}
