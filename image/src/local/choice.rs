//! Picks one of the images in an archive or a layout.

use std::collections::BTreeSet;

use crate::error::{Error, Result};
use crate::reference::Reference;

/// An entry of `index.json` or `manifest.json`.
pub(super) struct Candidate<T> {
    /// The entry's names, the fullest first.
    pub names: Vec<String>,
    /// A digest, which picks the entry even if it has no name.
    pub digest: String,
    /// Entries with equal keys are one image, under several names or for several platforms.
    pub key: String,
    pub entry: T,
}

impl<T> Candidate<T> {
    fn has_name(&self, wanted: &str) -> bool {
        let reference = Reference::parse(wanted);
        let is_same = |name: &String| {
            name == wanted || (reference.is_ok() && Reference::parse(name) == reference)
        };
        self.digest == wanted || self.names.iter().any(is_same)
    }
}

/// The entries of the image called `wanted`, or of the only image. There is at least one.
pub(super) fn choose<T>(candidates: Vec<Candidate<T>>, wanted: Option<&str>) -> Result<Vec<T>> {
    if candidates.is_empty() {
        return Err(Error::origin("it holds no image"));
    }
    let names: BTreeSet<_> =
        candidates.iter().map(|each| each.names.first().unwrap_or(&each.digest).clone()).collect();
    let names = Vec::from_iter(names).join(", ");

    let mut chosen = candidates;
    if let Some(wanted) = wanted {
        chosen.retain(|candidate| candidate.has_name(wanted));
        if chosen.is_empty() {
            return Err(Error::configuration(format_args!(
                "it has no image called {wanted:?}, only {names}"
            )));
        }
    }
    if chosen.iter().any(|candidate| candidate.key != chosen[0].key) {
        return Err(Error::configuration(format_args!(
            "it holds several images; choose one with PATH:NAME, where NAME is one of {names}"
        )));
    }
    Ok(chosen.into_iter().map(|candidate| candidate.entry).collect())
}
