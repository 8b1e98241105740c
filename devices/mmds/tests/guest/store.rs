//! The host's side of the document.

use serde_json::json;
use turnstile_mmds::{Store, StoreError};

#[test]
fn a_patch_merges_objects_replaces_the_rest_and_removes_by_null() {
    let store = Store::new(100);
    store.put(json!({ "a": { "b": 1, "c": 2 }, "d": [1, 2], "e": 3, "kept": null })).unwrap();
    store.patch(json!({ "a": { "b": null }, "d": [null], "e": { "f": null, "g": 4 } })).unwrap();
    assert_eq!(store.get(), json!({ "a": { "c": 2 }, "d": [null], "e": { "g": 4 }, "kept": null }));
}

#[test]
fn a_failure_changes_nothing() {
    let store = Store::new(9);
    assert_eq!(store.put(json!({ "a": "bc" })), Err(StoreError::TooLarge { size: 10, limit: 9 }));
    assert_eq!(store.patch(json!({})), Err(StoreError::NotInitialized));
    assert_eq!(store.get(), json!({}));
    store.put(json!({ "a": "b" })).unwrap();
    assert_eq!(store.patch(json!({ "c": 1 })), Err(StoreError::TooLarge { size: 15, limit: 9 }));
    assert_eq!(store.get(), json!({ "a": "b" }));
}
