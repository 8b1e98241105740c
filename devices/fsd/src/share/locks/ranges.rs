//! The byte ranges that one owner has locked in one file.

use fuse_backend_rs::abi::fuse_abi::FileLock;
use rustix::io::Errno;

/// The last byte of a lock that reaches to the end of its file, however that grows.
pub(super) const END_OF_FILE: u64 = i64::MAX.cast_unsigned();

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LockKind {
    Read,
    Write,
    Unlock,
}

impl LockKind {
    pub fn from_raw(raw: i32) -> Result<Self, Errno> {
        match raw {
            libc::F_RDLCK => Ok(Self::Read),
            libc::F_WRLCK => Ok(Self::Write),
            libc::F_UNLCK => Ok(Self::Unlock),
            _ => Err(Errno::INVAL),
        }
    }

    pub fn as_raw(self) -> i32 {
        match self {
            Self::Read => libc::F_RDLCK,
            Self::Write => libc::F_WRLCK,
            Self::Unlock => libc::F_UNLCK,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Lock {
    pub kind: LockKind,
    pub first: u64,
    pub last: u64,
    /// The process in the guest, or 0 for one outside it.
    pub pid: u32,
}

impl Lock {
    pub const UNLOCK_ALL: Self =
        Self { kind: LockKind::Unlock, first: 0, last: END_OF_FILE, pid: 0 };

    pub fn from_fuse(lock: &FileLock) -> Result<Self, Errno> {
        if lock.start > lock.end || lock.end > END_OF_FILE {
            return Err(Errno::INVAL);
        }
        let kind = LockKind::from_raw(lock.type_.cast_signed())?;
        Ok(Self { kind, first: lock.start, last: lock.end, pid: lock.pid })
    }

    pub fn to_fuse(self) -> FileLock {
        let type_ = self.kind.as_raw().cast_unsigned();
        FileLock { start: self.first, end: self.last, type_, pid: self.pid }
    }

    fn excludes(&self, other: &Self) -> bool {
        let kinds = [self.kind, other.kind];
        self.first <= other.last
            && other.first <= self.last
            && kinds.contains(&LockKind::Write)
            && !kinds.contains(&LockKind::Unlock)
    }
}

/// An owner's locks, in ascending order. No two overlap, and no two of one kind touch.
#[derive(Default)]
pub(super) struct Ranges(Vec<Lock>);

impl Ranges {
    pub fn locks(&self) -> &[Lock] {
        &self.0
    }

    /// The first lock that keeps another owner from having `wanted`.
    pub fn conflict(&self, wanted: &Lock) -> Option<Lock> {
        self.0.iter().find(|held| held.excludes(wanted)).copied()
    }

    /// Splits, replaces and joins ranges as `F_SETLK` does.
    pub fn apply(&mut self, mut new: Lock) {
        let mut locks = Vec::with_capacity(self.0.len() + 2);
        for &held in &self.0 {
            if held.last + 1 < new.first || new.last + 1 < held.first {
                locks.push(held);
            } else if held.kind == new.kind {
                new.first = new.first.min(held.first);
                new.last = new.last.max(held.last);
            } else {
                if held.first < new.first {
                    locks.push(Lock { last: new.first - 1, ..held });
                }
                if held.last > new.last {
                    locks.push(Lock { first: new.last + 1, ..held });
                }
            }
        }
        if new.kind != LockKind::Unlock {
            locks.insert(locks.partition_point(|held| held.first < new.first), new);
        }
        self.0 = locks;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KINDS: [LockKind; 3] = [LockKind::Read, LockKind::Write, LockKind::Unlock];

    proptest! {
        #[test]
        fn ranges_are_the_runs_of_a_map_of_bytes(
            steps in prop::collection::vec((0..3usize, 0..16u8, 0..16u8), 1..12)
        ) {
            let mut ranges = Ranges::default();
            let mut bytes = [LockKind::Unlock; 16];
            for (kind, one, other) in steps {
                let first = one.min(other);
                let last = one.max(other);
                bytes[first.into()..=last.into()].fill(KINDS[kind]);
                ranges.apply(Lock { kind: KINDS[kind], first: first.into(), last: last.into(), pid: 0 });
            }
            let mut runs = Vec::new();
            let mut first = 0;
            for run in bytes.chunk_by(PartialEq::eq) {
                let end = first + run.len() as u64;
                if run[0] != LockKind::Unlock {
                    runs.push(Lock { kind: run[0], first, last: end - 1, pid: 0 });
                }
                first = end;
            }
            prop_assert_eq!(ranges.locks(), runs);
        }
    }
}
