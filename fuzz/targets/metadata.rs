//! See [`turnstile_fuzz::metadata`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| turnstile_fuzz::metadata(input));
