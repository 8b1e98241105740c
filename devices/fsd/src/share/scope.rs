//! The part of a share in which set-ID bits, device nodes and capabilities reach the host.

use std::ffi::CStr;

/// Where a file lies in relation to a [`PrivilegedPath`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scope {
    Outside,
    /// On the way there, after this many of the path's names.
    Above(usize),
    Inside,
}

/// The names of [`Options::privileged`](crate::Options::privileged).
pub(super) struct PrivilegedPath(Option<Vec<String>>);

impl PrivilegedPath {
    pub fn new(pattern: Option<&str>) -> Self {
        let Some(pattern) = pattern else { return Self(None) };
        Self(Some(pattern.split('/').filter(|name| !name.is_empty()).map(String::from).collect()))
    }

    pub fn scope_of_root(&self) -> Scope {
        self.scope_after(0)
    }

    pub fn scope_below(&self, parent: Scope, name: Option<&CStr>) -> Scope {
        let Scope::Above(depth) = parent else { return parent };
        let wanted = self.0.as_ref().and_then(|names| names.get(depth));
        match (wanted, name) {
            (Some(wanted), Some(name)) if wanted == "*" || wanted.as_bytes() == name.to_bytes() => {
                self.scope_after(depth + 1)
            }
            _ => Scope::Outside,
        }
    }

    fn scope_after(&self, depth: usize) -> Scope {
        match &self.0 {
            None => Scope::Outside,
            Some(names) if depth == names.len() => Scope::Inside,
            Some(_) => Scope::Above(depth),
        }
    }
}
