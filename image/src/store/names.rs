//! `names.json`, which says which image each name stands for.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::files;
use crate::error::{Error, Result};
use crate::reference::{Reference, Version};

const FILE: &str = "names.json";

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Names(pub BTreeMap<String, Record>);

#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct Record {
    pub id: String,
    /// The digest of the manifest or index that the name led to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// The state of the archive or layout when it was imported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stamp: Option<String>,
}

impl Names {
    pub(super) fn load(store: &Path) -> Result<Self> {
        let path = store.join(FILE);
        let Some(json) = files::read_if_present(&path)? else {
            return Ok(Self::default());
        };
        serde_json::from_slice(&json).map_err(|error| {
            Error::store(format_args!(
                "{} is damaged: {error}; remove it, and the images will only lose their names",
                path.display()
            ))
        })
    }

    /// The caller must have held the store's lock since it loaded the names.
    pub(super) fn save(&self, store: &Path) -> Result<()> {
        let json = serde_json::to_vec_pretty(self).map_err(Error::store)?;
        files::replace(store, FILE, &json)
    }

    /// Finds `reference`. A digest is also found if a tag of the same repository led to it.
    pub(super) fn find(&self, reference: &Reference) -> Option<&Record> {
        let exact = self.0.get(&reference.to_string());
        let (None, Version::Digest(digest)) = (exact, &reference.version) else {
            return exact;
        };
        let prefix = format!("{}:", reference.name());
        let mut tags = self.0.iter().filter(|(name, _)| name.starts_with(&prefix));
        let (_, record) = tags.find(|(_, tag)| tag.digest.as_deref() == Some(digest.as_ref()))?;
        Some(record)
    }

    pub(super) fn of_image(&self, id: &str) -> Vec<String> {
        self.0.iter().filter(|(_, record)| record.id == id).map(|(name, _)| name.clone()).collect()
    }
}
