//! The `state` of a snapshot.

use crate::Input;

/// The JSON of a real snapshot's state, with a device of every kind.
const SEED: &[u8] = include_bytes!("../seeds/state.json");

/// Parses the bytes as they are, and then edits of a real state under a good checksum, so that the
/// parser behind it is reached.
pub fn snapshot(bytes: &[u8]) {
    let _ = turnstile::check_snapshot_state(bytes);
    let mut input = Input::new(bytes);
    let mut json = SEED.to_vec();
    for _ in 0..input.below(4) {
        let start = input.any::<u32>() as usize % json.len();
        let digits = json[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        // Another number keeps the JSON well-formed, which other bytes seldom do.
        let (len, new) = match digits {
            0 => (usize::from(input.below(2)), input.any()),
            _ => (digits, input.number().to_string().into_bytes()),
        };
        json.splice(start..start + len, new);
    }
    let mut state = format!("turnstile-snapshot 1 {:08x}\n", crc32fast::hash(&json)).into_bytes();
    state.extend(&json);
    let outcome = turnstile::check_snapshot_state(&state);
    assert!(outcome.is_ok() || json != SEED, "{outcome:?}");
}
