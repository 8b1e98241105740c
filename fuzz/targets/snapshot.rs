//! See [`turnstile_fuzz::snapshot`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| turnstile_fuzz::snapshot(input));
