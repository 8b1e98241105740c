//! The document, and all else that a VM's interfaces share.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::{fmt, io};

use serde_json::{Map, Value};
use turnstile_sys as sys;

use crate::counters::Counters;
use crate::token::TokenKey;

/// Why the document was left as it was.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// A patch came before any document. Clients match this text.
    #[error("The MMDS data store is not initialized.")]
    NotInitialized,
    /// The document would be over the limit.
    #[error("the metadata would take {size} bytes, and the limit is {limit}")]
    TooLarge {
        /// The document's bytes as compact JSON.
        size: usize,
        /// The most that it may have.
        limit: usize,
    },
}

/// One VM's metadata. Clones share it, and only they are equal. A session token holds for the
/// store that it came from and for no other.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    size_limit: usize,
    document: Mutex<Option<Value>>,
    counters: Mutex<Counters>,
    token_key: OnceLock<TokenKey>,
}

impl Store {
    /// Makes a store without a document. `size_limit` is in bytes of compact JSON.
    pub fn new(size_limit: usize) -> Self {
        Self(Arc::new(Shared {
            size_limit,
            document: Mutex::default(),
            counters: Mutex::default(),
            token_key: OnceLock::new(),
        }))
    }

    /// Replaces the document.
    pub fn put(&self, document: Value) -> Result<(), StoreError> {
        self.check_size(&document)?;
        *sys::lock(&self.0.document) = Some(document);
        Ok(())
    }

    /// Applies a JSON merge patch (RFC 7396).
    pub fn patch(&self, patch: Value) -> Result<(), StoreError> {
        let mut document = sys::lock(&self.0.document);
        let patched = merge(document.clone().ok_or(StoreError::NotInitialized)?, patch);
        self.check_size(&patched)?;
        *document = Some(patched);
        Ok(())
    }

    /// The document as the host's API shows it, which is `{}` while there is none.
    pub fn get(&self) -> Value {
        match &*sys::lock(&self.0.document) {
            None | Some(Value::Null) => Map::new().into(),
            Some(document) => document.clone(),
        }
    }

    /// What has been counted so far.
    pub fn counters(&self) -> Counters {
        *self.count()
    }

    pub(crate) fn count(&self) -> MutexGuard<'_, Counters> {
        sys::lock(&self.0.counters)
    }

    /// Shows `visit` the value at a JSON pointer (RFC 6901), if there is one.
    pub(crate) fn read<T>(&self, pointer: &str, visit: impl FnOnce(&Value) -> T) -> Option<T> {
        sys::lock(&self.0.document).as_ref().unwrap_or(&Value::Null).pointer(pointer).map(visit)
    }

    pub(crate) fn token_key(&self) -> io::Result<TokenKey> {
        let unused = TokenKey::random()?;
        Ok(*self.0.token_key.get_or_init(|| unused))
    }

    fn check_size(&self, document: &Value) -> Result<(), StoreError> {
        let size = document.to_string().len();
        let limit = self.0.size_limit;
        if size > limit { Err(StoreError::TooLarge { size, limit }) } else { Ok(()) }
    }
}

/// The document often holds credentials, so it stays out of logs.
impl fmt::Debug for Store {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Store")
            .field("size_limit", &self.0.size_limit)
            .finish_non_exhaustive()
    }
}

impl PartialEq for Store {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Store {}

fn merge(target: Value, patch: Value) -> Value {
    let Value::Object(changes) = patch else { return patch };
    let mut members = if let Value::Object(members) = target { members } else { Map::new() };
    for (name, change) in changes {
        let old = members.remove(&name).unwrap_or_default();
        if !change.is_null() {
            members.insert(name, merge(old, change));
        }
    }
    members.into()
}
