//! See [`turnstile_fuzz::session`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| turnstile_fuzz::session(input));
